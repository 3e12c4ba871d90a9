use serde_json::json;

use super::super::graphql::{MAX_BODY, acts, acts_of_document};
use super::*;

const JSON: (&str, &str) = ("content-type", "application/json");
const FORM: (&str, &str) = ("content-type", "application/x-www-form-urlencoded");
const GZIP: (&str, &str) = ("content-encoding", "gzip");
const QUERY: &str = r#"{"query": "{ a }"}"#;

fn document(text: &str) -> Result<String, Unjudgeable> {
    acts_of_document(text).map(|acts| shown(&acts))
}

fn post(pairs: &[(&str, &str)], body: impl AsRef<[u8]>) -> Result<String, Unjudgeable> {
    acts("POST", None, &headers(pairs), body.as_ref()).map(|acts| shown(&acts))
}

fn get(query: &str) -> Result<String, Unjudgeable> {
    acts("GET", Some(query), &HeaderMap::new(), b"").map(|acts| shown(&acts))
}

#[test]
fn every_top_level_field_counts_whatever_it_is_called_or_wrapped_in() {
    for (text, expected) in [
        ("{ b { inner } a a }", "query a, query b"),
        ("mutation query { viewer: volumeDelete(id: 1) { id } }", "mutation volumeDelete"),
        ("query mutation { mutation }", "query mutation"),
        (
            "query A { a } mutation B { b } subscription C { c }",
            "query a, mutation b, subscription c",
        ),
        ("mutation { ... on Mutation { ... @skip(if: true) { a } } }", "mutation a"),
        ("mutation { ...F } fragment F on M { ...G } fragment G on M { a ...F }", "mutation a"),
        ("query { ...F } mutation { ...F } fragment F on T { a }", "query a, mutation a"),
        ("{ a { ...F } } fragment F on T { inner }", "query a"),
        (
            "\u{feff}# mutation { x }\r\n,mutation,{,a(s: \"} b #\", t: \"\"\"\n\" }\"\"\")}",
            "mutation a",
        ),
    ] {
        assert_eq!(document(text).as_deref(), Ok(expected), "{text}");
    }
}

