//! One request and its answer. A secret's value goes in last, once the server has proved its name.

use std::io;
use std::sync::Arc;

use anyhow::Context;
use blastwall_protocol::rest::HttpRequest;
use http_body_util::{Either, Full};
use hyper::body::{Body, Incoming};
use hyper::header::{ACCEPT_ENCODING, HeaderValue, UPGRADE};
use hyper::http::request::Parts;
use hyper::upgrade::OnUpgrade;
use hyper::{Method, Request, StatusCode, Version};
use tokio::time::timeout;

use super::body::{Download, Upload};
use super::judge::Passed;
use super::origin::Failure;
use super::reply::{self, Reply};
use super::tunnel::Tunnel;
use super::{Connection, DRAIN_TIMEOUT, Wire};
use crate::egress::permit::Denial;
use crate::egress::secret::Redactor;
use crate::egress::tls;

/// An error drops the guest's connection, or in HTTP/2 its stream.
pub(super) async fn answer(
    connection: Arc<Connection>,
    request: Request<Incoming>,
) -> io::Result<Reply> {
    let head_only = request.method() == Method::HEAD;
    let mut reply = exchange(connection, request).await?;
    // In HTTP/2 the library would send it.
    if let (true, Either::Right(own)) = (head_only, reply.body_mut()) {
        *own = Full::default();
    }
    Ok(reply)
}

async fn exchange(connection: Arc<Connection>, request: Request<Incoming>) -> io::Result<Reply> {
    let (mut head, body) = request.into_parts();
    let mut upload = Upload::new(body);
    let mut summary = HttpRequest {
        host: connection.ticket.host.to_string(),
        port: connection.ticket.port,
        method: head.method.to_string(),
        path: head.uri.path().to_owned(),
        acts: Vec::new(),
    };
    let passed = match connection.judge(&mut head, &mut upload, &mut summary).await {
        Ok(passed) => passed.ok_or(io::ErrorKind::ConnectionAborted)?,
        Err(denial) => return Ok(connection.deny(summary, &denial, upload)),
    };
    match connection.forward(head, upload, passed, summary).await {
        Ok(reply) => Ok(reply),
        // A client that sees what the proxy saw knows whether to try again, but a 502 would be final.
        Err(Failure { error, stale: true }) if connection.wire != Wire::H2 => {
            Err(io::Error::other(error))
        }
        Err(Failure { error, .. }) => {
            let host = &connection.ticket.host;
            if error
                .downcast_ref()
                .is_some_and(|error: &io::Error| error.kind() == io::ErrorKind::PermissionDenied)
            {
                let text =
                    format!("{host} was blocked: its address is private, or a rule denies it");
                return Ok(reply::own(StatusCode::FORBIDDEN, &text, connection.wire));
            }
            let text = match error.downcast_ref().and_then(tls::certificate_fault) {
                Some(fault) => format!("the certificate of {host} cannot be verified: {fault}"),
                None => format!("{host} gave no usable answer: {error:#}"),
            };
            Ok(reply::own(StatusCode::BAD_GATEWAY, &text, connection.wire))
        }
    }
}

impl Connection {
    fn deny(&self, summary: HttpRequest, denial: &Denial, upload: Upload) -> Reply {
        let reply = reply::denied(&summary, denial, self.wire);
        self.ticket.session.refuse_request(summary, denial.refusal.clone());
        // Dropping the body resets the stream, and some clients then lose the answer.
        if self.wire == Wire::H2 && !upload.is_end_stream() {
            self.spawner.spawn(timeout(DRAIN_TIMEOUT, upload.discard()));
        }
        reply
    }

    async fn forward(
        &self,
        mut head: Parts,
        mut upload: Upload,
        Passed { flight, facts }: Passed,
        summary: HttpRequest,
    ) -> Result<Reply, Failure> {
        let upgrade = head.extensions.remove::<OnUpgrade>();
        let upgrade = upgrade.filter(|_| head.headers.contains_key(UPGRADE));
        let link = self.origins.link(upgrade.is_some()).await?;
        let mut redactor = None;
        if let Some(facts) = facts {
            let used = match self.apply_secrets(&facts.method, &facts.path, &mut head.headers) {
                Ok(used) => used,
                Err(denial) => return Ok(self.deny(summary, &denial, upload)),
            };
            for name in used.names {
                self.ticket.session.report_secret(name, summary.clone());
            }
            redactor = used.redactor;
        }
        // A proxy's error page may quote the request, and with it the operator's credentials.
        let of_parent = self.origins.forwarder().and_then(|parent| parent.redactor.as_ref());
        if of_parent.is_some() {
            head.headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        }
        upload.flight = Some(flight.clone());
        let (mut response, socket) = self.origins.send(link, head, upload).await?;
        let mut tunnel = None;
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            let guest = upgrade.context("it switched protocols without being asked")?;
            let server = hyper::upgrade::on(&mut response).await?;
            let masker = redactor.as_ref().map(Redactor::websocket);
            tunnel = Some(Tunnel { guest, server, socket, masker, flight: flight.clone() });
        }
        if let Some(of_parent) = of_parent.filter(|_| response.status().as_u16() >= 400) {
            redactor = Some(of_parent.and(redactor));
        }
        if response.version() == Version::HTTP_2 {
            *response.version_mut() = Version::HTTP_11;
        }
        let response = Download::of(response, redactor.as_ref(), flight)?;
        if self.wire != Wire::H2 && tunnel.is_none() {
            self.tap.await_head();
        }
        *self.tunnel.lock() = tunnel;
        Ok(response.map(Either::Left))
    }
}
