//! The table of limits has every constant in `limits`, and each row has its constant's value.

use std::collections::BTreeMap;

use crate::{files, in_project, read};

/// Each integer constant's name and expression.
fn constants(source: &str) -> impl Iterator<Item = (&str, &str)> {
    source.lines().filter(|line| !line.trim_start().starts_with("//")).filter_map(|line| {
        let (name, rest) = line.split_once("const ")?.1.split_once(':')?;
        Some((name, rest.split_once('=')?.1.trim_end_matches(';')))
    })
}

/// Operators are tried from the loosest to the tightest.
fn evaluate(expression: &str) -> u64 {
    let split =
        |operator| expression.rsplit_once(operator).map(|(a, b)| (evaluate(a), evaluate(b)));
    let computed = (split("<<").map(|(a, b)| a << b))
        .or_else(|| split("-").map(|(a, b)| a - b))
        .or_else(|| split("*").map(|(a, b)| a * b));
    computed.unwrap_or_else(|| {
        let number = expression.trim().replace('_', "").parse();
        number
            .unwrap_or_else(|_| panic!("`{expression}` is not made of numbers, `<<`, `-` and `*`"))
    })
}

/// The number that a cell starts with, in bytes if it has a binary unit.
fn amount(cell: &str) -> u64 {
    let mut words = cell.split_whitespace();
    let number: u64 = words.next().unwrap().replace(',', "").parse().expect(cell);
    let shift = match words.next() {
        Some("KiB") => 10,
        Some("MiB") => 20,
        Some("GiB") => 30,
        _ => 0,
    };
    number << shift
}

#[test]
fn the_table_of_limits_equals_the_constants() {
    let sources: String =
        files(&in_project("daemon/src/limits"), "rs").iter().map(|f| read(f)).collect();
    let mut unlisted: BTreeMap<_, _> = constants(&sources).collect();
    assert!(!unlisted.is_empty(), "no constant was found");
    let page = read(&in_project("docs/limits.md"));
    let mut wrong = Vec::new();
    for row in page.lines().filter(|line| line.ends_with("` |")) {
        let cells: Vec<_> = row.split('|').map(str::trim).collect();
        let [.., stated, _, constant, _] = cells[..] else { panic!("{row}") };
        let constant = constant.trim_matches('`');
        let actual = match constant.split_once(' ') {
            None => unlisted.remove(constant).map(evaluate),
            Some((file, name)) => {
                let source = read(&in_project(file));
                constants(&source).find(|found| found.0 == name).map(|found| evaluate(found.1))
            }
        };
        if actual != Some(amount(stated)) {
            wrong.push(format!("{constant} is {actual:?}, not {stated}"));
        }
    }
    assert!(wrong.is_empty() && unlisted.is_empty(), "wrong: {wrong:#?}\nunlisted: {unlisted:#?}");
}
