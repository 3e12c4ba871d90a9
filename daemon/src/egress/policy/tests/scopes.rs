use super::{API, sets, strings};
use crate::egress::policy::{Host, Path, PolicyError, Scope};

/// Each argument is a list with spaces, and an empty one is left out.
pub fn scope(hosts: &str, methods: &str, paths: &str) -> Result<Scope, PolicyError> {
    let list = |text: &str| strings(&text.split_whitespace().collect::<Vec<_>>());
    let given = |text: &str| (!text.is_empty()).then(|| list(text));
    Scope::compile(&list(hosts), given(methods).as_deref(), given(paths).as_deref(), &sets())
}

#[test]
fn a_scope_covers_what_it_names_on_port_443_unless_told_otherwise() {
    let scope = scope("API.example.com @mirrors", "get", "/v1/*").unwrap();
    for (host, port, method, path, covered) in [
        (API, 443, "GET", "/v1/a", true),
        (API, 443, "HEAD", "/v1/a", true),
        ("x.b.example", 81, "GET", "/v1/a", true),
        (API, 80, "GET", "/v1/a", false),
        ("example.com", 443, "GET", "/v1/a", false),
        (API, 443, "PUT", "/v1/a", false),
        (API, 443, "GET", "/v1/a%2Fb", false),
    ] {
        let (host, path) = (Host::parse(host).unwrap(), Path::normalise(path).unwrap());
        assert_eq!(
            scope.covers(&host, port, method, &path),
            covered,
            "{method} {host}:{port}{path}"
        );
    }
}

#[test]
fn a_scope_refuses_hosts_that_anyone_can_have() {
    for hosts in ["*", "*:443", "*.com", "co.uk", "*.github.io", "0.0.0.0/0", "192.0.2.0/24"] {
        let error = scope(&format!("{API} {hosts}"), "", "").unwrap_err();
        assert!(error.field() == "hosts[1]" && error.hint().is_some(), "{error}");
    }
    assert_eq!(scope("", "", "").unwrap_err().field(), "hosts");
    assert_eq!(scope(API, "*", "").unwrap_err().field(), "methods");
    assert_eq!(scope(API, "", "v1").unwrap_err().field(), "paths");
    assert!(scope("192.0.2.1 *.example.com a.github.io", "", "").is_ok());
}

#[test]
fn a_scope_is_within_another_only_if_it_is_no_wider() {
    let wide = scope("*.example.com 192.0.2.1", "GET POST", "/v1/** /files/*.txt").unwrap();
    for (hosts, methods, paths, within) in [
        ("*.example.com 192.0.2.1:443", "post get", "/files/*.txt /v1/**", true),
        ("*.a.example.com b.example.com", "HEAD", "/v1 /v1/**/a /files/a*.txt", true),
        ("example.com", "GET", "/v1", false),
        ("a.example.com:8443", "GET", "/v1", false),
        (API, "", "/v1", false),
        (API, "PUT", "/v1", false),
        (API, "GET", "", false),
        (API, "GET", "/files/*", false),
        (API, "GET", "/files/**/a.txt", false),
    ] {
        let narrow = scope(hosts, methods, paths).unwrap();
        assert_eq!(narrow.is_within(&wide), within, "{hosts} {methods} {paths}");
    }
}
