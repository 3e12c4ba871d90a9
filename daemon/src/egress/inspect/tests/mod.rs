mod git;
mod graphql;

use std::io::Write;

use blastwall_protocol::rest::Act;
use flate2::Compression;
use flate2::write::GzEncoder;
use hyper::HeaderMap;

use super::Unjudgeable;

pub fn headers(pairs: &[(&str, &str)]) -> HeaderMap {
    pairs.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect()
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn shown(acts: &[Act]) -> String {
    acts.iter().map(Act::to_string).collect::<Vec<_>>().join(", ")
}

#[track_caller]
fn assert_refused(outcome: Result<impl std::fmt::Debug, Unjudgeable>, cause: &str) {
    let error = outcome.expect_err(cause).to_string();
    assert!(error.contains(cause), "{error:?} does not say {cause:?}");
}

#[test]
fn a_cause_that_quotes_the_guest_is_one_short_plain_line() {
    let cause = Unjudgeable::new(format!("a\r\n\x1b[2J\u{202e}{}", "b".repeat(1000)));
    assert_eq!(cause.to_string(), format!("a???[2J?{}", "b".repeat(292)));
}
