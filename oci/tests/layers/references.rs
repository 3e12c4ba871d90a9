use blastwall_oci::Reference;

use crate::fixture::refused;

#[test]
fn references_are_completed_as_docker_does() {
    let hub = "python".parse::<Reference>().unwrap().registry().to_owned();
    let digest = format!("sha256:{}", "ab".repeat(32));
    for (given, whole) in [
        ("python".into(), format!("{hub}/library/python:latest")),
        ("team/app:V1.2".into(), format!("{hub}/team/app:V1.2")),
        (format!("index.{hub}/node:22"), format!("{hub}/library/node:22")),
        ("localhost:5000".into(), format!("{hub}/library/localhost:5000")),
        ("localhost/app".into(), "localhost/app:latest".into()),
        ("localhost:5000/a/b__c--d".into(), "localhost:5000/a/b__c--d:latest".into()),
        ("[::1]:5000/app:1".into(), "[::1]:5000/app:1".into()),
        (format!("Example.COM/app@{digest}"), format!("example.com/app@{digest}")),
        (format!("example.com/app:1@{digest}"), format!("example.com/app:1@{digest}")),
    ] {
        assert_eq!(given.parse::<Reference>().unwrap().to_string(), whole);
    }
}

#[test]
fn a_bad_reference_is_told_its_fault() {
    for (given, fault) in [
        ("", "empty"),
        ("Python:3", "lower case"),
        ("python: 3", "space"),
        ("https://example.com/app", "scheme"),
        ("example.com/../app", "repository name"),
        ("example.com/app?x=1", "repository name"),
        ("example.com:99999/app", "port"),
        ("app:", "tag"),
        ("app:-x", "tag"),
        ("app@sha256:abc", "not a digest"),
        ("app\u{1b}[2J", "\\u{1b}"),
        (&"a".repeat(256), "longer than 255"),
    ] {
        refused!(given.parse::<Reference>(), BadReference, fault);
    }
}
