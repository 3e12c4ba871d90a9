//! Takes secrets out of an answer: its status line, headers, body and trailers.
//!
//! This is best effort. It finds the forms that `forms` lists, and a server that can be made to
//! give a value back in another form gets it past.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use hyper::body::{Body, Frame, SizeHint};
use hyper::ext::ReasonPhrase;
use hyper::header::{
    ACCEPT_ENCODING, CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, HeaderValue,
    SEC_WEBSOCKET_EXTENSIONS, TRANSFER_ENCODING,
};
use hyper::{HeaderMap, Response, StatusCode};

use super::framing::{Framing, Protocol};
use super::mask::{Finder, Masker};
use super::range::{self, Wanted, Window};
use crate::egress::inspect::inflate::{Coding, Inflater};

type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// These describe the bytes that the server sent, and are wrong for a decoded or a cut body.
const DIGESTS: [&str; 2] = ["content-digest", "content-md5"];

/// For the answer to one request.
#[derive(Clone)]
pub struct Redactor {
    finders: Vec<Arc<Finder>>,
    wanted: Option<Wanted>,
    head_only: bool,
}

/// An answer that cannot be searched, and so must not reach the guest.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum Unreadable {
    #[error("the server compressed its answer in a way that cannot be searched for secrets")]
    Compressed,
    #[error("the server answered with another range than it was asked for")]
    Range,
}

impl Redactor {
    /// Changes the request so that its answer can be searched.
    pub(super) fn prepare(
        finders: Vec<Arc<Finder>>,
        method: &str,
        request: &mut HeaderMap,
    ) -> Self {
        let identity = HeaderValue::from_static("identity");
        request.insert(ACCEPT_ENCODING, identity.clone());
        if request.contains_key("grpc-accept-encoding") {
            request.insert("grpc-accept-encoding", identity);
        }
        request.remove(SEC_WEBSOCKET_EXTENSIONS);
        Redactor { finders, wanted: range::widen(method, request), head_only: method == "HEAD" }
    }

    /// One that also masks what `other` does.
    pub fn and(&self, other: Option<Redactor>) -> Redactor {
        let Some(mut other) = other else { return self.clone() };
        other.finders.extend(self.finders.iter().cloned());
        other
    }

    /// The whole answer, as the guest may see it. Takes it with its hop-by-hop headers still there.
    pub fn response<B>(&self, response: Response<B>) -> Result<Response<Redacted<B>>, Unreadable>
    where
        B: Body<Data = Bytes>,
    {
        let (mut head, body) = response.into_parts();
        let bodiless = self.head_only || matches!(head.status.as_u16(), 100..200 | 204 | 304);
        let partial = head.status == StatusCode::PARTIAL_CONTENT;
        let inflater = match Coding::of(&head.headers) {
            _ if has_other_compression(&head.headers) => return Err(Unreadable::Compressed),
            _ if bodiless || body.is_end_stream() => None,
            Coding::Identity => None,
            Coding::Gzip if !partial => Some(Inflater::gzip()),
            Coding::Deflate if !partial => Some(Inflater::deflate()),
            _ => return Err(Unreadable::Compressed),
        };
        // Asked for in a way that was not widened, as with Azure's own range header.
        if partial && self.wanted.is_none() && !range::has_other_unit(&head.headers) {
            return Err(Unreadable::Range);
        }
        let window = self.wanted.filter(|_| partial).map(|wanted| range::narrow(wanted, &mut head));
        let window = window.transpose()?;
        if inflater.is_some() {
            head.headers.remove(CONTENT_ENCODING);
            head.headers.remove(CONTENT_LENGTH);
        }
        if inflater.is_some() || window.is_some() {
            for name in DIGESTS {
                head.headers.remove(name);
            }
        }
        let media = head.headers.get(CONTENT_TYPE).map_or(&[][..], HeaderValue::as_bytes);
        let is_grpc = media == b"application/grpc" || media.starts_with(b"application/grpc+");
        let mut masker = Masker::new(&self.finders, None);
        mask_headers(&mut masker, &mut head.headers);
        let reason = head.extensions.get::<ReasonPhrase>();
        if reason.is_some_and(|reason| masker.whole(reason.as_bytes()).is_some()) {
            head.extensions.remove::<ReasonPhrase>();
        }
        let length = match window {
            Some(window) => Some(window.length),
            None => body.size_hint().exact().filter(|_| inflater.is_none()),
        };
        let body = Redacted {
            ended: body.is_end_stream(),
            body,
            unread: Bytes::new(),
            inflater,
            compressed: false,
            masker: Masker::new(&self.finders, is_grpc.then(|| Framing::new(Protocol::Grpc))),
            skip: window.map_or(0, |Window { skip, .. }| skip),
            length,
            trailers: None,
        };
        Ok(Response::from_parts(head, body))
    }

