//! The link's listener, which only nodes can reach: the requests that they pass on, and their calls.

use axum::extract::{ConnectInfo, Request, State};
use axum::response::{IntoResponse, Response};
use axum::{Json, Router};
use tower::ServiceExt;

use crate::api::extract::read_json_body;
use crate::api::problem::{Problem, Result};
use crate::api::{Shared, e2b};
use crate::cluster::{Call, LINK_HEADER, Listener, Passage};
use crate::sandbox::Error;

pub fn link_router(api: Shared) -> Router {
    let routers = [crate::api::router(api.clone()), crate::api::preview_router(api.clone())];
    Router::new().fallback(receive).with_state((api, routers))
}

async fn receive(
    State((api, [own, previews])): State<(Shared, [Router; 2])>,
    mut request: Request,
) -> Result<Response> {
    let passage = request.headers_mut().remove(LINK_HEADER);
    let passage: Option<Passage> =
        passage.and_then(|it| serde_json::from_slice(it.as_bytes()).ok());
    let passage = passage.ok_or_else(|| Problem::invalid("the link is of another version"))?;
    request.extensions_mut().insert(passage);
    if let Some(client) = passage.client {
        request.extensions_mut().insert(ConnectInfo(client));
    }
    let router = match passage.listener {
        Listener::Api => own,
        Listener::Previews => previews,
        Listener::Link => {
            let (head, body) = request.into_parts();
            let call = serde_json::from_slice(&read_json_body(&head.headers, body).await?);
            let call = call.map_err(|_| Problem::invalid("the call is from a newer release"))?;
            return Ok(Json(answer(&api, call).await?).into_response());
        }
    };
    Ok(router.oneshot(request).await.into_response())
}

async fn answer(api: &Shared, call: Call) -> Result<Option<String>, Error> {
    let service = &api.service;
    match call {
        Call::CatchUp => service.catch_up_fully().await?,
        Call::Destroy { sandboxes } => service.destroy_for_node(sandboxes).await?,
        Call::Receive { sandbox, wake } => {
            service.receive(sandbox).await?;
            if wake {
                service.wake_received(sandbox).await?;
            }
        }
        Call::StopRun { run, ending } => api.runs.stop_here(run, *ending).await?,
        Call::FindSigned { query, writes } => return Ok(e2b::signed_for(api, &query, writes).await),
    }
    Ok(None)
}
