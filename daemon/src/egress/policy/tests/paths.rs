use serde_json::json;

use super::{API, Court};
use crate::egress::policy::Path;

pub fn allows(pattern: &str, path: &str) -> bool {
    let court = Court::new(json!({"allow": [{"host": API, "paths": [pattern]}]}));
    court.request(&format!("GET {path}"), &[]) == "allow"
}

pub fn denies(pattern: &str, path: &str) -> bool {
    let court = Court::new(json!({"allow": [API], "deny": [{"host": API, "paths": [pattern]}]}));
    court.request(&format!("GET {path}"), &[]) == "denied"
}

#[test]
fn paths_have_one_form() {
    for (raw, path) in [
        ("/", "/"),
        ("//a///b//", "/a/b/"),
        ("/a/./b/../c", "/a/c"),
        ("/a/b/..", "/a/"),
        ("/../../a", "/a"),
        ("/a/%2e%2E/b/.%2e/%2e/c", "/c"),
        ("/%61%7E%2D", "/a~-"),
        ("/@scope%2fname", "/@scope%2fname"),
        ("/a%2Fb%20%3b%25", "/a%2Fb%20%3b%25"),
        ("/é", "/%C3%A9"),
        ("/a;b=c/main...next", "/a;b=c/main...next"),
    ] {
        assert_eq!(Path::normalise(raw).unwrap().as_str(), path);
    }
}

#[test]
fn a_path_that_hides_something_is_refused_with_its_cause() {
    let (long, swollen) = (format!("/{}", "a".repeat(8192)), format!("/{}", "é".repeat(2000)));
    for (cause, paths) in [
        ("start with a slash", &["", "*", "a/b", "http://a.example/"][..]),
        ("longer than", &[&long, &swollen]),
        ("backslash", &["/a\\b"]),
        ("`?` or a `#`", &["/a#b", "/a?b"]),
        ("hexadecimal", &["/%", "/%2", "/%u002e", "/%+1", "/%aé"]),
        ("control", &["/a\0", "/a\t", "/a%00.png", "/%0d%0a", "/%7f", "/%2500"]),
        ("UTF-8", &["/%c0%ae%c0%ae/a", "/%ff"]),
        ("hides a `..`", &["/a/..;/b", "/a/..%2fb", "/a%2f..", "/a/..%5Cb", "/%252e%252e/b"]),
        ("hides a `..`", &["/a/..%20/b", "/a/..%3f/b", "/a/%25%32%65./b"]),
        ("three times", &["/%25252561"]),
    ] {
        for path in paths {
            let error = Path::normalise(path).unwrap_err();
            assert!(error.contains(cause), "{path:?}: {error}");
        }
    }
}

#[test]
fn an_allow_rule_matches_only_what_every_server_reads_as_its_path() {
    for (pattern, matched, missed) in [
        ("/", &["/"][..], &["/a"][..]),
        ("/v1/a", &["/v1/a", "/v1//%61"], &["/v1/a/", "/V1/a", "/v1/a;x", "/v1%2Fa", "/v1/ab"]),
        ("/v1/**", &["/v1", "/v1/", "/v1/a/b", "/v1/a%2Fb;c%25"], &["/v10", "/v1%2Fa", "/v1;/a"]),
        ("/v1/*", &["/v1/a", "/v1/a%20b"], &["/v1", "/v1/", "/v1/a/b", "/v1/a%2Fb", "/v1/a%5cb"]),
        ("/v1/*", &["/v1/é"], &["/v1/a%252Fb", "/v1/;a"]),
        ("/simple/*/", &["/simple/a/"], &["/simple/a", "/simple/"]),
        ("/*.txt", &["/a.txt", "/.txt"], &["/key;.txt", "/key%3F.txt", "/key%23.txt"]),
        ("/**/a", &["/a", "/b/c/a", "/b%2Fc/a"], &["/ba", "/b%2Fa", "/key%3F/a", "/key;/a"]),
        (
            "/@scope%2F*",
            &["/@scope%2fname", "/%40scope%2Fname"],
            &["/@scope%2fa%2fb", "/@other%2fa"],
        ),
        ("/projects/*%2F*/issues", &["/projects/g%2Fp/issues"], &["/projects/g/p/issues"]),
        ("/a%2Ab", &["/a*b", "/a%2ab"], &["/axb"]),
        (" /é b\r\n", &["/%C3%A9%20b"], &["/%C3%89%20b"]),
    ] {
        for path in matched {
            assert!(allows(pattern, path), "{pattern} misses {path}");
        }
        for path in missed {
            assert!(!allows(pattern, path), "{pattern} matches {path}");
        }
    }
}

#[test]
fn no_spelling_of_a_path_slips_past_a_deny_rule() {
    let spellings = "/v1/admin/keys /v1/admin/keys/ /V1/Admin/KEYS /v1/adm%C4%B1n/key%C5%BF \
        /v1//admin/./keys /v1/%61dmin/keys /v1/%2561dmin/keys /v1%2Fadmin%2fkeys /v1%5Cadmin/keys \
        /v1%252Fadmin/keys /v1/%2F/admin/keys /v1/.%2Fadmin/keys /v1;a/admin;b=c/keys;d \
        /v1/;a/admin/keys /;/v1/admin/keys /v1/admin;a%2Fb/keys /v1/admin/keys;/more \
        /v1/admin/keys%3F/more /v1/admin/keys%23 /v1/admin./keys%20 /v1/admin/keys.json \
        /v1/admin/keys.json/ /v1/admin/keys.json;a /v1/admin.git/keys /v1/%20%20admin/keys";
    for pattern in ["/v1/admin/keys", "/v1/Admin/keys/", "/v1/admin/**", "/*/adm*/keys", "/**/keys"]
    {
        for path in spellings.split(' ') {
            assert!(denies(pattern, path), "{pattern} misses {path}");
        }
    }
    assert!(denies("/projects/*/hooks", "/projects/group%2Fproject/hooks"));
    assert!(denies("/@scope/a/*/raw", "/@scope%2fa/b%2Fc/raw"));
    assert!(denies("/@scope%2Fa", "/@scope/a"));
}

#[test]
fn a_deny_rule_leaves_other_paths_alone() {
    for path in
        ["/v1", "/v1/administrator", "/v2/admin", "/a/v1/admin", "/v1/a;admin", "/v1.1/admin"]
    {
        assert!(!denies("/v1/admin/**", path), "{path}");
    }
    assert!(!denies("/v1/*", "/v1/a/b") && !denies("/v1/*", "/v1/") && !denies("/", "/a"));
}
