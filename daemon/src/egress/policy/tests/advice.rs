use blastwall_protocol::rest::{Act, Action, HttpRequest};
use serde_json::{Value, json};

use super::{API, Court, mutation, policy, push, query, sets};
use crate::egress::policy::{Layer, Seen, explain, suggest, warnings};

fn connection(host: &str, port: u16) -> Seen {
    Seen::Connection { host: host.to_owned(), port }
}

fn request(host: &str, port: u16, method: &str, path: &str, acts: Vec<Act>) -> Seen {
    let [host, method, path] = [host, method, path].map(str::to_owned);
    Seen::Request(HttpRequest { host, port, method, path, acts })
}

#[test]
fn an_explanation_gives_the_action_the_rule_and_the_reason() {
    use Action::{Allow, Ask, Deny};
    let court = Court::new(json!({
        "allow": [
            {"host": API, "methods": ["GET"]},
            {"host": API, "paths": ["/app.git"], "git_push": {"branches": ["a"]}},
            "[2001:db8::1]:22",
        ],
        "ask": ["held.example", {"host": API, "paths": ["/graphql"], "graphql": {}}],
        "deny": ["bad.example"],
    }));
    let host = |text| explain::host(court.judge(), text).unwrap();
    let url = |text, method, acts: &[Act]| explain::url(court.judge(), text, method, acts).unwrap();
    for (found, action, rule, why) in [
        (host(" API.example.com.\n"), Allow, "GET api", "check a URL"),
        (host("[2001:db8::1]:22"), Allow, "[2001", "connections to [2001:db8::1]:22"),
        (host("bad.example:22"), Deny, "bad.example", "`deny` rule"),
        (host("other.example"), Deny, "", "No rule allows connections to other.example:443"),
        (url("api.example.com/a/../b", None, &[]), Allow, "GET api", "GET /b on"),
        (url("https://api.example.com/", Some("put"), &[]), Deny, "", "No rule allows PUT /"),
        (url("https://api.example.com/a/..%2fb", None, &[]), Deny, "", "hides a `..`"),
        (url("http://held.example/a", None, &[]), Ask, "held.example", "held.example:80"),
        (url("api.example.com/graphql", None, &[query("a")]), Ask, "api", "POST /graphql"),
        (url("api.example.com/graphql", None, &[]), Deny, "api", "Give a GraphQL document"),
        (url("api.example.com/app.git/", None, &[push("refs/heads/a")]), Allow, "api", "receive"),
    ] {
        assert!(found.action == action && found.why.contains(why), "{found:?}");
        assert_eq!(found.rule.is_none(), rule.is_empty(), "{found:?}");
        assert!(found.rule.unwrap_or_default().starts_with(rule));
    }
    for (text, cause) in [("*.example.com", "many hosts"), ("https://a.example", "`a.example`")] {
        assert!(explain::host(court.judge(), text).unwrap_err().contains(cause));
    }
    for (text, method, cause) in [
        ("ssh://a.example/", None, "HTTP"),
        ("https://", None, "not valid"),
        ("a.example", Some("GET /"), "not a method"),
    ] {
        assert!(explain::url(court.judge(), text, method, &[]).unwrap_err().contains(cause));
    }
}

