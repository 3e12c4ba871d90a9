//! The two bodies of an exchange, which stream through a frame at a time.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures::future::BoxFuture;
use http_body_util::{BodyExt, Either};
use hyper::Response;
use hyper::body::{Body, Frame, Incoming, SizeHint};

use super::flight::Flight;
use crate::egress::secret::{Redacted, Redactor, Unreadable};

/// From the guest. Its length, where known, is in the request's headers.
#[derive(Default)]
pub struct Upload {
    /// What a look has taken from the front.
    read: Bytes,
    rest: Option<Incoming>,
    /// Nothing is read until this completes. The first read tells a waiting client to continue.
    pub go_ahead: Option<BoxFuture<'static, ()>>,
    /// Trailers are headers that no rule has seen.
    pub drops_trailers: bool,
    pub flight: Option<Arc<Flight>>,
}

impl Upload {
    pub fn new(body: Incoming) -> Upload {
        Upload { rest: Some(body), ..Upload::default() }
    }

    pub fn declared_length(&self) -> u64 {
        self.rest.as_ref().map_or(0, |rest| rest.size_hint().lower())
    }

    pub fn is_untouched(&self) -> bool {
        self.read.is_empty()
    }

    /// The next data, which is not sent unless it is put back.
    pub async fn take_chunk(&mut self) -> hyper::Result<Option<Bytes>> {
        let Some(rest) = &mut self.rest else { return Ok(None) };
        let chunk = rest.frame().await.transpose()?.and_then(|frame| frame.into_data().ok());
        if chunk.is_none() {
            self.rest = None;
        }
        Ok(chunk)
    }

    pub fn looked_at(&self) -> Bytes {
        self.read.clone()
    }

    pub fn put_back(&mut self, read: Bytes) {
        self.read = read;
    }

    pub async fn discard(mut self) {
        self.read = Bytes::new();
        while let Ok(Some(_)) = self.take_chunk().await {}
    }
}

impl Body for Upload {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        if let Some(go_ahead) = &mut self.go_ahead {
            ready!(go_ahead.as_mut().poll(cx));
            self.go_ahead = None;
        }
        if !self.read.is_empty() {
            return Poll::Ready(Some(Ok(Frame::data(std::mem::take(&mut self.read)))));
        }
        let Some(rest) = &mut self.rest else { return Poll::Ready(None) };
        Poll::Ready(match ready!(Pin::new(rest).poll_frame(cx)) {
            Some(Ok(frame)) if frame.is_trailers() && self.drops_trailers => None,
            frame => frame,
        })
    }

    fn is_end_stream(&self) -> bool {
        self.read.is_empty() && self.rest.as_ref().is_none_or(Incoming::is_end_stream)
    }
}

/// From the server.
pub struct Download {
    body: Either<Incoming, Box<Redacted<Incoming>>>,
    _flight: Arc<Flight>,
}

impl Download {
    pub fn of(
        response: Response<Incoming>,
        redactor: Option<&Redactor>,
        flight: Arc<Flight>,
    ) -> Result<Response<Download>, Unreadable> {
        let response = match redactor {
            Some(redactor) => redactor.response(response)?.map(Box::new).map(Either::Right),
            None => response.map(Either::Left),
        };
        Ok(response.map(|body| Download { body, _flight: flight }))
    }
}

impl Body for Download {
    type Data = Bytes;
    type Error = Box<dyn std::error::Error + Send + Sync>;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        Pin::new(&mut self.body).poll_frame(cx)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
