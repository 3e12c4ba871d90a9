//! Checks a description, and fills in its defaults and stored policies.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;

use blastwall_protocol::rest::{
    RunCell, RunDescription, RunService, RunStep, RunWhen, StepResult, StepState,
};

use super::patterns::Patterns;
use crate::limits;
use crate::sandbox::check::{self, require};
use crate::sandbox::{Caller, Error, Result, Service, excerpt};
use crate::store::{LaneRecord, RunRecord};

const DEFAULT_TIMEOUT_SECONDS: u64 = 3600;
const STEP_NAME_BYTES: usize = 100;

pub async fn make(
    service: &Service,
    caller: &Caller,
    mut plan: RunDescription,
    trusted: bool,
) -> Result<RunDescription> {
    let config = service.current();
    check_form(&mut plan, config.runs.max_timeout_seconds)?;
    let shape = config.shape(plan.vcpus, plan.memory_mib).map_err(Error::Invalid)?;
    let disk_mib = config.shapes.check_disk(plan.disk_mib.unwrap_or(config.defaults.disk_mib));
    (plan.vcpus, plan.memory_mib) = (Some(shape.vcpus), Some(shape.memory_mib));
    plan.disk_mib = Some(disk_mib.map_err(Error::Invalid)?);
    for step in &mut plan.steps {
        if let Some(name) = &step.policy_name {
            step.policy = Some(service.inspect_policy(caller, name).await?.policy);
        }
        let Some(mut policy) = step.policy.clone() else { continue };
        if !trusted {
            policy.secrets.clear();
        }
        service.validate_policy(caller, &policy).map_err(|error| match error {
            Error::Policy(error) => {
                let hint = error.hint().map(|hint| format!("; {hint}")).unwrap_or_default();
                about("step", &step.name, format!("in its policy, {error}{hint}"))
            }
            other => other,
        })?;
    }
    let most = limits::RUN_DESCRIPTION_BYTES;
    let size = serde_json::to_vec(&plan).map_err(anyhow::Error::from)?.len();
    require(size <= most, || format!("the description is longer than {most} bytes as JSON"))?;
    Ok(plan)
}

/// Gives the record its plan, and a place for each step's and each cell's result.
pub fn adopt(record: &mut RunRecord, plan: RunDescription) {
    let (shared, forked) = plan.steps.split_at(shared_steps(&plan));
    let cells = forked.first().map(|step| combinations(&step.matrix)).unwrap_or_default();
    let run = &mut record.run;
    run.steps = shared.iter().map(|step| pending(step, None)).collect();
    for (cell, variables) in (1..).zip(cells) {
        run.steps.extend(forked.iter().map(|step| pending(step, Some(cell))));
        run.cells.push(RunCell { cell, variables, result: None });
    }
    record.lanes = vec![LaneRecord::default(); 1 + run.cells.len()];
    record.plan = Some(plan);
}

/// How many steps come before the matrix.
pub fn shared_steps(plan: &RunDescription) -> usize {
    plan.steps.iter().take_while(|step| step.matrix.is_empty()).count()
}

fn pending(step: &RunStep, cell: Option<u32>) -> StepResult {
    StepResult {
        name: step.name.clone(),
        cell,
        state: StepState::Pending,
        reason: None,
        exit_code: None,
        signal: None,
        allow_failure: step.allow_failure,
        started_at: None,
        started_after_ms: None,
        duration_ms: None,
        cache: None,
        blocked: Vec::new(),
        tests: None,
        artifacts: 0,
        artifacts_omitted: 0,
    }
}

fn combinations(matrix: &BTreeMap<String, Vec<String>>) -> Vec<BTreeMap<String, String>> {
    matrix.iter().fold(vec![BTreeMap::new()], |cells, (name, values)| {
        let with = |cell: &BTreeMap<_, _>, value: &String| {
            cell.clone().into_iter().chain([(name.clone(), value.clone())]).collect()
        };
        cells.iter().flat_map(|cell| values.iter().map(move |value| with(cell, value))).collect()
    })
}

