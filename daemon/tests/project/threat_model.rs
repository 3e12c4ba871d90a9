//! Each claim of the threat model names tests that exist, or says that none holds it.

use std::collections::HashSet;

use crate::{files, in_project, read};

fn test_names() -> HashSet<String> {
    let mut names = HashSet::new();
    let name = |rest: &str| rest.split('(').next().map(str::to_owned);
    for dir in ["cli", "daemon", "guest-agent", "oci", "protocol"] {
        for file in files(&in_project(dir), "rs") {
            let source = read(&file);
            let marked = ["#[test]", "#[tokio::test"].map(|mark| source.split(mark).skip(1));
            let functions = marked.into_iter().flatten().filter_map(|rest| rest.split_once("fn "));
            names.extend(functions.filter_map(|(_, rest)| name(rest)));
        }
    }
    for file in files(&in_project("tests/blackbox"), "py") {
        let source = read(&file);
        let functions = source.lines().filter_map(|line| line.strip_prefix("def "));
        names.extend(functions.filter(|rest| rest.starts_with("test_")).filter_map(name));
    }
    names
}

#[test]
fn every_claim_names_a_test_that_exists_or_says_that_there_is_none() {
    let (page, known) = (read(&in_project("docs/threat-model.md")), test_names());
    let tables = page.split("| Claim | Held by |\n").skip(1);
    let rows = tables.flat_map(|table| table.lines().skip(1).take_while(|l| l.starts_with('|')));
    let rows: Vec<_> = rows.collect();
    assert!(!rows.is_empty(), "no claim was found");
    for row in rows {
        let held_by = row.rsplit('|').nth(1).unwrap();
        let named: Vec<_> = held_by.split('`').skip(1).step_by(2).collect();
        assert!(!named.is_empty() || held_by.contains("No test"), "no test is named in: {row}");
        for name in named {
            assert!(known.contains(name), "the threat model names `{name}`, which is not a test");
        }
    }
}
