//! Lets any node take any request. It answers what is its own or anybody's, and passes on the rest.
//!
//! The node that answers checks the key, holds the request to its limits and records it. Until a
//! node knows that its database is there, and that it has missed no change, it answers 503.

mod calls;
mod forward;
mod repeat;
mod subject;

pub use calls::link_router;

use std::sync::Arc;

use axum::Router;
use axum::body::{Body, HttpBody};
use axum::extract::{Request, State};
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::{Next, from_fn, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use blastwall_protocol::rest::{NODE_HEADER, TENANT_HEADER};
use tower::ServiceExt;

use self::subject::Subject;
use super::extract::{parse_json, read_json_body};
use super::problem::{Problem, Result};
use super::{Shared, auth, connections, cors, e2b, observe};
use crate::cluster::{Call, Cluster, Listener, Node, Passage, Standing, Unreachable};
use crate::id::{Id, sha256};
use crate::sandbox::{Caller, Error, Scope, excerpt};
use crate::store::Owned;

/// A sandbox can move while a request follows it.
const MOST_HOPS: u8 = 4;

#[derive(Clone)]
struct Dispatcher {
    api: Shared,
    cluster: Arc<Cluster>,
    listener: Listener,
    forwarding: Router,
    refusing: Router,
}

/// On a single host, the router stays as it is.
pub fn dispatch(router: Router, api: &Shared, listener: Listener) -> Router {
    let Some(cluster) = api.service.cluster.clone() else { return router };
    let forwarding = Router::new().fallback(forward::pass_on).layer(from_fn(connections::occupy));
    let refusing = Router::new()
        .fallback(async |axum::Extension(problem)| Problem(problem))
        .layer(from_fn_with_state(api.clone(), observe::request))
        .layer(from_fn_with_state(api.clone(), cors::allow));
    let forwarding = forwarding.with_state(cluster.clone());
    let dispatcher = Dispatcher { api: api.clone(), cluster, listener, forwarding, refusing };
    // Around the router and not in it, so that it sees a request before any route has.
    Router::new()
        .fallback_service(router)
        .layer(from_fn_with_state(dispatcher, answer))
        .layer(from_fn_with_state(listener, repeat::repeat))
}

async fn answer(State(this): State<Dispatcher>, mut request: Request, next: Next) -> Response {
    let came = request.extensions().get::<Passage>().copied();
    let mut passage = came.unwrap_or(Passage { listener: this.listener, ..Passage::default() });
    let holder = this.holder(&request);
    let is_operator = holder.as_ref().is_some_and(|holder| holder.has(Scope::Operator));
    let mut response = match this.destination(holder.clone(), &mut passage, &mut request).await {
        Ok(None) => next.run(request).await,
        Ok(Some(node)) => {
            request.extensions_mut().insert(node);
            request.extensions_mut().insert(passage);
            // So that the connection counts as its tenant's.
            if let Some(holder) = holder {
                request.extensions_mut().insert(holder);
            }
            return this.forwarding.oneshot(request).await.into_response();
        }
        Err(Problem(problem)) => {
            let (mut head, body) = request.into_parts();
            super::extract::discard(body);
            head.extensions.insert(problem);
            this.refusing.oneshot(Request::from_parts(head, Body::empty())).await.into_response()
        }
    };
    if is_operator && let Ok(name) = HeaderValue::try_from(this.cluster.name()) {
        response.headers_mut().insert(NODE_HEADER, name);
    }
    response
}

impl Dispatcher {
    /// Whose key the request has, if that works. It decides only where the request goes.
    fn holder(&self, request: &Request) -> Option<Caller> {
        let (service, headers) = (&self.api.service, request.headers());
        let holder =
            auth::caller(service, headers).ok().or_else(|| e2b::key_in(service, headers))?;
        holder.check().ok().filter(|()| self.listener == Listener::Api)?;
        match headers.get(TENANT_HEADER).and_then(|name| name.to_str().ok()) {
            Some(name) => service.keys.act_as(holder, name.trim()).ok(),
            None => Some(holder),
        }
    }

    /// `None` for this node.
    async fn destination(
        &self,
        holder: Option<Caller>,
        passage: &mut Passage,
        request: &mut Request,
    ) -> Result<Option<Arc<Node>>> {
        let subject = Subject::of(self.listener, request);
        let node = match self.chosen(holder.as_ref(), request)? {
            Some(node) if node.id != self.cluster.id => {
                passage.pinned = true;
                Some(node)
            }
            _ if subject == Subject::Open => None,
            chosen => {
                passage.pinned |= chosen.is_some();
                tokio::select! {
                    biased;
                    () = self.cluster.reaches(Standing::Cut) => Err(Error::NoDatabase)?,
                    node = self.owner(subject, holder, *passage, request) => node?,
                }
            }
        };
        match node.filter(|node| node.id != self.cluster.id) {
            Some(_) if passage.hops >= MOST_HOPS => Err(Error::Moved.into()),
            node => Ok(node),
        }
    }

    /// The node that an operator names.
    fn chosen(&self, holder: Option<&Caller>, request: &mut Request) -> Result<Option<Arc<Node>>> {
        let (Some(holder), Some(name)) = (holder, request.headers_mut().remove(NODE_HEADER)) else {
            return Ok(None);
        };
        holder.need(Scope::Operator)?;
        let name = String::from_utf8_lossy(name.as_bytes()).trim().to_ascii_lowercase();
        let node = self.cluster.directory().named(&name).cloned();
        node.map(Some).ok_or_else(|| {
            let detail = format!("node `{}` does not exist", excerpt(&name));
            Problem::new(StatusCode::NOT_FOUND, "node_not_found", detail)
                .hint("`blastwall nodes` shows the ones that do")
        })
    }

    async fn owner(
        &self,
        subject: Subject,
        holder: Option<Caller>,
        passage: Passage,
        request: &mut Request,
    ) -> Result<Option<Arc<Node>>> {
        let (service, directory) = (&self.api.service, self.cluster.directory());
        let (store, failed) = (&service.store, Error::from);
        // What is new goes one way, unless it finds its node closed.
        let is_open = self.api.is_open();
        let may_place = !passage.pinned && (passage.hops == 0 || (passage.hops == 1 && !is_open));
        let sandbox = match (subject, &holder) {
            (Subject::Sandbox { id, may_wake }, _) => {
                if let Some(holder) = holder.as_ref().filter(|_| may_wake) {
                    service.rehome(holder, id).await;
                }
                Some(id)
            }
            (Subject::Approval(id), Some(_)) => {
                store.sandbox_of_approval(id).await.map_err(failed)?
            }
            (Subject::Preview(token), _) => store
                .preview(&sha256(token.as_bytes()))
                .await
                .map_err(failed)?
                .map(|it| it.sandbox_id),
            (Subject::Signed { writes }, _) if passage.hops == 0 => {
                self.signed(request, writes).await
            }
            (Subject::Run(id), _) => return self.holder_of(Owned::Run, id).await,
            (Subject::Build(reference), Some(holder)) => {
                let builds =
                    store.templates_called(&holder.tenant, &reference).await.map_err(failed)?;
                let Some(build) = builds.iter().find(|it| it.state.is_pending()) else {
                    return Ok(None);
                };
                return self.holder_of(Owned::Build, build.id).await;
            }
            (Subject::NewSandbox, Some(holder)) if may_place => {
                let is_empty = request.body().size_hint().exact() == Some(0);
                let body = std::mem::take(request.body_mut());
                let bytes = if is_empty {
                    Vec::new()
                } else {
                    read_json_body(request.headers(), body).await?
                };
                let wish = parse_json(&bytes).ok();
                request.headers_mut().remove(header::EXPECT);
                *request.body_mut() = bytes.into();
                let placed = match wish {
                    Some(wish) => service.place(holder, wish).await,
                    None => None,
                };
                // A node that drains leaves it to another to say what is wrong with a request.
                return Ok(placed
                    .or_else(|| directory.shelter(&self.cluster.id, None).filter(|_| !is_open)));
            }
            (Subject::Leader, _) if may_place => return Ok(directory.leader().cloned()),
            (Subject::NewRun, Some(_)) if may_place => return Ok(self.api.runs.place()),
            // A tenant's builds stay together, where its layers are cached and equal ones are one.
            (Subject::NewBuild, Some(holder)) if may_place => {
                return Ok(directory.home_of(holder.tenant.as_bytes()).cloned());
            }
            (Subject::Conversation(topic), _) if may_place => {
                return Ok(directory.home_of(&topic).cloned());
            }
            _ => None,
        };
        match sandbox {
            Some(id) if !service.has_settled(id).await => self.holder_of(Owned::Sandbox, id).await,
            _ => Ok(None),
        }
    }

    /// What has ended is in the database and the bucket, so any node can answer for it.
    async fn holder_of(&self, what: Owned, id: Id) -> Result<Option<Arc<Node>>> {
        let found = async {
            let Some((node, ended)) = self.api.service.store.locate(what, id).await? else {
                return Ok(None);
            };
            if ended {
                return Ok(self
                    .cluster
                    .directory()
                    .get(&node)
                    .filter(|it| it.is_serving())
                    .cloned());
            }
            match self.cluster.node(&node).await? {
                Some(node) if node.lost => Err(Unreachable("its lease has run out".into()).into()),
                node => anyhow::Ok(node),
            }
        };
        Ok(found.await.map_err(Error::from)?)
    }

    /// A signed URL names no sandbox, so each node searches its own.
    async fn signed(&self, request: &mut Request, writes: bool) -> Option<Id> {
        let query = request.uri().query().unwrap_or_default().to_owned();
        let found = match e2b::signed_for(&self.api, &query, writes).await {
            Some(id) => id,
            None => {
                let answers = self.cluster.call_all(&Call::FindSigned { query, writes }).await;
                answers.into_iter().flatten().next()?
            }
        };
        found.parse().ok()
    }
}