fn check_form(plan: &mut RunDescription, longest: u64) -> Result<()> {
    require(plan.template.is_none() || plan.image.is_none(), || {
        "give either `template` or `image`".into()
    })?;
    let (steps, services) = (limits::RUN_STEPS, limits::RUN_SERVICES);
    require((1..=steps).contains(&plan.steps.len()), || {
        format!("a description needs from 1 to {steps} `[[step]]` tables")
    })?;
    require(plan.services.len() <= services, || {
        format!("there are more than {services} services")
    })?;
    seconds("timeout_seconds", plan.timeout_seconds, longest)?;
    plan.timeout_seconds.get_or_insert(DEFAULT_TIMEOUT_SECONDS.min(longest));
    check::env(&plan.env)?;
    for (number, step) in (1..).zip(&mut plan.steps) {
        let name = step.name.trim();
        step.name = if name.is_empty() { format!("step-{number}") } else { name.into() };
    }
    let mut names = BTreeSet::new();
    for service in &plan.services {
        let checked = require(names.insert(&service.name), || "another has this name".into());
        let checked = checked.and_then(|()| check_service(service, plan, longest));
        checked.map_err(|error| about("service", &service.name, error))?;
    }
    names.clear();
    for (index, step) in plan.steps.iter().enumerate() {
        let checked = require(names.insert(&step.name), || "another has this name".into());
        let checked = checked.and_then(|()| check_step(index, plan, longest));
        checked.map_err(|error| about("step", &step.name, error))?;
    }
    Ok(())
}

fn about(kind: &str, name: &str, error: impl Display) -> Error {
    Error::Invalid(format!("{kind} \"{}\": {error}", excerpt(name)))
}

fn seconds(field: &str, value: Option<u64>, most: u64) -> Result<()> {
    require(value.is_none_or(|value| (1..=most).contains(&value)), || {
        format!("`{field}` must be from 1 to {most}")
    })
}

fn check_script(field: &str, script: &str) -> Result<()> {
    // Leaves room for the shell's options.
    check::not_empty(field, script.trim_start().as_bytes(), limits::ARGUMENT_BYTES - 1024)
}

fn check_place(user: &Option<String>, cwd: &Option<String>) -> Result<()> {
    user.iter()
        .try_for_each(|user| check::not_empty("user", user.as_bytes(), limits::USER_BYTES))?;
    cwd.iter().try_for_each(|cwd| check::not_empty("cwd", cwd.as_bytes(), limits::RUN_TEXT_BYTES))
}

fn check_service(service: &RunService, plan: &RunDescription, longest: u64) -> Result<()> {
    check::name("name", &service.name)?;
    check_script("run", &service.run)?;
    check::env(&service.env)?;
    check_place(&service.user, &service.cwd)?;
    service.ready.run.iter().try_for_each(|line| check_script("ready.run", line))?;
    require(service.ready.port != Some(0), || "`ready.port` cannot be 0".into())?;
    seconds("ready.timeout_seconds", service.ready.timeout_seconds, longest)?;
    require(plan.steps.iter().any(|step| step.services.contains(&service.name)), || {
        format!("no step needs it; add `services = [\"{}\"]` to those that do", service.name)
    })
}

fn check_step(index: usize, plan: &RunDescription, longest: u64) -> Result<()> {
    let (earlier, step) = (&plan.steps[..index], &plan.steps[index]);
    require(step.name.len() <= STEP_NAME_BYTES && !step.name.contains(char::is_control), || {
        format!("`name` must be one line of at most {STEP_NAME_BYTES} bytes")
    })?;
    check_script("run", &step.run)?;
    check::env(&step.env)?;
    check_place(&step.user, &step.cwd)?;
    seconds("timeout_seconds", step.timeout_seconds, longest)?;
    require(step.policy.is_none() || step.policy_name.is_none(), || {
        "give either `policy` or `policy_name`".into()
    })?;
    for name in &step.services {
        require(plan.services.iter().any(|service| service.name == *name), || {
            format!("no `[[service]]` is named \"{}\"", excerpt(name))
        })?;
    }
    Patterns::new("artifacts", &step.artifacts)?;
    if let Some(cache) = &step.cache {
        Patterns::new("cache.inputs", &cache.inputs)?;
        require(earlier.iter().all(|step| step.cache.is_some()), || {
            "steps with `cache` must come before all others".into()
        })?;
        let plain = step.services.is_empty() && step.matrix.is_empty() && !step.allow_failure;
        require(plain && step.when == RunWhen::Success, || {
            "a step with `cache` takes no `services`, `matrix`, `when` or `allow_failure`".into()
        })?;
    }
    if step.matrix.is_empty() {
        return require(step.max_parallel.is_none(), || "`max_parallel` needs `matrix`".into());
    }
    require(index == shared_steps(plan), || {
        "an earlier step has a `matrix`, which holds for this one too".into()
    })?;
    check_matrix(step, index, plan.steps.len() - index)
}

