use super::super::git::{MAX_LIST_BYTES, MAX_UPDATES, Push};
use super::*;

/// What git 2.47 sent over HTTP.
macro_rules! recorded {
    ($name:literal) => {
        &include_bytes!(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fuzz/seeds/git/", $name))[..]
    };
}

const GZIP: &[(&str, &str)] = &[("content-encoding", "gzip")];

fn read(pairs: &[(&str, &str)], body: &[u8], size: usize) -> Result<Option<String>, Unjudgeable> {
    let mut push = Push::new(&headers(pairs))?;
    let outcome = body.chunks(size).find_map(|chunk| push.feed(chunk).transpose());
    Ok(outcome.transpose()?.map(|acts| shown(&acts)))
}

fn packets(lines: &[&str]) -> Vec<u8> {
    let packets = lines.iter().map(|line| format!("{:04x}{line}", line.len() + 4));
    (packets.collect::<String>() + "0000").into_bytes()
}

fn update(reference: &str) -> String {
    format!("{} {} {reference}", "0".repeat(40), "a".repeat(40))
}

#[test]
fn real_pushes_give_their_refs_however_they_are_cut_or_compressed() {
    let several = "push refs/heads/agent/größe, push refs/heads/agent/x, push refs/heads/main, \
                   push refs/tags/v1";
    for (body, expected) in [
        (recorded!("several"), several),
        (recorded!("delete"), "delete refs/heads/agent/x"),
        (recorded!("shallow"), "push refs/heads/main"),
        (recorded!("sha256"), "push refs/heads/main"),
        (recorded!("signed"), "push refs/heads/signed, delete refs/tags/v1"),
        (recorded!("probe"), ""),
    ] {
        let (first, second) = body.split_at(2);
        for size in [1, 3, 50, usize::MAX] {
            let expected = Ok(Some(expected.to_owned()));
            assert_eq!(read(&[], body, size), expected);
            assert_eq!(read(GZIP, &gzip(body), size), expected);
            assert_eq!(read(GZIP, &[gzip(first), gzip(second)].concat(), size), expected);
        }
    }
}

#[test]
fn a_list_without_its_end_gives_no_answer() {
    let body = recorded!("delete");
    for length in 1..body.len() {
        assert_eq!(read(&[], &body[..length], 7), Ok(None));
    }
}

#[test]
fn a_large_pack_after_the_list_is_not_read() {
    let body = [packets(&[&update("refs/heads/a")]), vec![0; 3 * MAX_LIST_BYTES]].concat();
    assert_eq!(read(&[], &body, usize::MAX).unwrap().unwrap(), "push refs/heads/a");
    assert_eq!(read(GZIP, &gzip(&body), usize::MAX).unwrap().unwrap(), "push refs/heads/a");
}

#[test]
fn a_ref_that_a_server_could_read_as_another_is_refused() {
    for name in [
        "main",
        "HEAD",
        "refs/heads/agent/../main",
        "refs/heads//main",
        "refs/heads/./main",
        "refs/heads/main/",
        "refs/heads/main ",
        "refs/heads/main\r",
        "refs/heads/main\u{a0}",
        "refs/heads/main.",
        "refs/heads/main.lock",
        "refs/heads/agent\\main",
        "refs/heads/main@{1}",
        &format!("refs/heads/{}", "a".repeat(1024)),
    ] {
        assert_refused(read(&[], &packets(&[&update(name)]), 9), "invalid ref");
    }
}

#[test]
fn a_command_cannot_hide_in_another_line_or_in_a_certificate() {
    let (shown, hidden) = (update("refs/heads/a\n"), update("refs/heads/main\n"));
    let (open, version) = ("push-cert\0 atomic", "certificate version 0.1\n");
    let (begin, end) = ("-----BEGIN PGP SIGNATURE-----\n", "push-cert-end\n");
    let (front, back) = hidden.split_at(20);
    let signed = packets(&[open, version, "\n", &shown, begin, end]);
    assert_eq!(read(&[], &signed, 9).unwrap().unwrap(), "push refs/heads/a");
    for lines in [
        &[&format!("{shown}{hidden}")[..]][..],
        &[&format!("{}\0 atomic\n{hidden}", shown.trim())],
        &[&shown, &format!("{}\0{hidden}", shown.trim())],
        &[&shown, open],
        &[open, version, &format!("nonce 1\n\n{hidden}")],
        &[open, version, &hidden],
        &[open, "\n", &hidden],
        &[open, version, "\n", &shown, begin, &hidden, begin, end],
        &[open, version, "\n", &shown, begin, front, back, begin, end],
        &[open, version, "\n", &shown, begin, end, &hidden],
        &[&format!("{} {} refs/heads/a", "0".repeat(40), "a".repeat(64))],
        &["shallow x"],
    ] {
        assert_refused(read(&[], &packets(lines), 9), "unexpected line");
    }
    assert_refused(read(&[], &packets(&[open, version, "\n", &shown]), 9), "has no end");
}

#[test]
fn bad_lengths_and_codings_are_refused() {
    for body in ["0001", "0002", "0003", "0004", "fff1", "+00a", "PACK"] {
        assert_refused(read(&[], body.as_bytes(), 1), "invalid length");
    }
    assert_refused(read(GZIP, b"0000 is not gzip", 99), "not valid gzip");
    for coding in ["br", "deflate", "gzip, gzip"] {
        assert_refused(read(&[("content-encoding", coding)], b"0000", 9), "Content-Encoding");
    }
}

#[test]
fn a_list_is_bounded() {
    let updates: Vec<_> = (0..=MAX_UPDATES).map(|n| update(&format!("refs/tags/{n}"))).collect();
    let updates: Vec<_> = updates.iter().map(String::as_str).collect();
    let most = read(&[], &packets(&updates[1..]), 4096).unwrap().unwrap();
    assert_eq!(most.split(", ").count(), MAX_UPDATES);
    assert_refused(read(&[], &packets(&updates), 4096), "more than 4096 refs");

    let repeated = packets(&[updates[0]; MAX_LIST_BYTES / 90]);
    assert_refused(read(&[], &repeated, 4096), "longer than 1 MiB");
    assert_refused(read(GZIP, &gzip(&repeated), 4096), "longer than 1 MiB");
    let empty_blocks =
        [&gzip(b"")[..10], &[0, 0, 0, 0xff, 0xff].repeat(MAX_LIST_BYTES / 4)].concat();
    assert_refused(read(GZIP, &empty_blocks, 4096), "longer than 1 MiB");
}
