//! One connection to a server, and a request in the shape that its version of HTTP needs.

use std::sync::Arc;
use std::time::Duration;

use hyper::body::{Body, Incoming};
use hyper::client::conn::{http1, http2};
use hyper::header::{CONTENT_LENGTH, EXPECT, HOST, HeaderValue, TRANSFER_ENCODING};
use hyper::http::request::Parts;
use hyper::{Request, Response, Uri, Version};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::body::Upload;
use super::head;
use crate::egress::parent::Parent;
use crate::egress::relay::Peer;
use crate::egress::ticket::Ticket;

/// How long a server has to say "100 Continue", before the client is told so anyway.
const CONTINUE_TIMEOUT: Duration = Duration::from_secs(1);

/// A connection that can take a request now.
pub struct Link {
    pub sender: Sender,
    pub socket: Peer,
    pub reused: bool,
}

pub enum Sender {
    H1(http1::SendRequest<Upload>),
    H2(http2::SendRequest<Upload>),
    /// To the upstream proxy, which takes each request with its whole URL.
    Forward(http1::SendRequest<Upload>, Arc<Parent>),
}

impl Link {
    /// On failure, gives the body back if none of the request was sent.
    pub async fn send(
        &mut self,
        mut head: Parts,
        upload: Upload,
        ticket: &Ticket,
    ) -> Result<Response<Incoming>, (anyhow::Error, Option<Upload>)> {
        let sent = match &mut self.sender {
            Sender::H1(sender) => sender.try_send_request(as_h1(head, upload)).await,
            Sender::Forward(sender, parent) => {
                parent.authorise(&mut head.headers);
                head.uri = absolute("http", &ticket.host.to_string(), &head.uri)
                    .map_err(|error| (error, None))?;
                sender.try_send_request(as_h1(head, upload)).await
            }
            Sender::H2(sender) => {
                let request = as_h2(head, upload).map_err(|error| (error, None))?;
                sender.try_send_request(request).await
            }
        };
        sent.map_err(|mut failed| {
            let unsent = failed.take_message().map(Request::into_body);
            (failed.into_error().into(), unsent)
        })
    }
}

fn as_h1(mut head: Parts, mut upload: Upload) -> Request<Upload> {
    let was_h2 = head.version == Version::HTTP_2;
    if was_h2 {
        head.version = Version::HTTP_11;
        // Left to itself, hyper would send a GET without its body.
        if !upload.is_end_stream() && !head.headers.contains_key(CONTENT_LENGTH) {
            head.headers.insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
        }
    }
    let waits = !was_h2
        && upload.is_untouched()
        && head::tokens(&head.headers, EXPECT).eq(["100-continue"]);
    let told = CancellationToken::new();
    if waits {
        let told = told.clone().cancelled_owned();
        upload.go_ahead = Some(Box::pin(async move { _ = timeout(CONTINUE_TIMEOUT, told).await }));
    }
    let mut request = Request::from_parts(head, upload);
    if waits {
        hyper::ext::on_informational(&mut request, move |_| told.cancel());
    }
    request
}

fn as_h2(mut head: Parts, upload: Upload) -> anyhow::Result<Request<Upload>> {
    let host = head::host(&head.headers).map_err(anyhow::Error::msg)?;
    head.headers.remove(HOST);
    head.uri = absolute("https", host.as_str(), &head.uri)?;
    head.version = Version::HTTP_2;
    Ok(Request::from_parts(head, upload))
}

fn absolute(scheme: &str, authority: &str, target: &Uri) -> anyhow::Result<Uri> {
    let path = target.path_and_query().filter(|path| path.as_str().starts_with('/'));
    let path = path.ok_or_else(|| anyhow::anyhow!("the request's target is not a path"))?;
    Ok(Uri::builder().scheme(scheme).authority(authority).path_and_query(path.clone()).build()?)
}