#[test]
fn warnings_name_rules_that_are_too_wide_or_without_effect() {
    let get = json!({"host": API, "methods": ["GET"], "paths": ["/v1/admin/*"]});
    let (admin, post) =
        (json!({"host": API, "paths": ["/v1/**"]}), json!({"host": API, "methods": ["POST"]}));
    let queries = json!({"host": API, "graphql": {"operations": ["query"]}});
    for (json, field, message) in [
        (json!({"mode": "observe"}), "mode", "observe"),
        (json!({"allow": [API, "*:443"]}), "allow[1]", "any host"),
        (json!({"allow": ["8.0.0.0/8"]}), "allow[0]", "wider than a /16"),
        (json!({"allow": ["s3.amazonaws.com"]}), "allow[0]", "anyone can host"),
        (json!({"allow": [admin]}), "allow[0]", "every method"),
        (json!({"allow": [{"host": API, "graphql": {}}]}), "allow[0]", "every mutation"),
        (json!({"allow": [{"host": API, "paths": ["/a"], "git_push": {}}]}), "allow[0]", "branch"),
        (json!({"allow": [API], "deny": ["*.example.com"]}), "allow[0]", "`*.example.com` covers"),
        (json!({"allow": [API], "ask": [API]}), "allow[0]", "`ask` rule"),
        (json!({"ask": [get], "deny": [admin]}), "ask[0]", "no effect"),
        (json!({"allow": [API, get]}), "allow[1]", "limits nothing"),
        (json!({"allow": [post, queries]}), "allow[1]", "limits nothing"),
        (json!({"deny": [queries]}), "deny[0]", "no endpoint"),
        (json!({"deny": [{"host": API, "methods": ["DELET"]}]}), "deny[0]", "spelling"),
    ] {
        let found = warnings(&policy(json), &sets());
        assert_eq!(found.len(), 1, "{message}: {found:?}");
        assert_eq!(found[0].field, format!("egress.{field}"));
        assert!(found[0].message.contains(message), "{found:?}");
    }
    let sound = json!({
        "allow": ["*.example.net", "@mirrors", "192.0.2.0/24", get, queries],
        "ask": [{"host": API, "methods": ["DELETE"]}],
        "deny": ["a.example.net", "a.example:80", {"host": API, "paths": ["/v1/admin/keys"]}],
    });
    assert_eq!(warnings(&policy(sound), &sets()), []);
    assert_eq!(warnings(&policy(json!({"allow": vec!["*"; 200]})), &sets()).len(), 100);
}

#[test]
fn a_suggestion_adds_only_what_was_seen_and_lacks_a_rule() {
    let reads = json!({"host": API, "methods": ["GET"]});
    let current = json!({"mode": "observe", "allow": [reads, "@mirrors"], "deny": ["bad.example"]});
    let seen = [
        connection("z.example", 443),
        connection("both.example", 443),
        request("both.example", 80, "GET", "/a", vec![]),
        connection("2001:db8::1", 22),
        connection("a.example", 443),
        connection("bad.example", 443),
        connection(API, 443),
        request(API, 443, "GET", "/a", vec![]),
        request(API, 443, "PUT", "/b*/:c", vec![]),
        request(API, 443, "PUT", "/a", vec![]),
        request(API, 443, "POST", "/graphql", vec![mutation("b"), mutation("a")]),
        request(API, 443, "POST", "/a/git-receive-pack", vec![push("refs/heads/a")]),
    ];
    let host = "api.example.com:443";
    let (graphql, git_push) = (
        json!({"operations": ["mutation"], "fields": ["a", "b"]}),
        json!({"branches": ["refs/heads/a"]}),
    );
    let expected = json!({"deny": ["bad.example"], "allow": [
        reads, "@mirrors", "[2001:db8::1]:22", "both.example", "z.example:443",
        {"host": host, "methods": ["PUT"], "paths": ["/a", "/b%2A/%3Ac"]},
        {"host": host, "methods": ["POST"], "paths": ["/graphql"], "graphql": graphql},
        {"host": host, "paths": ["/a/git-receive-pack"], "git_push": git_push},
    ]});
    assert_eq!(suggest(&policy(current), &seen, &sets()), policy(expected));
}

#[test]
fn a_suggestion_that_would_overflow_is_coarsened_and_still_compiles() {
    let current = policy(json!({"allow": [{"host": API, "methods": ["GET"]}]}));
    let path = |n| format!("/a/b/c/d/{n}{}", "x".repeat(1000));
    let seen: Vec<_> = (0..2100).map(|n| request(API, 443, "PUT", &path(n), vec![])).collect();
    let added = serde_json::to_value(&suggest(&current, &seen, &sets()).allow[1..]).unwrap();
    assert_eq!(added[0]["paths"], json!(["/a/b/c/d/**"]));

    let full: Vec<Value> = (0..9998).map(|n| format!("h{n}.example").into()).collect();
    let seen: Vec<_> = (1..=4).map(|port| connection(API, port)).collect();
    let suggested = suggest(&policy(json!({"allow": full})), &seen, &sets());
    assert!(suggested.allow.len() == 10_000 && Layer::of(&suggested, &sets()).is_ok());
}
