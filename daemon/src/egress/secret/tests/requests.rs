use super::*;

const ALLOWED: &str = "GET https://api.example.com/v1/a";

#[test]
fn a_placeholder_is_swapped_in_any_header_and_in_either_half_of_a_basic_pair() {
    let sent = |token: &str, narrow: &str| {
        headers(&[
            ("authorization", &format!("Bearer {token}")),
            ("authorization", &basic(&format!("x-access-token:{token}"))),
            ("authorization", &basic(&format!("{narrow}:"))),
            ("authorization", &format!("Basic {narrow}=")),
            ("cookie", "theme=dark"),
            ("cookie", &format!("a={token}; b={narrow}")),
            ("x-anything", token),
            ("x-other", "bwsecret_ is how they start"),
            ("accept-encoding", "identity"),
        ])
    };
    let mut request = sent(TOKEN, NARROW);
    assert_eq!(apply(ALLOWED, &mut request).unwrap().names, ["narrow", "token"]);
    assert_eq!(request, sent(VALUE, NARROW_VALUE));
    let shown = format!("{request:?} {:?}", keyring());
    assert!(shown.contains("theme=dark") && shown.contains("narrow"), "{shown}");
    assert!(!shown.contains(NARROW_VALUE) && !shown.contains("Basic"), "{shown}");
}

#[test]
fn a_basic_pair_is_found_in_any_case_and_without_padding() {
    let pair = STANDARD.encode(format!("u:{TOKEN}"));
    let mut request = headers(&[("authorization", &format!("bASIC  {}", pair.trim_matches('=')))]);
    apply(ALLOWED, &mut request).unwrap();
    assert_eq!(request["authorization"], basic(&format!("u:{VALUE}")));
}

#[test]
fn a_secret_goes_only_over_tls_and_within_its_scope() {
    for (line, placeholder, secret, cause) in [
        (
            "GET https://other.example.com/v1/a",
            TOKEN,
            "token",
            "not bound to other.example.com:443",
        ),
        ("GET https://api.example.com:8443/v1/a", TOKEN, "token", "not bound to"),
        ("GET http://api.example.com:443/v1/a", TOKEN, "token", "only over TLS"),
        ("TRACE https://api.example.com/v1/a", TOKEN, "token", "echoes"),
        ("POST https://api.example.com/v1/a", NARROW, "narrow", "method and path"),
        ("GET https://api.example.com/v2/a", NARROW, "narrow", "method and path"),
    ] {
        for value in [placeholder.to_owned(), basic(&format!("u:{placeholder}"))] {
            let before = headers(&[("x-first", TOKEN), ("authorization", &value)]);
            let mut request = before.clone();
            let misplaced = apply(line, &mut request).err().unwrap();
            assert_eq!(misplaced.secret.as_deref(), Some(secret));
            assert!(misplaced.why.contains(cause), "{line}: {misplaced}");
            assert_eq!(request, before);
        }
    }
}

#[test]
fn a_placeholder_that_was_not_granted_or_was_revoked_is_misplaced() {
    let mut request = headers(&[("x-key", &format!("{PREFIX}{}", "0".repeat(32)))]);
    assert_eq!(apply(ALLOWED, &mut request).err().unwrap().secret, None);

    let (host, path) = (Host::parse(HOST).unwrap(), Path::normalise("/").unwrap());
    let mut request = headers(&[("x-key", TOKEN)]);
    let mut is_revoked = |keyring: Keyring| {
        keyring.apply(&host, 443, "GET", &path, true, &mut request).err().unwrap().revoked
    };
    assert!(is_revoked(Keyring::default().with_revoked(vec![TOKEN.into()])));
    assert!(!is_revoked(Keyring::default()));
}

#[test]
fn a_secret_never_goes_in_a_header_that_routes_or_frames() {
    for name in ["host", "content-length", "transfer-encoding", "proxy-authorization", "x-hop"] {
        let mut request = headers(&[(name, TOKEN), ("connection", "close, X-Hop")]);
        let why = apply(ALLOWED, &mut request).err().unwrap().why;
        assert_eq!(why, format!("the secret `token` cannot go in the header {name}"));
    }
}

#[test]
fn a_request_takes_a_bounded_number_of_secrets() {
    let with = |count| apply(ALLOWED, &mut headers(&[("x-key", &TOKEN.repeat(count))]));
    assert_eq!(with(32).unwrap().names, ["token"]);
    assert!(with(33).err().unwrap().why.contains("more than 32"));
}

#[test]
fn only_a_bound_host_is_asked_for_an_answer_that_can_be_searched() {
    let before = headers(&[
        ("accept-encoding", "br"),
        ("grpc-accept-encoding", "gzip"),
        ("sec-websocket-extensions", "permessage-deflate"),
    ]);
    let mut request = before.clone();
    assert!(apply("GET https://other.example.com/", &mut request).unwrap().redactor.is_none());
    assert_eq!(request, before);

    let used = apply(ALLOWED, &mut request).unwrap();
    assert!(used.names.is_empty() && used.redactor.is_some());
    let after = [("accept-encoding", "identity"), ("grpc-accept-encoding", "identity")];
    assert_eq!(request, headers(&after));
}

#[test]
fn a_credential_that_is_not_a_placeholder_is_foreign() {
    let own = "ghp_abcdefghijklmnopqrstuvwxyz0123456789";
    for (name, value, foreign) in [
        ("authorization", format!("Bearer {TOKEN}"), false),
        ("authorization", format!("Token token=\"{TOKEN}\""), false),
        ("authorization", basic(&format!("x-access-token:{TOKEN}")), false),
        ("authorization", basic(&format!("someone.with.a.long.name@example.com:{TOKEN}")), false),
        ("authorization", basic(&format!("{TOKEN}:")), false),
        ("cookie", format!("a={TOKEN}; b=\"{NARROW}\";"), false),
        ("x-api-key", TOKEN.to_owned(), false),
        ("x-api-key", String::new(), false),
        ("idempotency-key", own.to_owned(), false),
        ("sec-websocket-key", own.to_owned(), false),
        ("npm-auth-type", "web".to_owned(), false),
        ("user-agent", own.to_owned(), false),
        ("authorization", format!("Bearer {own}"), true),
        ("authorization", format!("Bearer {own} {TOKEN}"), true),
        ("authorization", format!("Bearer {TOKEN}, Bearer {own}"), true),
        ("authorization", format!("Bearer {PREFIX}{}", "0".repeat(32)), true),
        ("authorization", basic("me:password"), true),
        ("authorization", basic(&format!("{own}:{TOKEN}")), true),
        ("authorization", basic(&format!("{TOKEN}:{own}")), true),
        ("proxy-authorization", basic("me:password"), true),
        ("cookie", format!("a={TOKEN}; session=1"), true),
        ("cookie", format!("a=1, b={TOKEN}"), true),
        ("x-api-key", own.to_owned(), true),
        ("apikey", own.to_owned(), true),
        ("private-token", own.to_owned(), true),
        ("x_auth_token", own.to_owned(), true),
    ] {
        let request = headers(&[("authorization", TOKEN), (name, &value)]);
        assert_eq!(keyring().has_foreign_credential(&request), foreign, "{name}: {value}");
    }
}
