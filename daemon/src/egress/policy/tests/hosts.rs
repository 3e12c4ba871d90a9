use std::sync::Arc;

use blastwall_protocol::rest::BlockedReason::{self, AboveCeiling, Denied, NotAllowed};
use blastwall_protocol::rest::Policy;
use proptest::prelude::*;
use serde_json::json;

use super::{Court, policy, seeded, sets, strings};
use crate::egress::policy::index::MAX_RULES;
use crate::egress::policy::rule::{Pattern, Rule};
use crate::egress::policy::{
    Decision, Host, Judge, Layer, Layers, Lookup, Name, PolicyError, Sets,
};
use crate::egress::{Egress, Settings};

fn compile(allow: &[String], deny: &[String]) -> Result<Arc<Layer>, PolicyError> {
    Layer::compile(Some(allow), deny, &sets()).map(Arc::new)
}

fn layer(allow: &[&str], deny: &[&str]) -> Arc<Layer> {
    compile(&strings(allow), &strings(deny)).unwrap()
}

/// The last layer is the sandbox's.
fn refusal(layers: &[Arc<Layer>], host: &str, port: u16) -> Option<BlockedReason> {
    let (sandbox, ceilings) = layers.split_last().unwrap();
    let layers = Layers { ceilings: ceilings.to_vec(), sandbox: sandbox.clone() };
    let operator = Layer::compile(None, &[], &Sets::default()).unwrap();
    let judge = Judge { operator: &operator, layers: &layers };
    match judge.admit(&Host::parse(host).unwrap(), port) {
        Decision::Deny(refusal) => Some(refusal.reason),
        Decision::Allow(_) => None,
        other => panic!("{other:?}"),
    }
}