fn check_matrix(step: &RunStep, shared: usize, forked: usize) -> Result<()> {
    let (most, results) = (limits::RUN_CELLS, limits::RUN_STEP_RESULTS);
    let cells = step.matrix.values().map(Vec::len).fold(1, usize::saturating_mul);
    require((1..=most).contains(&cells), || {
        format!("`matrix` must have from 1 to {most} combinations, not {cells}")
    })?;
    require(shared + cells * forked <= results, || {
        format!("`matrix` makes more than {results} steps in all")
    })?;
    require(step.max_parallel != Some(0), || "`max_parallel` cannot be 0".into())?;
    let size = |(name, values): (&String, &Vec<String>)| {
        name.len() + values.iter().map(String::len).max().unwrap_or(0) + 1
    };
    let most = limits::RUN_TEXT_BYTES;
    require(step.matrix.iter().map(size).sum::<usize>() <= most, || {
        format!("a cell's variables may take at most {most} bytes")
    })?;
    combinations(&step.matrix).iter().try_for_each(check::env)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn checked(text: &str) -> Result<RunDescription> {
        let mut plan = RunDescription::from_toml(text.as_bytes()).unwrap();
        check_form(&mut plan, 7200).map(|()| plan)
    }

    #[test]
    fn a_matrix_starts_at_its_step_and_has_every_combination() {
        let plan =
            checked("step = [{run='a'}, {run='b', matrix={A=[1,2], B=['x','y']}}, {run='c'}]");
        let plan = plan.unwrap();
        assert_eq!((shared_steps(&plan), &*plan.steps[2].name), (1, "step-3"));
        let cells = combinations(&plan.steps[1].matrix);
        let cells: Vec<String> =
            cells.iter().map(|cell| cell.values().cloned().collect()).collect();
        assert_eq!(cells, ["1x", "1y", "2x", "2y"]);
    }

    #[test]
    fn each_mistake_is_named() {
        let nine = "[1,2,3,4,5,6,7,8,9]";
        for (text, words) in [
            ("", "`[[step]]`"),
            ("template='a'\nimage='b'", "either"),
            ("step = [{run=' '}]", "step \"step-1\": `run` is empty"),
            ("step = [{name='a', run='x'}, {name='a', run='x'}]", "another has this name"),
            ("step = [{run='x', timeout_seconds=7201}]", "1 to 7200"),
            ("step = [{run='x'}, {run='x', cache.inputs=[]}]", "before all others"),
            ("step = [{run='x', cache.inputs=[], allow_failure=true}]", "takes no"),
            ("step = [{run='x', cache.inputs=['../a']}]", "outside the source tree"),
            ("step = [{run='x', services=['db']}]", "is named \"db\""),
            ("service = [{name='db', run='x'}]\nstep = [{run='x'}]", "no step needs it"),
            ("step = [{run='x', matrix.A=[]}]", "not 0"),
            (&format!("step = [{{run='x', matrix={{A={nine}, B={nine}}}}}]"), "not 81"),
            ("step = [{run='x', matrix.A=[1]}, {run='x', matrix.B=[1]}]", "an earlier step"),
        ] {
            let error = checked(text).unwrap_err().to_string();
            assert!(error.contains(words), "{text}: {error}");
        }
    }
}
