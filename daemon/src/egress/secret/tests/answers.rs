use std::io::Write;

use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use flate2::write::{GzEncoder, ZlibEncoder};
use futures::StreamExt;
use hyper::ext::ReasonPhrase;

use super::*;

const GZIP: (&str, &str) = ("content-encoding", "gzip");

fn plain() -> Redactor {
    redactor("GET", &mut HeaderMap::new())
}

fn through(redactor: &Redactor, pairs: &[(&str, &str)], body: &[u8], size: usize) -> Vec<u8> {
    let mut response = redactor.response(answer(200, pairs, chunks(body, size))).unwrap();
    pieces(response.body_mut()).unwrap().concat()
}

/// What the guest gets of a body that the server has not ended.
fn so_far(pairs: &[(&str, &str)], body: &[u8]) -> Vec<u8> {
    let open = chunks(body, usize::MAX).chain(stream::pending());
    pieces(plain().response(answer(200, pairs, open)).unwrap().body_mut()).unwrap().concat()
}

#[test]
fn an_echo_is_masked_in_each_usual_form_wherever_the_chunks_are_cut() {
    let redactor = plain();
    let json = serde_json::to_string(VALUE).unwrap();
    let json = &json[1..json.len() - 1];
    for form in [
        VALUE,
        NARROW_VALUE,
        &VALUE.to_uppercase(),
        &hex::encode_upper(VALUE),
        &percent_encoding::utf8_percent_encode(VALUE, percent_encoding::NON_ALPHANUMERIC)
            .to_string(),
        &url::form_urlencoded::byte_serialize(VALUE.as_bytes()).collect::<String>(),
        "sk-Live/4f9%2BQz%3D%227%3Ca%3E%3F~%20Zx~~%3E",
        json,
        &json.replace('/', "\\/"),
        r#"sk-Live/4f9+Qz=\"7\u003ca\u003e?~ Zx~~\u003e"#,
        "sk-Live/4f9+Qz=&quot;7&lt;a&gt;?~ Zx~~&gt;",
        STANDARD.encode(VALUE).trim_matches('='),
        &STANDARD.encode(VALUE).trim_matches('=').replace('+', "%2B").replace('/', "%2F"),
        &URL_SAFE_NO_PAD.encode(VALUE),
    ] {
        let body = |form: &str| format!("sk-Li[{form}{form}]sk-Li");
        for size in [1, 2, 7, usize::MAX] {
            let masked = through(&redactor, &[], body(form).as_bytes(), size);
            assert_eq!(String::from_utf8(masked).unwrap(), body(&stars(form)), "{form}");
        }
    }
}

#[test]
fn an_echo_is_masked_inside_base64_at_each_alignment_and_in_utf16() {
    let redactor = plain();
    for (user, after) in ["u:", "us:", "use:"].into_iter().flat_map(|u| [(u, ""), (u, "\"}")]) {
        let text = format!("{user}{VALUE}{after}");
        for encoded in [STANDARD.encode(&text), URL_SAFE_NO_PAD.encode(&text)] {
            let masked = through(&redactor, &[], encoded.as_bytes(), 5);
            let left = masked.iter().filter(|byte| !b"*=".contains(byte)).count();
            let edges = if after.is_empty() { 1 } else { 3 };
            assert!(left <= (user.len() + after.len()) * 4 / 3 + edges, "{text}: {masked:?}");
        }
    }
    for order in [u16::to_le_bytes, u16::to_be_bytes] {
        let body: Vec<_> = VALUE.encode_utf16().flat_map(order).collect();
        assert!(through(&redactor, &[], &body, 5).iter().all(|byte| b"*\0".contains(byte)));
    }
}

#[test]
fn an_echo_is_masked_in_the_status_line_headers_and_trailers() {
    let echo = |value: &str| headers(&[("x-echo", "a"), ("x-echo", &format!("Bearer {value}"))]);
    let frames = [Frame::data("sk-".into()), Frame::trailers(echo(VALUE))];
    let mut response = answer(401, &[], stream::iter(frames));
    *response.headers_mut() = echo(VALUE);
    response.headers_mut().extend(headers(&[(NARROW_VALUE, "as a name")]));
    response.extensions_mut().insert(ReasonPhrase::try_from(VALUE.as_bytes()).unwrap());

    let (head, body) = plain().response(response).unwrap().into_parts();
    assert_eq!(head.headers, echo(&stars(VALUE)));
    assert_eq!(head.extensions.get::<ReasonPhrase>(), None);
    let body = body.collect().now_or_never().unwrap().unwrap();
    assert_eq!(body.trailers(), Some(&echo(&stars(VALUE))));
    assert_eq!(body.to_bytes(), "sk-");
}