#[test]
fn a_document_that_servers_could_read_differently_is_refused() {
    for (text, cause) in [
        ("", "invalid at byte 0"),
        ("{ a } }", "invalid at byte 6"),
        ("Mutation { a }", "invalid"),
        ("mutation { ...Stored }", "lacks the fragment Stored"),
        ("{ ...F } fragment F on T { a } fragment F on T { b }", "twice: F"),
        ("{ ...F } fragment F on T { ...F }", "no GraphQL document that selects a field"),
        ("fragment F on T { a }", "no operation"),
        ("{ a } type T { b: Int }", "no operation or fragment"),
        ("{ a } # \u{2028} mutation { b }", "comment"),
        ("{ a } # \x0c mutation { b }", "comment"),
        ("{ a( # \r s: \"\"\"\n s: 1) b # \"\"\" \r)\n}", "comment"),
        (r#"{ a(s: """ \""" ) b(s: """) }"#, "use a variable"),
        ("{ a(s: \"\n\") }", "use a variable"),
    ] {
        assert_refused(document(text), cause);
    }
}

#[test]
fn a_request_is_bounded() {
    let nested = |depth| format!("{}{}", "{a".repeat(depth), "}".repeat(depth));
    assert_eq!(document(&nested(64)).unwrap(), "query a");
    assert_refused(document(&nested(65)), "nested more than 64");
    for opening in ["{a(b:", "query($a:"] {
        assert_refused(document(&format!("{opening}{}", "[".repeat(40_000))), "nested");
    }
    let fields =
        |count| format!("{{{}}}", (0..count).map(|n| format!("f{n} ")).collect::<String>());
    assert_eq!(document(&fields(256)).unwrap().split(", ").count(), 256);
    assert_refused(document(&fields(257)), "more than 256 top-level");
    assert_refused(document(&format!("{{{}}}", "a".repeat(257))), "over 256 characters");

    let long = json!({"query": format!("{{{}}}", "a ".repeat(13_000))});
    assert_eq!(post(&[JSON], long.to_string()).unwrap(), "query a");
    assert_refused(post(&[JSON], json!([long, long]).to_string()), "more than 50000 tokens");
    assert_refused(post(&[JSON], format!("[{}]", [QUERY; 101].join(","))), "more than 100");

    let full = QUERY.to_owned() + &" ".repeat(MAX_BODY - QUERY.len());
    assert_eq!(post(&[JSON], &full).unwrap(), "query a");
    assert_refused(post(&[JSON], full.clone() + " "), "larger than 1 MiB");
    assert_refused(post(&[JSON, GZIP], gzip(full.repeat(3).as_bytes())), "larger than 1 MiB");
}

#[test]
fn fragments_that_double_at_each_step_are_walked_once() {
    let steps = (0..500).map(|n| format!("fragment F{n} on T {{ ...F{0} ...F{0} }}", n + 1));
    let text = format!("{{ ...F0 }} fragment F500 on T {{ a }} {}", steps.collect::<String>());
    assert_eq!(document(&text).unwrap(), "query a");
}

#[test]
fn each_way_of_sending_a_document_is_read() {
    for outcome in [
        post(&[JSON], QUERY),
        post(&[("content-type", "Application/JSON ; Charset=\"UTF-8\"")], QUERY),
        post(&[JSON], format!("\u{feff}{QUERY}\r\n")),
        post(
            &[JSON],
            r#"{"\u0071uery": "{ \u0061 }", "variables": {"query": 1}, "extensions": null}"#,
        ),
        post(&[JSON, GZIP], gzip(QUERY.as_bytes())),
        post(&[("content-type", "application/graphql")], "{ a }"),
        post(&[FORM], "query=%7B+a+%7D&variables=%7B%7D"),
        post(&[FORM], QUERY),
        post(&[], QUERY),
        get("api-version=2&%71uery=%7Ba%7D&operationName=x"),
    ] {
        assert_eq!(outcome.unwrap(), "query a");
    }
}

#[test]
fn all_documents_of_a_request_count() {
    let batch = json!([
        {"query": "query A { a } mutation B { b }", "operationName": "A"},
        {"query": "mutation { c }"},
    ]);
    let batch = batch.to_string();
    for method in ["GET", "POST"] {
        let found = acts(method, Some("query=mutation{d}"), &headers(&[JSON]), batch.as_bytes());
        assert_eq!(shown(&found.unwrap()), "query a, mutation b, mutation c, mutation d");
    }
}

#[test]
fn an_envelope_that_servers_could_read_differently_is_refused() {
    let hidden = r#"{"query": "{ a }", "variables": {"v": "&query=mutation{b}&"}}"#;
    let zipped = gzip(QUERY.as_bytes());
    for (outcome, cause) in [
        (post(&[JSON], r#"{"query": "{ a }", "\u0071uery": "{ b }"}"#), "duplicate field `query`"),
        (post(&[JSON], r#"{"query": "{ a }", "Query": "{ b }"}"#), "unknown field `Query`"),
        (post(&[JSON], QUERY.repeat(2)), "trailing characters"),
        (post(&[JSON], r#"{"query": ["{ a }"]}"#), "expected a string"),
        (post(&[JSON], "[]"), "no GraphQL document"),
        (post(&[JSON], ""), "no GraphQL document"),
        (post(&[JSON], b"\xff\xfe{\0"), "not UTF-8"),
        (post(&[JSON, FORM], QUERY), "twice"),
        (post(&[("content-type", "application/json; charset=utf-7")], QUERY), "charset=utf-8"),
        (post(&[("content-type", "multipart/form-data; boundary=x")], QUERY), "multipart"),
        (post(&[FORM], hidden), "two ways"),
        (post(&[FORM, GZIP], &zipped), "two ways"),
        (post(&[JSON, GZIP], &zipped[..zipped.len() - 1]), "not valid gzip"),
        (post(&[JSON, ("content-encoding", "br")], QUERY), "Content-Encoding"),
        (post(&[JSON, ("upgrade", "websocket")], QUERY), "WebSocket"),
        (get("query={a}&query={b}"), "twice"),
        (get("query={a}&Query={b}"), "\"Query\""),
        (get("query={a}&query%5B%5D={b}"), "\"query[]\""),
        (get("query={a}&x=1;query={b}"), "`;`"),
        (get("query={a(s:\"%u0022\")}"), "two hex digits"),
        (get("query={a}%ff"), "not UTF-8"),
    ] {
        assert_refused(outcome, cause);
    }
}

#[test]
fn a_persisted_query_passes_only_with_the_document_that_its_hash_names() {
    let hash = hex::encode(ring::digest::digest(&ring::digest::SHA256, b"{a}"));
    let extensions = json!({"persistedQuery": {"version": 1, "sha256Hash": hash}});
    let with = |query| post(&[JSON], json!({"query": query, "extensions": extensions}).to_string());
    assert_eq!(with(Some("{a}")).unwrap(), "query a");
    assert_eq!(get(&format!("query={{a}}&extensions={extensions}")).unwrap(), "query a");
    assert_refused(with(Some("{b}")), "is not that of `query`");
    assert_refused(with(None), "persisted query");
    assert_refused(get(&format!("extensions={extensions}")), "persisted query");
    assert_refused(get("query={a}&documentId=7"), "documentId");
    assert_refused(post(&[JSON], r#"{"query": "{a}", "id": "7"}"#), "unknown field `id`");
}
