//! What a run came to, as lines for people. The caller makes them harmless.

use std::collections::BTreeMap;

use blastwall_protocol::rest::{
    CacheOutcome, Cause, Run, RunReason, RunState, StepResult, StepState, TestSummary,
};

use crate::commands::receipt::millis;
use crate::console::{self, shell_quote, wire_name};
use crate::process::{self, Owner};

const MAX_MESSAGE: usize = 300;

/// Each cell's variables, by its number.
pub fn cell_names(run: &Run) -> BTreeMap<u32, String> {
    let name = |variables: &BTreeMap<String, String>| {
        let pairs = variables.iter().map(|(name, value)| format!("{name}={value}"));
        pairs.collect::<Vec<_>>().join(" ")
    };
    run.cells.iter().map(|cell| (cell.cell, name(&cell.variables))).collect()
}

pub fn title(name: &str, cell: Option<u32>, names: &BTreeMap<u32, String>) -> String {
    let cell = cell.map(|cell| names.get(&cell).cloned().unwrap_or(format!("cell {cell}")));
    format!("{name} {}", cell.unwrap_or_default()).trim().to_owned()
}

pub fn ending(step: &StepResult) -> String {
    let why = match (step.reason, step.exit_code, step.signal) {
        _ if step.cache == Some(CacheOutcome::Hit) => return "from the cache".to_owned(),
        _ if step.state != StepState::Failed => return wire_name(step.state),
        (Some(RunReason::StepFailed) | None, _, Some(signal)) => format!("signal {signal}"),
        (Some(RunReason::StepFailed) | None, Some(code), _) => format!("exit {code}"),
        (reason, ..) => words(reason.unwrap_or(RunReason::Unknown)),
    };
    format!("failed ({why}{})", if step.allow_failure { ", allowed" } else { "" })
}

fn words(reason: RunReason) -> String {
    wire_name(reason).replace('_', " ")
}

/// `daemon_flags` lead another command to the same private daemon, if it was one.
pub fn lines(run: &Run, daemon_flags: Option<&str>) -> Vec<String> {
    let cells = cell_names(run);
    let mut lines = table(run, &cells);
    let owner = Owner::Step { private_daemon: daemon_flags.is_some() };
    for step in &run.steps {
        let title = title(&step.name, step.cell, &cells);
        let mut remarks = step.tests.as_ref().map(failures).unwrap_or_default();
        remarks.extend(process::explain_blocked(&step.blocked, owner));
        if step.artifacts_omitted > 0 {
            let count = step.artifacts_omitted;
            remarks.push(format!("{count} of its artifacts were left out; the log says why"));
        }
        lines.extend(remarks.into_iter().map(|remark| format!("{title}: {remark}")));
    }
    if !run.trusted && run.steps.iter().any(|step| step.cache == Some(CacheOutcome::Miss)) {
        lines.push("note: only a run with --trusted writes the cache".to_owned());
    }
    for snapshot in &run.snapshots {
        let cwd = run.directory.as_deref().map(|path| format!(" --cwd {}", shell_quote(path)));
        lines.push(format!(
            "for a shell where it failed: blastwall run{} -it --snapshot {}{} -- sh",
            daemon_flags.unwrap_or_default(),
            shell_quote(snapshot),
            cwd.unwrap_or_default()
        ));
    }
    lines.push(verdict(run, &cells));
    lines
}

fn table(run: &Run, cells: &BTreeMap<u32, String>) -> Vec<String> {
    let row = |step: &StepResult| {
        let cache = step.cache.map(|outcome| match outcome {
            CacheOutcome::Saved => "miss, saved".to_owned(),
            _ => wire_name(outcome),
        });
        let artifacts = (step.artifacts > 0).then(|| step.artifacts.to_string());
        [
            Some(title(&step.name, step.cell, cells)),
            Some(ending(step)),
            step.duration_ms.map(millis),
            cache,
            artifacts,
            step.tests.as_ref().map(counts),
        ]
        .map(|cell| cell.unwrap_or("-".to_owned()))
    };
    if run.steps.is_empty() {
        return Vec::new();
    }
    let header = ["STEP", "RESULT", "TOOK", "CACHE", "ARTIFACTS", "TESTS"].map(String::from);
    console::table(&[header].into_iter().chain(run.steps.iter().map(row)).collect::<Vec<_>>())
}

fn counts(tests: &TestSummary) -> String {
    let others = [(tests.failed, "failed"), (tests.errors, "errored"), (tests.skipped, "skipped")];
    let all = [(tests.passed, "passed")].into_iter().chain(others.into_iter().filter(|x| x.0 > 0));
    all.map(|(count, what)| format!("{count} {what}")).collect::<Vec<_>>().join(", ")
}

fn failures(tests: &TestSummary) -> Vec<String> {
    let mut lines = Vec::new();
    for failure in &tests.failures {
        let first_line = failure.message.trim().lines().next().unwrap_or("no message");
        let message: String = first_line.chars().take(MAX_MESSAGE).collect();
        let name = format!("{} {}", failure.suite, failure.name);
        lines.push(format!("FAILED {}: {message}", name.trim()));
    }
    let more = tests.failed.saturating_add(tests.errors).saturating_sub(lines.len() as u64);
    lines.extend((more > 0).then(|| format!("and {more} more failures")));
    lines
}

fn verdict(run: &Run, cells: &BTreeMap<u32, String>) -> String {
    let mut text = format!("run {} {}", run.id, wire_name(run.state));
    let Some(result) = run.result.as_ref().filter(|_| run.state != RunState::Passed) else {
        return text;
    };
    if let Some(step) = &result.step {
        text += &format!(" in {}", title(step, result.cell, cells));
    }
    if result.reason != RunReason::Cancelled {
        text += &format!(": {}", words(result.reason));
    }
    if let Some(detail) = &result.detail {
        text += &format!(": {detail}");
    }
    if result.cause == Some(Cause::Platform) {
        text += " (the platform failed, not the code)";
    }
    text
}
