use blastwall_protocol::rest::BlockedReason;
use serde_json::{Value, json};

use super::{API, Court, policy, sets, word};
use crate::egress::policy::{Decision, Host, Layer, Refusal};

#[test]
fn a_request_rule_opens_its_host_for_the_requests_that_it_names() {
    let court = Court::new(json!({
        "allow": [{"host": "API.example.com.", "methods": [" get", "Put"], "paths": ["/v1/**"]}],
        "ask": [{"host": API, "methods": ["DELETE", "PUT"], "paths": ["/v1/volumes/*"]}],
        "deny": [{"host": "*.example.com", "paths": ["/v1/volumes/production"]}],
    }));
    assert_eq!(court.admit(API, 443), "allow");
    for (line, expected) in [
        ("GET /v1/a?b=/c", "allow"),
        ("HEAD /v1/a", "allow"),
        ("PUT /v1/a", "allow"),
        ("get /v1/a", "unlisted"),
        ("POST /v1/a", "unlisted"),
        ("GET /v2/a", "unlisted"),
        ("PUT /v1/volumes/a", "ask"),
        ("delete /v1/volumes/a", "ask"),
        ("DELETE /v1/volumes/production", "denied"),
        ("GET /v1/volumes/production", "denied"),
    ] {
        assert_eq!(court.request(line, &[]), expected, "{line}");
    }
}

#[test]
fn a_denied_get_is_a_denied_head_and_the_refusal_names_the_rule() {
    let rule = json!({"host": API, "methods": ["GET"], "paths": ["/a\r\n"]});
    let court = Court::new(json!({"allow": [API], "deny": [{"host": API, "paths": ["/b"]}, rule]}));
    let rule = Some("GET api.example.com /a".into());
    let refusal = Refusal { reason: BlockedReason::Denied, rule };
    assert_eq!(court.decide(API, 443, "HEAD /a", &[], false).1, Decision::Deny(refusal));
    assert_eq!(court.request("POST /a", &[]), "allow");
}

#[test]
fn only_the_hosts_and_ports_of_request_rules_are_seen() {
    let ceiling = policy(json!({"allow": ["*"], "deny": [{"host": "c.example", "paths": ["/"]}]}));
    let own = policy(json!({"allow": ["d.example", {"host": "@mirrors", "methods": ["GET"]}]}));
    let court = Court::of(&[ceiling, own]);
    for (host, port, seen, get) in [
        ("a.example", 80, true, "allow"),
        ("a.example", 22, false, "unlisted"),
        ("x.b.example", 81, true, "allow"),
        ("x.b.example", 443, false, "unlisted"),
        ("c.example", 22, true, "ceiling"),
        ("d.example", 443, false, "allow"),
    ] {
        assert_eq!(court.judge().sees_requests(&Host::parse(host).unwrap(), port), seen, "{host}");
        assert_eq!(word(&court.decide(host, port, "GET /", &[], false).1), get, "{host}:{port}");
    }
}

#[test]
fn an_approved_connection_is_not_held_again_for_the_same_reason() {
    let (get, put) =
        (json!({"host": API, "methods": ["GET"]}), json!({"host": API, "methods": ["PUT"]}));
    for (json, connection, requests) in [
        (json!({"ask": [API]}), "ask", ["allow", "allow"]),
        (json!({"ask": [API, put]}), "ask", ["allow", "ask"]),
        (json!({"default": "ask"}), "ask", ["allow", "allow"]),
        (json!({"default": "ask", "deny": [put]}), "ask", ["allow", "denied"]),
        (json!({"default": "ask", "allow": [get]}), "allow", ["allow", "ask"]),
        (json!({"mode": "observe", "allow": [get]}), "allow", ["allow", "observe"]),
        (json!({"mode": "observe", "ask": [put]}), "allow", ["observe", "ask"]),
    ] {
        let court = Court::new(json.clone());
        assert_eq!(court.admit(API, 443), connection, "{json}");
        assert_eq!(["GET /", "PUT /"].map(|line| court.request(line, &[])), requests, "{json}");
    }
}

#[test]
fn only_secrets_refuses_a_credential_that_is_not_ours() {
    let court = Court::new(json!({"allow": [
        {"host": API, "methods": ["PUT"], "only_secrets": true},
        {"host": API, "methods": ["GET"]},
    ]}));
    let decide = |line, foreign| court.decide(API, 443, line, &[], foreign).1;
    assert_eq!([decide("PUT /", false), decide("GET /", true)].each_ref().map(word), ["allow"; 2]);
    let rule = Some("PUT api.example.com only secrets".into());
    let reason = BlockedReason::NotAllowed;
    assert_eq!(decide("PUT /", true), Decision::Deny(Refusal { reason, rule }));
    assert_eq!(decide("POST /", true), Decision::Deny(reason.into()));
}

