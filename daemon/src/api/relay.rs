//! Carries one HTTP request, or one upgraded connection, to a server in a guest.

use axum::body::Body;
use axum::extract::Request;
use axum::http::{HeaderMap, HeaderName, StatusCode, Version, header};
use axum::response::Response;
use futures::{StreamExt, TryStreamExt};
use hyper_util::rt::TokioIo;

use super::problem::{Problem, Result};
use crate::sandbox::Tunnel;

/// A reverse proxy in front of the daemon may obey these, and serve another route or one of its
/// own files with the client's credentials.
const PROXY_ORDERS: [&str; 3] = ["x-accel-redirect", "x-sendfile", "x-lighttpd-send-file"];

/// The request's target must be a path, and its headers fit for the guest to see.
pub async fn relay(tunnel: Tunnel, mut request: Request) -> Result<Response> {
    let Tunnel { stream, cut, hold, caller } = tunnel;
    let failed = |error: hyper::Error| {
        Problem::new(
            StatusCode::BAD_GATEWAY,
            "port_failed",
            format!("the guest's server gave no HTTP answer: {error}"),
        )
    };
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await.map_err(failed)?;
    tokio::spawn(connection.with_upgrades());

    let client =
        request.headers().contains_key(header::UPGRADE).then(|| hyper::upgrade::on(&mut request));
    drop_hop_headers(request.headers_mut(), client.is_some());
    *request.version_mut() = Version::HTTP_11;
    let mut response = sender.send_request(request).await.map_err(failed)?;
    drop(hold);

    let switching = response.status() == StatusCode::SWITCHING_PROTOCOLS;
    match client {
        Some(client) if switching => {
            let server = hyper::upgrade::on(&mut response);
            tokio::spawn(async move {
                if let Ok((client, server)) = tokio::try_join!(client, server) {
                    let (mut client, mut server) = (TokioIo::new(client), TokioIo::new(server));
                    tokio::select! {
                        _ = caller.lapsed() => {}
                        _ = tokio::io::copy_bidirectional(&mut client, &mut server) => {}
                    }
                }
            });
        }
        None if switching => {
            return Err(Problem::new(
                StatusCode::BAD_GATEWAY,
                "port_failed",
                "the guest's server switched protocols unasked",
            ));
        }
        _ => {}
    }
    drop_hop_headers(response.headers_mut(), switching);
    for name in PROXY_ORDERS {
        response.headers_mut().remove(name);
    }
    *response.version_mut() = Version::HTTP_11;
    let framed = response.headers().contains_key(header::CONTENT_LENGTH);
    Ok(response.map(|body| {
        // A body that ends with its connection must not look whole when the tunnel was cut.
        let verdict = futures::stream::once(async move { cut.is_cancelled() && !framed })
            .filter_map(async |cut| {
                cut.then(|| Err(axum::Error::new("the connection to the guest was cut")))
            });
        Body::from_stream(
            Body::new(body).into_data_stream().map_err(axum::Error::new).chain(verdict),
        )
    }))
}

/// Removes what belongs to one connection and not to the message.
pub fn drop_hop_headers(headers: &mut HeaderMap, upgrading: bool) {
    let listed = headers.get_all(header::CONNECTION).iter().filter_map(|value| value.to_str().ok());
    let listed: Vec<HeaderName> = listed
        .flat_map(|names| names.split(','))
        .filter_map(|name| name.trim().parse().ok())
        .collect();
    let fixed = [
        "connection",
        "keep-alive",
        "proxy-authorization",
        "proxy-connection",
        "te",
        "trailer",
        "upgrade",
    ];
    if headers.remove(header::TRANSFER_ENCODING).is_some() {
        headers.remove(header::CONTENT_LENGTH);
    }
    for name in listed.into_iter().chain(fixed.map(HeaderName::from_static)) {
        if !(upgrading && name == header::UPGRADE) {
            headers.remove(name);
        }
    }
    if upgrading {
        headers.insert(header::CONNECTION, header::UPGRADE.into());
    }
}