#[test]
fn an_empty_policy_allows_nothing_and_a_misspelt_one_is_an_error() {
    for closed in [layer(&[], &[]), Layer::closed()] {
        assert_eq!(refusal(&[closed], "example.com", 443), Some(NotAllowed));
    }
    let error = serde_json::from_str::<Policy>(r#"{"egress": {"alow": []}}"#).unwrap_err();
    assert!(error.to_string().contains("alow"));
}

#[test]
fn names_have_one_form() {
    for (text, name) in [
        ("EXAMPLE.Com.", "example.com"),
        ("Bücher.example", "xn--bcher-kva.example"),
        ("example。com", "example.com"),
        ("_a.1.example", "_a.1.example"),
    ] {
        assert_eq!(Name::parse(text).unwrap().as_str(), name);
    }
    let (label, long) = ("a".repeat(64), "a.".repeat(127) + "a");
    let odd = ["", ".", "a..b", "a.b..", "a\0.b", "[a.b]", "u@a.b", "a b", "a%2eb", &label, &long];
    let numeric = ["2130706433", "0x7f000001", "127.1", "0177.0.0.1", "a.0X1", "１２７.0.0.1"];
    for text in odd.iter().chain(&numeric) {
        assert!(Name::parse(text).is_err(), "{text:?}");
    }
}

#[test]
fn rules_match_what_they_name_and_no_more() {
    for (rule, host, port, allowed) in [
        ("example.com", "example.com", 80, true),
        ("\u{feff} Example.COM.\r\n", "example.com", 443, true),
        ("example.com", "example.com", 22, false),
        ("example.com", "a.example.com", 443, false),
        ("example.com:22", "example.com", 22, true),
        ("example.com:22", "example.com", 443, false),
        ("example.com", "dns.google", 443, false),
        ("example.com", "one.one.one.one", 853, false),
        ("*.example.com", "a.b.example.com", 443, true),
        ("*.example.com", "example.com", 443, false),
        ("*.example.com", "badexample.com", 443, false),
        ("*.example.com", "a.example.com.example.net", 443, false),
        ("*.internal", "wiki.internal", 443, true),
        ("*", "example.com", 22, true),
        ("*:443", "example.com", 22, false),
        ("*", "192.0.2.1", 443, false),
        ("192.0.2.0/24", "192.0.2.255", 443, true),
        ("192.0.2.0/24", "192.0.3.0", 443, false),
        ("192.0.2.0/24:22", "192.0.2.1", 22, true),
        ("0.0.0.0/0", "example.com", 443, false),
        ("::ffff:192.0.2.1", "192.0.2.1", 443, true),
        ("[2001:db8::/32]:22", "2001:db8::1", 22, true),
        ("@mirrors", "a.example", 443, true),
        ("@mirrors", "x.b.example", 81, true),
        ("@mirrors", "x.b.example", 443, false),
    ] {
        let refusal = refusal(&[layer(&[rule], &[])], host, port);
        assert_eq!(refusal.is_none(), allowed, "{rule:?} on {host}:{port}");
    }
}

#[test]
fn bad_rules_are_explained() {
    for (rule, cause, hint) in [
        ("https://u:p@Example.com:8443/a?b", "not a URL", Some("`example.com:8443`")),
        ("example.com/simple", "not a URL", Some("`example.com`")),
        ("*.com", "anyone can register", Some("example.com")),
        ("*.co.uk", "anyone can register", Some("example.co.uk")),
        ("*.github.io", "anyone can register", Some("example.github.io")),
        ("@mirror", "no such set", Some("@mirrors")),
        ("a.*.example.com", "comes first", None),
        ("example.com:0", "1 to 65535", None),
        ("example.com:", "1 to 65535", None),
        ("192.0.2.0/33", "address range", None),
        ("010.0.0.1", "ends in a number", None),
        ("[example.com]", "cannot contain", None),
        ("", "empty", None),
    ] {
        let error = compile(&strings(&[rule]), &[]).unwrap_err();
        let text = error.to_string();
        assert!(text.starts_with("egress.allow") && text.contains(rule), "{text}");
        assert!(text.contains(cause), "{text}");
        assert_eq!(error.hint().is_some(), hint.is_some(), "{text}");
        assert!(error.with_hint().contains(hint.unwrap_or_default()), "{}", error.with_hint());
    }
}

#[test]
fn a_list_is_bounded_with_its_sets_counted() {
    let mut rules: Vec<_> = (0..MAX_RULES).map(|n| format!("h{n}.example")).collect();
    assert_eq!(refusal(&[compile(&rules, &[]).unwrap()], "h9999.example", 443), None);
    rules[0] = "@mirrors".to_owned();
    assert!(compile(&[], &rules).unwrap_err().to_string().contains("at most 10000"));
}

#[test]
fn the_reason_says_whose_rule_must_change() {
    let ceiling = layer(&["*.example.com"], &["admin.example.com"]);
    let sandbox = layer(&["a.example.com", "b.example.com", "example.net"], &["b.example.com"]);
    for (host, reason) in [
        ("a.example.com", None),
        ("b.example.com", Some(Denied)),
        ("c.example.com", Some(NotAllowed)),
        ("admin.example.com", Some(AboveCeiling)),
        ("example.net", Some(AboveCeiling)),
        ("example.org", Some(AboveCeiling)),
    ] {
        assert_eq!(refusal(&[ceiling.clone(), sandbox.clone()], host, 443), reason, "{host}");
    }
}

#[test]
fn deny_beats_ask_beats_allow_and_the_rest_gets_the_default() {
    let hosts = ["a.example.com", "b.example.com", "c.example.com", "example.net", "192.0.2.1"];
    for (mode, default, rest) in [
        ("enforce", "deny", "unlisted"),
        ("enforce", "ask", "ask"),
        ("observe", "deny", "observe"),
        ("observe", "ask", "observe"),
    ] {
        let court = Court::new(json!({
            "mode": mode,
            "default": default,
            "allow": ["*.example.com"],
            "ask": ["b.example.com", "c.example.com"],
            "deny": ["c.example.com"],
        }));
        assert_eq!(
            hosts.map(|host| court.admit(host, 443)),
            ["allow", "ask", "denied", rest, rest]
        );
        assert_eq!(hosts.map(|host| court.admit(host, 22)), [rest, "ask", "denied", rest, rest]);
    }
}

#[test]
fn observing_and_asking_do_not_lift_a_ceiling() {
    let ceiling = policy(json!({"allow": ["a.example"], "ask": ["b.example"]}));
    for (sandbox, within) in
        [(json!({"mode": "observe"}), "observe"), (json!({"default": "ask"}), "ask")]
    {
        let court = Court::of(&[ceiling.clone(), policy(sandbox)]);
        let found = ["a.example", "b.example", "c.example"].map(|host| court.admit(host, 443));
        assert_eq!(found, [within, "ask", "ceiling"]);
    }
    let court = Court::of(&[policy(json!({"mode": "observe"})), policy(json!({}))]);
    assert_eq!(court.admit("a.example", 443), "unlisted");
}

#[test]
fn a_star_in_ask_holds_an_address_but_opens_none() {
    let court = Court::new(json!({"allow": ["192.0.2.1"], "ask": ["*"]}));
    assert_eq!([court.admit("192.0.2.1", 443), court.admit("192.0.2.2", 443)], ["ask", "unlisted"]);
    let court =
        Court::new(json!({"allow": ["192.0.2.1"], "ask": [{"host": "*", "methods": ["PUT"]}]}));
    let put = |host| super::word(&court.decide(host, 443, "PUT /", &[], false).1);
    assert_eq!([put("192.0.2.1"), put("192.0.2.2")], ["ask", "unlisted"]);
    assert_eq!(court.admit("192.0.2.2", 443), "unlisted");
}

#[test]
fn a_lookup_goes_upstream_only_under_a_star_or_observe_and_never_ahead_of_an_approval() {
    let get = |host| json!({"host": host, "methods": ["GET"]});
    for (json, expected) in [
        (json!({"allow": ["a.example:22"]}), Ok(Lookup::Local)),
        (json!({"allow": [get("a.example")]}), Ok(Lookup::Local)),
        (json!({"ask": [get("a.example")]}), Ok(Lookup::Local)),
        (json!({"ask": [get("*")]}), Ok(Lookup::Local)),
        (json!({"ask": ["*"]}), Ok(Lookup::Local)),
        (json!({"default": "ask"}), Ok(Lookup::Local)),
        (json!({"allow": ["*"], "ask": ["a.example"]}), Ok(Lookup::Local)),
        (json!({"mode": "observe", "ask": ["a.example"]}), Ok(Lookup::Local)),
        (json!({"mode": "observe", "allow": ["a.example"]}), Ok(Lookup::Local)),
        (json!({"allow": ["*"], "deny": [get("a.example")]}), Ok(Lookup::Upstream)),
        (json!({"mode": "observe"}), Ok(Lookup::Observed)),
        (json!({"mode": "observe", "deny": ["a.example"]}), Err(Denied)),
        (json!({"deny": [get("a.example")]}), Err(NotAllowed)),
    ] {
        let found = Court::new(json.clone()).judge().lookup(&Name::parse("a.example").unwrap());
        assert_eq!(found.map_err(|refusal| refusal.reason), expected, "{json}");
    }
}

#[test]
fn bad_settings_name_the_key_and_the_value() {
    for (text, key, value) in [
        ("resolvers = ['dns.example']", "egress.resolvers", "dns.example"),
        ("deny = ['a..b']", "egress.deny", "a..b"),
        ("sets.m = ['@m']", "egress.sets.m", "@m"),
        ("private = [{networks = ['10/8']}]", "egress.private.networks", "10/8"),
        ("private = [{hosts = ['http://a.example']}]", "egress.private.hosts", "`a.example`"),
        ("private = [{hosts = ['a.example'], tenants = []}]", "egress.private.tenants", "[]"),
        ("private = [{ports = [22]}]", "egress.private", "`hosts`"),
    ] {
        let settings: Settings = toml::from_str(text).unwrap();
        let error = Egress::new(&settings, Vec::new(), |_, _| {}).err().unwrap().to_string();
        assert!(error.contains(key) && error.contains(value), "{error}");
    }
}

fn any_name() -> impl Strategy<Value = String> {
    let label = prop::sample::select(vec!["a", "b", "ab"]);
    prop::collection::vec(label, 1..4).prop_map(|labels| labels.join(".") + ".example")
}

fn any_rules() -> impl Strategy<Value = Vec<String>> {
    let host = prop_oneof![
        4 => any_name(),
        4 => any_name().prop_map(|name| format!("*.{name}")),
        1 => Just("*".to_owned()),
    ];
    let port = prop::sample::select(vec!["", ":22", ":443"]);
    prop::collection::vec((host, port).prop_map(|(host, port)| host + port), 0..8)
}

/// The manual's words, one rule at a time.
fn covers(rule: &str, name: &str, port: u16, is_deny: bool) -> bool {
    let (host, port_matches) = match rule.split_once(':') {
        Some((host, named)) => (host, named == port.to_string()),
        None => (rule, is_deny || rule == "*" || port == 80 || port == 443),
    };
    port_matches && host.strip_prefix('*').map_or(host == name, |suffix| name.ends_with(suffix))
}

proptest! {
    #![proptest_config(seeded(1000))]

    #[test]
    fn a_connection_passes_only_if_every_layer_allows_it_and_none_denies_it(
        lists in prop::collection::vec((any_rules(), any_rules()), 1..4),
        name in any_name(),
        port in prop::sample::select(vec![22, 80, 443, 8080]),
    ) {
        let expected = lists.iter().all(|(allow, deny)| {
            allow.iter().any(|rule| covers(rule, &name, port, false))
                && !deny.iter().any(|rule| covers(rule, &name, port, true))
        });
        let layers: Vec<_> = lists.iter().map(|(a, d)| compile(a, d).unwrap()).collect();
        prop_assert_eq!(refusal(&layers, &name, port).is_none(), expected);
    }

    #[test]
    fn whatever_parses_as_a_name_is_canonical_and_is_the_same_rule(
        characters in prop::collection::vec(
            prop::sample::select("aZx01..-*:/@[]\0 ü。".chars().collect::<Vec<_>>()),
            0..8,
        ),
    ) {
        let text = String::from_iter(characters);
        let rule = Rule::parse(&text);
        if let Ok(name) = Name::parse(&text) {
            prop_assert_eq!(&Name::parse(&name.as_str().to_uppercase()).unwrap(), &name);
            prop_assert_eq!(rule.unwrap().pattern, Pattern::Exact(name));
        }
    }
}