#[test]
fn bad_request_rules_are_explained() {
    let (long, many) = (format!("/{}", "a".repeat(1024)), vec!["/a"; 1001]);
    for (mut rule, cause, hint) in [
        (json!({"host": "https://a.example/v1"}), "not a URL", "`a.example`"),
        (json!({"host": "@none"}), "no such set", "@mirrors"),
        (json!({"methods": []}), "`methods` is empty", "leave it out"),
        (json!({"methods": ["*"]}), "not a method", "leave `methods` out"),
        (json!({"methods": ["GET,POST"]}), "\"GET,POST\" in `methods`", "one each"),
        (json!({"paths": []}), "`paths` is empty", "leave it out"),
        (json!({"paths": many}), "at most 1000 entries", ""),
        (json!({"paths": [long]}), "at most 1024 bytes", ""),
        (json!({"paths": ["v1/*"]}), "starts with a slash", "\"/v1/*\""),
        (json!({"paths": ["*"]}), "starts with a slash", "`/**`"),
        (json!({"paths": ["https://a.example/v1"]}), "a URL, not a path", "\"/v1\""),
        (json!({"paths": ["/a?b=c"]}), "query", "\"/a\""),
        (json!({"paths": ["/a**"]}), "stands alone", "`/a/**`"),
        (json!({"paths": ["/users/{id}"]}), "named parameter", "`*`"),
        (json!({"paths": ["/users/:id"]}), "named parameter", "`*`"),
        (json!({"paths": ["/a/../b"]}), "`..` segment", ""),
        (json!({"paths": ["/a//b"]}), "doubled slash", ""),
        (json!({"paths": ["/100%"]}), "hexadecimal", ""),
        (json!({"paths": ["/a\u{1b}b"]}), "control character", ""),
        (json!({"graphql": {"operations": []}}), "`graphql.operations` is empty", "leave it out"),
        (json!({"graphql": {"fields": ["a.b"]}}), "cannot contain '.'", "top-level"),
        (json!({"graphql": {}, "git_push": {}}), "both", "a rule for each"),
        (json!({"git_push": {"branches": ["agent/"]}}), "slash at an end", "`agent/*`"),
        (json!({"git_push": {"branches": ["v[12]"]}}), "cannot contain '['", "only wildcard"),
        (json!({"git_push": {"branches": [""]}}), "it is empty", ""),
        (json!({"git_push": {}, "methods": ["POST"]}), "git chooses", "leave `methods` out"),
        (json!({"only_secrets": true}), "only in `allow`", "allows this host"),
    ] {
        rule.as_object_mut().unwrap().entry("host").or_insert(API.into());
        let error = Layer::of(&policy(json!({"ask": [API, rule]})), &sets()).unwrap_err();
        let text = error.to_string();
        assert_eq!(error.field(), "egress.ask[1]");
        assert!(text.contains(cause) && !text.contains(char::is_control), "{text}");
        assert!(text.len() < 1000, "{text}");
        assert!(error.hint().unwrap_or_default().contains(hint), "{}", error.with_hint());
    }
}

#[test]
fn a_rule_whose_lists_multiply_too_far_is_refused() {
    let names = |prefix| (0..1000).map(|n| format!("{prefix}{n}")).collect::<Vec<_>>();
    let rule = json!({"host": API, "paths": names("/"), "graphql": {"fields": names("f")}});
    let error = Layer::of(&policy(json!({"allow": [rule]})), &sets()).unwrap_err();
    assert!(error.to_string().contains("more than 2000000 characters"), "{error}");
}

#[test]
fn ten_thousand_rules_on_one_host_each_hold() {
    let rule =
        |n| json!({"host": API, "methods": ["GET"], "paths": [format!("/**/item-{n}-*/**")]});
    let rules: Vec<Value> = (0..10_000).map(rule).collect();
    let court = Court::new(json!({"allow": rules}));
    for n in [0, 7, 9999] {
        let rule = format!("GET {API} /**/item-{n}-*/**");
        let found = court.decide(API, 443, &format!("GET /a/item-{n}-b/c"), &[], false).1;
        assert_eq!(found, Decision::Allow(Some(rule.into())));
    }
    assert_eq!(court.request("GET /a/item-10000-b/c", &[]), "unlisted");
}

#[test]
fn wildcards_never_backtrack_and_a_match_past_the_budget_is_refused() {
    let path = format!("GET /{}", "a".repeat(8000));
    let court = |stars| {
        let pattern = format!("/{}b", "*a".repeat(stars));
        Court::new(json!({"allow": [API], "deny": [{"host": API, "paths": [pattern]}]}))
    };
    assert_eq!(court(30).request(&path, &[]), "allow");
    assert_eq!(court(30).request(&format!("{path}b"), &[]), "denied");
    assert_eq!(court(500).request(&format!("{path}b"), &[]), "limit");
}
