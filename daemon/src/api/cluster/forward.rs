//! Carries one request, with its streams or its upgraded connection, to another node.

use std::net::SocketAddr;
use std::sync::Arc;

use axum::Extension;
use axum::body::Body;
use axum::extract::{ConnectInfo, Request, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use hyper_util::rt::TokioIo;

use super::repeat::Unsent;
use crate::api::problem::Problem;
use crate::api::relay::drop_hop_headers;
use crate::cluster::{Cluster, Node, Passage, Unconnected};
use crate::metrics::METRICS;
use crate::sandbox::Error;

pub async fn pass_on(
    State(cluster): State<Arc<Cluster>>,
    Extension(node): Extension<Arc<Node>>,
    Extension(passage): Extension<Passage>,
    mut request: Request,
) -> Response {
    METRICS.forwarded.inc();
    let client = request.extensions().get::<ConnectInfo<SocketAddr>>().map(|peer| peer.0);
    let passage = Passage { client, hops: passage.hops + 1, ..passage };
    let upgrade =
        request.headers().contains_key(header::UPGRADE).then(|| hyper::upgrade::on(&mut request));
    drop_hop_headers(request.headers_mut(), upgrade.is_some());
    let outcome = cluster.unless_lost(&node, cluster.link.send(&node, passage, request)).await;
    let mut response = match outcome {
        Ok(response) => response,
        Err(error) => {
            let unsent = error.is::<Unconnected>().then_some(Extension(Unsent));
            return (unsent, Problem::from(Error::from(error))).into_response();
        }
    };
    let switching = response.status() == StatusCode::SWITCHING_PROTOCOLS;
    if let Some(client) = upgrade.filter(|_| switching) {
        let server = hyper::upgrade::on(&mut response);
        tokio::spawn(async move {
            if let Ok((client, server)) = tokio::try_join!(client, server) {
                let (mut client, mut server) = (TokioIo::new(client), TokioIo::new(server));
                tokio::io::copy_bidirectional(&mut client, &mut server).await.ok();
            }
        });
    }
    drop_hop_headers(response.headers_mut(), switching);
    response.map(Body::new)
}