#[test]
fn only_a_tail_that_could_start_a_secret_waits() {
    assert_eq!(so_far(&[], b"data: sk-\n\n"), b"data: sk-\n\n");
    assert_eq!(so_far(&[], b"data: sk-Live"), b"data: ");

    let mut encoder = GzEncoder::new(Vec::new(), flate2::Compression::default());
    let events = b"data: 1\n\n".repeat(20_000);
    encoder.write_all(&events).unwrap();
    encoder.flush().unwrap();
    assert!(so_far(&[GZIP], encoder.get_ref()) == events);
}

#[test]
fn a_whole_grpc_or_websocket_message_never_waits() {
    let grpc = [("content-type", "application/grpc")];
    assert_eq!(so_far(&grpc, b"\0\0\0\0\x03sk-\0\0\0\0\x04sk-"), b"\0\0\0\0\x03sk-\0\0\0\0\x04");

    let redactor = plain();
    let long = [&[0x82, 127, 0, 0, 0, 0, 0, 1, 0, 0][..], &[0x82, 126, 1, 0], &[0x81, 100]];
    for (header, length) in long.into_iter().zip([65536, 256, 100]) {
        let frame = |value: &str| {
            [header, format!("{}{value}sk-", ".".repeat(length - VALUE.len() - 3)).as_bytes()]
                .concat()
        };
        for size in [1, 9, usize::MAX] {
            let (mut masker, sent) = (redactor.websocket(), frame(VALUE).repeat(2));
            let got = sent.chunks(size).flat_map(|chunk| masker.push(chunk.to_vec().into()));
            assert!(got.collect::<Vec<_>>() == frame(&stars(VALUE)).repeat(2), "{length} {size}");
        }
    }
}

#[test]
fn a_compressed_echo_is_decoded_and_masked() {
    let redactor = plain();
    let mut zlib = ZlibEncoder::new(Vec::new(), flate2::Compression::default());
    zlib.write_all(VALUE.as_bytes()).unwrap();
    let (first, second) = VALUE.as_bytes().split_at(9);
    for (coding, body) in [
        ("GZip", gzip(VALUE.as_bytes())),
        ("gzip", [gzip(first), gzip(second)].concat()),
        ("deflate", zlib.finish().unwrap()),
    ] {
        let pairs = [("content-encoding", coding), ("content-length", "9"), ("content-md5", "x")];
        for size in [1, usize::MAX] {
            let mut response = redactor.response(answer(200, &pairs, chunks(&body, size))).unwrap();
            assert_eq!(response.headers(), &HeaderMap::new());
            assert_eq!(pieces(response.body_mut()).unwrap().concat(), stars(VALUE).as_bytes());
        }
    }
    assert_eq!(through(&redactor, &[GZIP], b"", 1), b"");
}

#[test]
fn a_body_that_compresses_well_is_decoded_in_small_pieces() {
    let body = chunks(&gzip(&vec![b'.'; 2 << 20]), usize::MAX);
    let pieces = pieces(plain().response(answer(200, &[GZIP], body)).unwrap().body_mut()).unwrap();
    assert_eq!(pieces.iter().map(Bytes::len).sum::<usize>(), 2 << 20);
    assert!(pieces.iter().all(|piece| piece.len() <= 128 << 10));
}

#[test]
fn a_broken_body_ends_in_an_error_without_the_start_of_a_secret() {
    let body = gzip(format!("a {}", &VALUE[..20]).as_bytes());
    let cut = answer(200, &[GZIP], chunks(&body[..body.len() - 1], usize::MAX));
    let mut body = plain().response(cut).unwrap().into_body();
    let mut next = || body.frame().now_or_never().unwrap();
    assert_eq!(next().unwrap().unwrap().into_data().unwrap(), "a ");
    assert!(next().unwrap().is_err());
    assert!(next().is_none());
}

#[test]
fn an_answer_that_cannot_be_searched_is_refused() {
    let refusal = |method, status, pair| {
        let response = answer(status, &[pair], chunks(b"x", 1));
        redactor(method, &mut HeaderMap::new()).response(response).err()
    };
    for (status, pair) in [
        (200, ("content-encoding", "br")),
        (200, ("content-encoding", "gzip, gzip")),
        (206, GZIP),
        (200, ("transfer-encoding", "gzip, chunked")),
        (200, ("grpc-encoding", "gzip")),
        (101, ("sec-websocket-extensions", "permessage-deflate")),
    ] {
        assert_eq!(refusal("GET", status, pair), Some(Unreadable::Compressed), "{pair:?}");
    }
    assert_eq!(refusal("HEAD", 200, ("content-encoding", "br")), None);
    assert_eq!(refusal("GET", 304, ("content-encoding", "br")), None);
}

#[test]
fn a_value_that_overlaps_itself_or_has_the_greatest_length_is_masked_whole() {
    let longest: String = VALUE.chars().cycle().take(MAX_VALUE_BYTES).collect();
    for (value, text) in [("abababab", "ab".repeat(5000)), (&longest, longest.clone())] {
        let mut masker = Masker::new(&[mask::Finder::new(value).into()], None);
        assert!(masker.whole(text.as_bytes()).unwrap() == stars(&text).as_bytes());
    }
}