    /// For all that the server sends after it has switched to WebSocket.
    pub fn websocket(&self) -> Masker {
        Masker::new(&self.finders, Some(Framing::new(Protocol::WebSocket)))
    }
}

/// The request offered none of these.
fn has_other_compression(headers: &HeaderMap) -> bool {
    let other_than = |name: &str, plain: &str| {
        let mut values = headers.get_all(name).iter();
        values.any(|value| !value.as_bytes().eq_ignore_ascii_case(plain.as_bytes()))
    };
    other_than(TRANSFER_ENCODING.as_str(), "chunked")
        || other_than("grpc-encoding", "identity")
        || other_than(SEC_WEBSOCKET_EXTENSIONS.as_str(), "")
}

fn mask_headers(masker: &mut Masker, headers: &mut HeaderMap) {
    let names = headers.keys().filter(|name| masker.whole(name.as_ref()).is_some());
    for name in names.cloned().collect::<Vec<_>>() {
        headers.remove(name);
    }
    for value in headers.values_mut() {
        if let Some(masked) = masker.whole(value.as_bytes()) {
            *value = HeaderValue::try_from(masked).expect("the mask fits wherever other bytes did");
        }
    }
}

/// A body that is decoded, masked and cut to its range as it is read. After an error it gives
/// nothing more, so the start of a value that was cut short stays behind.
pub struct Redacted<B> {
    body: B,
    ended: bool,
    unread: Bytes,
    inflater: Option<Inflater>,
    /// Whether the inflater has had any input. An empty body is not a truncated one.
    compressed: bool,
    masker: Masker,
    skip: u64,
    /// How much is still to be given, where that is known.
    length: Option<u64>,
    trailers: Option<HeaderMap>,
}

impl<B> Redacted<B>
where
    B: Body<Data = Bytes> + Unpin,
    B::Error: Into<BoxError>,
{
    /// The next masked bytes, which may be none.
    fn poll_piece(&mut self, context: &mut Context<'_>) -> Poll<Result<Bytes, BoxError>> {
        if self.unread.is_empty() {
            let frame = ready!(Pin::new(&mut self.body).poll_frame(context));
            match frame.transpose().map_err(Into::into)?.map(Frame::into_data) {
                Some(Ok(data)) => self.unread = data,
                Some(Err(trailers)) => return Poll::Ready(self.end(trailers.into_trailers().ok())),
                None => return Poll::Ready(self.end(None)),
            }
        }
        let piece = match &mut self.inflater {
            Some(inflater) => {
                self.compressed |= !self.unread.is_empty();
                inflater.piece(&mut self.unread)?
            }
            None => std::mem::take(&mut self.unread),
        };
        Poll::Ready(Ok(self.masker.push(piece)))
    }

    fn end(&mut self, mut trailers: Option<HeaderMap>) -> Result<Bytes, BoxError> {
        if let Some(inflater) = self.inflater.as_mut().filter(|_| self.compressed) {
            inflater.finish()?;
        }
        let rest = self.masker.finish();
        if let Some(trailers) = &mut trailers {
            mask_headers(&mut self.masker.unframed(), trailers);
        }
        (self.ended, self.trailers) = (true, trailers);
        Ok(rest)
    }

    fn cut(&mut self, mut piece: Bytes) -> Bytes {
        let within = |count: u64, piece: &Bytes| count.min(piece.len() as u64) as usize;
        let skipped = within(self.skip, &piece);
        piece.advance(skipped);
        self.skip -= skipped as u64;
        if let Some(length) = &mut self.length {
            piece.truncate(within(*length, &piece));
            *length -= piece.len() as u64;
        }
        piece
    }
}

impl<B> Body for Redacted<B>
where
    B: Body<Data = Bytes> + Unpin,
    B::Error: Into<BoxError>,
{
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        while !self.ended {
            let piece = ready!(self.poll_piece(context)).inspect_err(|_| self.ended = true)?;
            let piece = self.cut(piece);
            if !piece.is_empty() {
                return Poll::Ready(Some(Ok(Frame::data(piece))));
            }
        }
        Poll::Ready(self.trailers.take().map(|trailers| Ok(Frame::trailers(trailers))))
    }

    fn is_end_stream(&self) -> bool {
        self.ended && self.trailers.is_none()
    }

    fn size_hint(&self) -> SizeHint {
        self.length.map_or_else(SizeHint::default, SizeHint::with_exact)
    }
}
