//! The matchers against naive models, which backtrack and try one rule and one server at a time.

use blastwall_protocol::rest::{Act, EgressMode, HttpRequest};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use serde_json::{Value, json};

use super::paths::{allows, denies};
use super::scopes::scope;
use super::{API, Court, mutation, policy, push, query, seeded, sets, word};
use crate::egress::policy::path::decode;
use crate::egress::policy::{Host, Path, Seen, suggest};

fn word_matches(pattern: &str, word: &str) -> bool {
    match pattern.split_once('*') {
        None => pattern == word,
        Some((before, after)) => word
            .strip_prefix(before)
            .is_some_and(|rest| (0..=rest.len()).any(|skip| word_matches(after, &rest[skip..]))),
    }
}

fn segments_match(pattern: &[&str], path: &[String]) -> bool {
    match (pattern, path) {
        ([], path) => path.is_empty(),
        (["**", rest @ ..], _) => (0..=path.len()).any(|skip| segments_match(rest, &path[skip..])),
        ([first, rest @ ..], [segment, more @ ..]) => {
            word_matches(first, segment) && segments_match(rest, more)
        }
        (_, []) => false,
    }
}

fn path_matches(pattern: &str, path: &[String]) -> bool {
    segments_match(&pattern.split('/').skip(1).collect::<Vec<_>>(), path)
}

/// The segments that a server routes by. Each bit of `habits` is one thing that it does.
fn read_by_server(path: &str, habits: u8) -> Vec<String> {
    let has = |bit: u8| habits & (1 << bit) != 0;
    let before = |text: &str, end: char| text.split(end).next().unwrap().to_owned();
    let mut segments: Vec<_> = path.split('/').map(str::to_owned).collect();
    if has(0) {
        segments = segments.iter().map(|segment| before(segment, ';')).collect();
    }
    for _ in 0..=u8::from(has(1)) {
        segments = segments.iter().map(|segment| decode(segment)).collect();
    }
    if has(2) {
        let whole = segments.join("/");
        let whole = if has(3) { before(&before(&whole, '?'), ';') } else { whole };
        segments = whole.split(['/', '\\']).map(str::to_owned).collect();
    }
    if has(4) {
        segments = segments.iter().map(|segment| before(segment, ';')).collect();
    }
    segments.retain(|segment| !segment.is_empty());
    segments
}

fn any_pattern() -> impl Strategy<Value = String> {
    let segment = select(vec!["a", "b", "ab", "*", "a*", "*b", "*a*", "**"]);
    vec(segment, 1..4).prop_map(|segments| format!("/{}", segments.join("/")))
}

fn plain_path() -> impl Strategy<Value = String> {
    vec(select(vec!["a", "b", "ab", "ba"]), 1..4).prop_map(|parts| format!("/{}", parts.join("/")))
}

fn odd_text(parts: &[&'static str]) -> impl Strategy<Value = String> + use<> {
    let parts = [&["a", "a", "b", "b", "/", "/"], parts].concat();
    vec(select(parts), 1..7).prop_map(|parts| format!("/{}", parts.concat()))
}

/// Spellings that servers read differently.
fn odd_path() -> impl Strategy<Value = String> {
    odd_text(&["%2F", "%5c", "%252F", ";", "%3B", "%3F", "%2561"])
}

fn any_host() -> impl Strategy<Value = &'static str> {
    select(vec![API, "b.example.com"])
}

fn any_rule() -> impl Strategy<Value = Value> {
    let host = select(vec![API, "api.example.com:8443", "*.example.com", "b.example.com"]);
    let methods = prop::option::of(vec(select(vec!["GET", "put", "POST"]), 1..3));
    let request = (host.clone(), methods, prop::option::of(vec(any_pattern(), 1..3)));
    prop_oneof![
        1 => host.prop_map(Value::from),
        6 => request.prop_map(|(h, m, p)| json!({"host": h, "methods": m, "paths": p})),
    ]
}

fn any_policy() -> impl Strategy<Value = Value> {
    let lists = (vec(any_rule(), 0..6), vec(any_rule(), 0..2), vec(any_rule(), 0..2));
    lists.prop_map(|(allow, ask, deny)| json!({"allow": allow, "ask": ask, "deny": deny}))
}

fn any_act() -> impl Strategy<Value = Act> {
    select(vec![query("a"), mutation("b"), push("refs/heads/a"), push("HEAD"), Act::Unknown])
}

/// The manual's words for one layer: 0 allows, 1 asks and 2 refuses.
fn strictness(policy: &Value, host: &str, port: u16, method: &str, path: &str) -> u8 {
    let matches = |list: &str, rule: &Value| {
        let named = rule.as_str().or(rule["host"].as_str()).unwrap();
        let (named, port_matches) = match named.split_once(':') {
            Some((named, only)) => (named, only == port.to_string()),
            None => (named, list != "allow" || port == 443),
        };
        let any = |key: &str, test: &dyn Fn(&str) -> bool| {
            rule[key].as_array().is_none_or(|all| all.iter().any(|x| test(x.as_str().unwrap())))
        };
        port_matches
            && word_matches(named, host)
            && any("methods", &|m| m.to_uppercase() == method || (m, method) == ("GET", "HEAD"))
            && any("paths", &|pattern| path_matches(pattern, &read_by_server(path, 0)))
    };
    let listed = |list| policy[list].as_array().unwrap().iter().any(|rule| matches(list, rule));
    match ["deny", "ask", "allow"].into_iter().find(|list| listed(*list)) {
        Some("allow") => 0,
        Some("ask") => 1,
        _ => 2,
    }
}

