//! Request bodies that rules look into.

use blastwall_daemon::egress::inspect::git::Push;
use blastwall_daemon::egress::inspect::{Unjudgeable, graphql};
use blastwall_protocol::rest::{Act, GraphqlOperation};
use hyper::HeaderMap;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use super::{Target, contains, gzip, headers, split};

pub const GRAPHQL_DOCUMENT: Target = Target {
    run: graphql_document,
    seeds: &[
        b"{ a }",
        b"query Q($v: [Int!]! = [1, -2.5e3] @d) { x: a(b: {c: $v, d: \"\\u00e9\\\"\"}) { e } }",
        b"mutation { ...F ... on M @skip(if: true) { b } } fragment F on M { c ...F }",
        b"# note\r\nsubscription { a(s: \"\"\"\n \"block\" \\ \"\"\", t: null) }",
        b"\"about\" type T implements I { a(b: Int): [T] } extend union U = A | B",
    ],
};

/// The URL's query, then headers, then an empty line and the body.
pub const GRAPHQL_REQUEST: Target = Target {
    run: graphql_request,
    seeds: &[
        b"query=%7Ba%7D&variables={}&extensions={\"clientLibrary\":1}",
        b"x=1\ncontent-type:application/json; charset=utf-8\n\n{\"query\":\"mutation{a}\"}",
        b"\ncontent-type:application/json\n\n[{\"query\":\"{a}\",\"variables\":{\"v\":[1]}},\
          {\"query\":\"{b}\",\"operationName\":null}]",
        b"\n\n{\"query\":\"{a}\",\"extensions\":{\"persistedQuery\":{\"sha256Hash\":\"00\"}}}",
        b"query={a}\ncontent-type:application/graphql\n\n\xef\xbb\xbfmutation { b }",
        b"\ncontent-type:application/x-www-form-urlencoded\n\nquery=mutation+%7Ba%7D&b=1",
        b"\ncontent-type:application/json\ncontent-encoding:gzip\n\n\x1f\x8b\x08\0\0\0\0\0\0\x03\x03\0",
    ],
};

pub const GIT_PUSH: Target = Target {
    run: git_push,
    seeds: &[
        include_bytes!("../../seeds/git/delete"),
        include_bytes!("../../seeds/git/probe"),
        include_bytes!("../../seeds/git/several"),
        include_bytes!("../../seeds/git/sha256"),
        include_bytes!("../../seeds/git/shallow"),
        include_bytes!("../../seeds/git/signed"),
    ],
};

fn check_graphql(outcome: &Result<Vec<Act>, Unjudgeable>) {
    let acts = match outcome {
        Ok(acts) => acts,
        Err(cause) => return check_cause(cause),
    };
    assert!(!acts.is_empty() && acts.is_sorted_by(|a, b| a < b));
    for act in acts {
        let Act::Graphql { field, .. } = act else { panic!("{act:?}") };
        assert!(!field.is_empty() && field.chars().all(|c| c.is_ascii_alphanumeric() || c == '_'));
    }
}

fn check_cause(Unjudgeable(cause): &Unjudgeable) {
    assert!((1..=300).contains(&cause.len()) && cause.bytes().all(|b| matches!(b, b' '..=b'~')));
}

fn graphql_document(input: &[u8]) {
    let document = String::from_utf8_lossy(input);
    let outcome = graphql::acts_of_document(&document);
    check_graphql(&outcome);

    let json = serde_json::json!({"query": document}).to_string();
    let as_json = headers(b"content-type:application/json");
    assert_eq!(graphql::acts("POST", None, &as_json, json.as_bytes()), outcome);
    let query = format!("query={}", utf8_percent_encode(&document, NON_ALPHANUMERIC));
    assert_eq!(graphql::acts("GET", Some(&query), &HeaderMap::new(), b""), outcome);

    // Nothing in a valid document hides a mutation that follows it.
    if let Ok(mut expected) = outcome {
        expected.push(Act::Graphql { operation: GraphqlOperation::Mutation, field: "z".into() });
        expected.sort();
        expected.dedup();
        match graphql::acts_of_document(&format!("{document}\nmutation {{ z }}")) {
            Ok(acts) => assert_eq!(acts, expected),
            Err(cause) => assert!(cause.0.contains("has more than"), "{cause}"),
        }
    }
}

fn graphql_request(input: &[u8]) {
    let (head, body) = split(input, b"\n\n");
    let (query, lines) = split(head, b"\n");
    let (query, headers) = (String::from_utf8_lossy(query), headers(lines));
    let outcome = graphql::acts("POST", Some(&query), &headers, body);
    check_graphql(&outcome);

    // A request asks for all that its URL and its body would ask for alone.
    let Ok(acts) = outcome else { return };
    let alone = [(Some(&*query), &[][..]), (None, body)];
    let alone = alone.map(|(query, body)| graphql::acts("POST", query, &headers, body));
    assert!(alone.iter().flatten().flatten().all(|act| acts.contains(act)));
}

fn git_push(input: &[u8]) {
    let read = |lines: &[u8], body: &[u8], size| {
        let mut push = Push::new(&headers(lines)).unwrap();
        body.chunks(size).find_map(|chunk| push.feed(chunk).transpose())
    };
    let outcome = read(b"", input, usize::MAX);
    assert_eq!(read(b"", input, 1), outcome);
    assert_eq!(read(b"content-encoding:gzip", &gzip(input), 61), outcome);
    if let Some(Err(cause)) = read(b"content-encoding:gzip", input, 61) {
        check_cause(&cause);
    }
    match outcome {
        None => {}
        Some(Err(cause)) => check_cause(&cause),
        Some(Ok(acts)) => acts.iter().for_each(|act| {
            let Act::GitPush { reference, delete } = act else { panic!("{act:?}") };
            assert!(reference.starts_with("refs/") && !reference.contains(char::is_whitespace));
            let zeros = if *delete { "0".repeat(40) } else { String::new() };
            assert!(contains(input, format!("{zeros} {reference}")));
        }),
    }
}
