mod against_bash;
mod limits;
mod lines;
mod patterns;
mod warnings;

use std::collections::BTreeMap;

use blastwall_protocol::rest::{Action, CommandPolicy, Explanation};
use proptest::test_runner::{Config, RngSeed};

use super::{Rules, Submitted};

fn policy(default: Action, allow: &[&str], ask: &[&str], deny: &[&str]) -> CommandPolicy {
    let list = |rules: &[&str]| rules.iter().map(|&rule| rule.into()).collect();
    CommandPolicy { default, allow: list(allow), ask: list(ask), deny: list(deny) }
}

fn rules(default: Action, allow: &[&str], ask: &[&str], deny: &[&str]) -> Rules {
    Rules::compile(&policy(default, allow, ask, deny)).unwrap()
}

fn judge(rules: &Rules, line: &str) -> Explanation {
    rules.judge(Submitted::Line(line), &BTreeMap::new())
}

/// One case in each line of `table`, with `⏎` for a newline.
fn cases(table: &str) -> impl Iterator<Item = String> {
    table.lines().map(str::trim).filter(|line| !line.is_empty()).map(|it| it.replace('⏎', "\n"))
}

#[track_caller]
fn expect(rules: &Rules, action: Action, table: &str) {
    let wrong: Vec<String> = cases(table)
        .map(|line| (judge(rules, &line), line))
        .filter(|(answer, _)| answer.action != action)
        .map(|(answer, line)| format!("{line:?}: {:?}: {}", answer.action, answer.why))
        .collect();
    assert!(wrong.is_empty(), "expected {action:?}:\n{}", wrong.join("\n"));
}

fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() }
}
