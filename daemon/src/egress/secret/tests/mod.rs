mod answers;
mod ranges;
mod requests;

use std::convert::Infallible;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use futures::{FutureExt, Stream, stream};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Body, Frame};
use hyper::{HeaderMap, Response};

use super::*;
use crate::egress::inspect::tests::{gzip, headers};
use crate::egress::policy::{Host, Path, Scope, Sets};

const HOST: &str = "api.example.com";
const TOKEN: &str = "bwsecret_00112233445566778899aabbccddeeff";
const VALUE: &str = "sk-Live/4f9+Qz=\"7<a>?~ Zx~~>";
/// Bound to `GET /v1/**` on the same host.
const NARROW: &str = "bwsecret_ffffffffffffffffffffffffffffffff";
const NARROW_VALUE: &str = "narrow0123456789";

fn keyring() -> Keyring {
    let sets = Sets::default();
    let granted = |name: &str, placeholder: &str, value: &str, narrow: bool| {
        let (methods, paths) = (["GET".to_owned()], ["/v1/**".to_owned()]);
        let (methods, paths) = (narrow.then_some(&methods[..]), narrow.then_some(&paths[..]));
        let scope = Scope::compile(&[HOST.to_owned()], methods, paths, &sets).unwrap();
        Granted { name: name.into(), placeholder: placeholder.into(), value: value.into(), scope }
    };
    Keyring::new(vec![
        granted("token", TOKEN, VALUE, false),
        granted("narrow", NARROW, NARROW_VALUE, true),
    ])
}

/// `request` is such as `GET https://api.example.com/v1`.
fn apply(request: &str, headers: &mut HeaderMap) -> Result<Used, Misplaced> {
    let (method, url) = request.split_once(' ').unwrap();
    let url = url::Url::parse(url).unwrap();
    let host = Host::parse(url.host_str().unwrap()).unwrap();
    let (port, path) = (url.port_or_known_default().unwrap(), Path::normalise(url.path()).unwrap());
    keyring().apply(&host, port, method, &path, url.scheme() == "https", headers)
}

/// For a request that holds no placeholder.
fn redactor(method: &str, request: &mut HeaderMap) -> Redactor {
    apply(&format!("{method} https://{HOST}/"), request).unwrap().redactor.unwrap()
}

fn basic(pair: &str) -> String {
    format!("Basic {}", STANDARD.encode(pair))
}

fn answer<S: Stream<Item = Frame<Bytes>> + Unpin>(
    status: u16,
    pairs: &[(&str, &str)],
    frames: S,
) -> Response<impl Body<Data = Bytes, Error = Infallible> + Unpin + use<S>> {
    let mut response = Response::new(StreamBody::new(futures::StreamExt::map(frames, Ok)));
    *response.status_mut() = status.try_into().unwrap();
    *response.headers_mut() = headers(pairs);
    response
}

fn chunks(body: &[u8], size: usize) -> stream::Iter<std::vec::IntoIter<Frame<Bytes>>> {
    let frames = body.chunks(size).map(|chunk| Frame::data(Bytes::copy_from_slice(chunk)));
    stream::iter(frames.collect::<Vec<_>>())
}

/// All that can be read without waiting.
fn pieces<B>(body: &mut B) -> Result<Vec<Bytes>, B::Error>
where
    B: Body<Data = Bytes> + Unpin,
{
    let frames = std::iter::from_fn(|| body.frame().now_or_never().flatten());
    frames.map(|frame| Ok(frame?.into_data().unwrap())).collect()
}

fn stars(text: &str) -> String {
    "*".repeat(text.len())
}

#[test]
fn only_what_fits_a_header_and_can_be_found_again_is_stored() {
    for value in [VALUE, "12345678", &"a".repeat(MAX_VALUE_BYTES)] {
        assert_eq!(check_value(value), Ok(()));
    }
    for (value, cause) in [
        ("1234567", "shorter than 8"),
        (&"a".repeat(MAX_VALUE_BYTES + 1), "longer than 8192"),
        ("12345678\r\nX-Injected: 1", "line break"),
        ("12345678\n", "line break"),
        ("\u{feff}12345678", "byte order mark"),
        ("1234\x005678", "printable ASCII"),
        ("1234ü5678", "printable ASCII"),
        (" 12345678", "space"),
        (TOKEN, "placeholder"),
    ] {
        let error = check_value(value).unwrap_err();
        assert!(error.contains(cause) && !error.contains(value), "{error}");
    }
}