proptest! {
    #![proptest_config(seeded(2000))]

    #[test]
    fn a_plain_path_matches_as_the_manual_says(pattern in any_pattern(), path in plain_path()) {
        let expected = path_matches(&pattern, &read_by_server(&path, 0));
        prop_assert_eq!([allows(&pattern, &path), denies(&pattern, &path)], [expected; 2]);
    }

    #[test]
    fn allow_matches_only_if_every_server_agrees_and_deny_if_any_does(
        pattern in any_pattern(),
        path in odd_path(),
    ) {
        let forwarded = Path::normalise(&path).unwrap();
        let agrees = |habits| path_matches(&pattern, &read_by_server(forwarded.as_str(), habits));
        prop_assert!(!allows(&pattern, &path) || (0..32).all(agrees));
        prop_assert!(denies(&pattern, &path) || !(0..32).any(agrees));
    }

    #[test]
    fn a_normal_path_is_stable_and_no_server_finds_a_step_upwards_in_it(
        raw in odd_text(&[".", "..", "%2e", "%252e", "%2F", "%5C", ";", "%", "%25", "é", " "]),
    ) {
        if let Ok(path) = Path::normalise(&raw) {
            prop_assert_eq!(&Path::normalise(path.as_str()).unwrap(), &path);
            prop_assert!(hyper::Uri::try_from(path.as_str()).is_ok());
            for habits in 0..32 {
                prop_assert!(!read_by_server(path.as_str(), habits).contains(&"..".to_owned()));
            }
        }
    }

    #[test]
    fn a_request_gets_the_strictest_answer_of_any_layer(
        policies in vec(any_policy(), 1..3),
        host in any_host(),
        port in select(vec![443, 443, 8443]),
        method in select(vec!["GET", "HEAD", "PUT", "POST"]),
        path in plain_path(),
    ) {
        let court = Court::of(&policies.iter().cloned().map(policy).collect::<Vec<_>>());
        let request = word(&court.decide(host, port, &format!("{method} {path}"), &[], false).1);
        let rank = |word| ["allow", "ask"].iter().position(|w| *w == word).unwrap_or(2) as u8;
        let expected = policies.iter().map(|p| strictness(p, host, port, method, &path)).max();
        prop_assert_eq!(Some(rank(court.admit(host, port)).max(rank(request))), expected);
    }

    #[test]
    fn fields_match_as_globs(patterns in vec("[ab*]{1,4}", 1..4), field in "[ab]{1,5}") {
        let court = Court::new(json!({"allow": [{"host": API, "graphql": {"fields": patterns}}]}));
        let expected = patterns.iter().any(|pattern| word_matches(pattern, &field));
        prop_assert_eq!(court.request("POST /graphql", &[query(&field)]) == "allow", expected);
    }

    #[test]
    fn a_scope_within_another_covers_no_path_that_the_other_does_not(
        inner in any_pattern(),
        outer in any_pattern(),
        paths in vec(prop_oneof![plain_path(), odd_path()], 20),
    ) {
        let [inner, outer] = [inner, outer].map(|pattern| scope(API, "", &pattern).unwrap());
        let host = Host::parse(API).unwrap();
        prop_assert!(inner.is_within(&inner));
        for path in paths.iter().map(|path| Path::normalise(path).unwrap()) {
            let [in_inner, in_outer] = [&inner, &outer].map(|s| s.covers(&host, 443, "GET", &path));
            prop_assert!(!inner.is_within(&outer) || !in_inner || in_outer, "{}", path);
        }
    }
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn a_suggestion_compiles_and_allows_all_that_observing_let_through(
        current in any_policy(),
        requests in vec(
            (
                prop_oneof![any_host(), Just("192.0.2.1"), Just("2001:db8::1")],
                select(vec![80, 443, 8443]),
                select(vec!["GET", "HEAD", "POST", "POST", "put", "ANY"]),
                odd_text(&["*", ":", "{", "%2F", ";", ".git", "/git-receive-pack", "%20", "%25"]),
                vec(any_act(), 0..3),
            ),
            1..12,
        ),
    ) {
        let mut current = policy(current);
        current.mode = EgressMode::Observe;
        let passes = |court: &Court, request: &HttpRequest, words: &[&str]| {
            let HttpRequest { host, port, method, path, acts } = request;
            let decision = court.decide(host, *port, &format!("{method} {path}"), acts, false).1;
            words.contains(&court.admit(host, *port)) && words.contains(&word(&decision))
        };
        let observing = Court::of(std::slice::from_ref(&current));
        let requests: Vec<_> = requests
            .into_iter()
            .filter_map(|(host, port, method, path, acts)| {
                let path = Path::normalise(&path).ok()?.to_string();
                Some(HttpRequest { host: host.into(), port, method: method.into(), path, acts })
            })
            .filter(|request| passes(&observing, request, &["allow", "observe"]))
            .collect();
        let seen: Vec<_> = requests.iter().cloned().map(Seen::Request).collect();
        let suggested = suggest(&current, &seen, &sets());
        let enforcing = Court::of(std::slice::from_ref(&suggested));
        for request in &requests {
            prop_assert!(passes(&enforcing, request, &["allow"]), "{:?} {:?}", request, suggested);
        }
        prop_assert_eq!(enforcing.admit("unseen.example", 443), "unlisted");
        prop_assert_eq!(&suggest(&suggested, &seen, &sets()), &suggested);
    }
}
