//! Headers that may hold placeholders, and answers that may hold values.

use std::convert::Infallible;
use std::sync::LazyLock;

use blastwall_daemon::egress::policy::{Host, Path, Scope, Sets};
use blastwall_daemon::egress::secret::{Granted, Keyring, Misplaced, Redactor, Used};
use bytes::Bytes;
use futures::{FutureExt, stream};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use hyper::{HeaderMap, Response, StatusCode};

use super::{Target, contains, gzip, headers, split};

const BOUND: &str = "api.example.com";
const PLACEHOLDER: &str = "bwsecret_00112233445566778899aabbccddeeff";
const VALUE: &str = "abab/+~?>abab";

/// Header lines.
pub const REQUEST: Target = Target {
    run: request,
    seeds: &[
        b"authorization:Bearer bwsecret_00112233445566778899aabbccddeeff\nconnection:close, te",
        b"authorization:Basic dTpid3NlY3JldF8wMDExMjIzMzQ0NTU2Njc3ODg5OWFhYmJjY2RkZWVmZg==",
        b"cookie:a=\"bwsecret_00112233445566778899aabbccddeeff\"; b=c\nhost:api.example.com",
        b"x-api-key:bwsecret_ffffffffffffffffffffffffffffffff\nrange:bytes=70000-70001",
    ],
};

/// The headers of both the request and the answer, then an empty line and the body. In all of
/// them, `$` stands for the value.
pub const ANSWER: Target = Target {
    run: answer,
    seeds: &[
        b"x-echo:Bearer $\n\n{\"a\": \"$\", \"b\": \"abab$/+~?>abab YWJhYi8rfj8+YWJhYg==\"} aba",
        b"range:bytes=2-5\ncontent-range:bytes 0-19/20\n\nabc$defg",
        b"range:bytes=-4\ncontent-range:bytes 10-29/*\n\nabc$defg",
        b"content-type:application/grpc\n\n\0\0\0\0\x0fa$a\0\0\0\0\0",
        b"a:b\n\n\x81\x0fa$a\x82\x7e\0\x0d$\x89\0",
        b"content-encoding:deflate\n\n\x78\x01\x00\x0d\0\xf2\xff$",
    ],
};

static KEYRING: LazyLock<Keyring> = LazyLock::new(|| {
    let scope = Scope::compile(&[BOUND.to_owned()], None, None, &Sets::default()).unwrap();
    let (placeholder, value) = (PLACEHOLDER.to_owned(), VALUE.to_owned());
    Keyring::new(vec![Granted { name: "token".to_owned(), placeholder, value, scope }])
});

fn apply(host: &str, tls: bool, headers: &mut HeaderMap) -> Result<Used, Misplaced> {
    let (host, path) = (Host::parse(host).unwrap(), Path::normalise("/").unwrap());
    KEYRING.apply(&host, 443, "GET", &path, tls, headers)
}

fn has(headers: &HeaderMap, text: &str) -> bool {
    headers.values().any(|value| contains(value.as_bytes(), text))
}

fn request(input: &[u8]) {
    let sent = headers(input);
    let mut elsewhere = sent.clone();
    let passed = apply("other.example.com", true, &mut elsewhere).is_ok();
    assert_eq!(elsewhere, sent);
    assert!(!passed || !has(&sent, PLACEHOLDER));
    assert_eq!(apply(BOUND, false, &mut sent.clone()).is_ok(), passed);

    // With no placeholder in it, any `Authorization` is the guest's own.
    let authorizes =
        sent.get_all("authorization").iter().any(|v| !v.as_bytes().trim_ascii().is_empty());
    assert!(KEYRING.has_foreign_credential(&sent) || !(passed && authorizes));

    let mut swapped = sent.clone();
    match apply(BOUND, true, &mut swapped) {
        Ok(used) => {
            assert_eq!(used.names.is_empty(), passed);
            assert!(!has(&swapped, PLACEHOLDER));
            assert!(swapped.get_all("host").iter().eq(sent.get_all("host")));
            assert!(contains(input, VALUE) || !format!("{swapped:?}").contains(VALUE));
        }
        Err(misplaced) => assert!(swapped == sent && !misplaced.why.contains(VALUE)),
    }
}

/// `None` for an answer that is refused or that breaks off.
fn pass(redactor: &Redactor, headers: &HeaderMap, body: &[u8], size: usize) -> Option<Bytes> {
    let frames = body.chunks(size).map(|chunk| Frame::data(Bytes::copy_from_slice(chunk)));
    let mut response =
        Response::new(StreamBody::new(stream::iter(frames.map(Ok::<_, Infallible>))));
    *response.headers_mut() = headers.clone();
    if headers.contains_key("content-range") {
        *response.status_mut() = StatusCode::PARTIAL_CONTENT;
    }
    let (head, body) = redactor.response(response).ok()?.into_parts();
    assert!(!has(&head.headers, VALUE));
    Some(body.collect().now_or_never().unwrap().ok()?.to_bytes())
}

fn answer(input: &[u8]) {
    let input = input.split(|byte| *byte == b'$').collect::<Vec<_>>().join(VALUE.as_bytes());
    let (lines, body) = split(&input, b"\n\n");
    let given = headers(lines);
    let Ok(used) = apply(BOUND, true, &mut given.clone()) else { return };
    let redactor = used.redactor.unwrap();

    let plain = pass(&redactor, &HeaderMap::new(), body, usize::MAX).unwrap();
    assert!(plain.len() == body.len() && !contains(&plain, VALUE));
    assert!(plain.iter().zip(body).all(|(after, before)| after == before || *after == b'*'));
    assert_eq!(pass(&redactor, &HeaderMap::new(), body, 1).unwrap(), plain);
    assert_eq!(pass(&redactor, &headers(b"content-encoding:gzip"), &gzip(body), 7).unwrap(), plain);

    let outcome = pass(&redactor, &given, body, usize::MAX);
    assert_eq!(pass(&redactor, &given, body, 3), outcome);
    // A value that two gRPC messages share is not found.
    let framed = has(&given, "application/grpc");
    assert!(framed || !contains(&outcome.unwrap_or_default(), VALUE));

    let [whole, cut] = [usize::MAX, 1].map(|size| {
        let mut masker = redactor.websocket();
        let pieces = body.chunks(size).map(|chunk| masker.push(Bytes::copy_from_slice(chunk)));
        [pieces.collect::<Vec<_>>().concat(), masker.finish().to_vec()].concat()
    });
    assert!(whole == cut && whole.len() == body.len());
}
