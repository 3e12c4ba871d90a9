//! One step. Its policy holds from when the last step's processes and the services that it does
//! not name are gone, until its own command has exited. Outside of that the sandbox is closed.

use std::collections::BTreeMap;
use std::path::Path;
use std::pin::pin;

use blastwall_protocol::rest::{
    Action, CacheOutcome, Exec, Exit, ExitReason, Policy, RunEvent, RunReason, RunSpeaker, RunStep,
    Signal, SpeakerKind, StepState,
};
use chrono::Utc;

use super::cache::Key;
use super::failure::{Failure, Outcome, describe};
use super::lane::{Lane, Turn};
use super::services::Services;

/// On the script's first line, which keeps its line numbers. Some shells lack `pipefail`, and
/// `command` lets those go on.
const PRELUDE: &str = "command set -o pipefail 2>/dev/null; set -e; ";
const PRELUDE_RULES: [&str; 2] = ["set -o pipefail", "set -e"];
const BLOCKED_HOSTS: usize = 20;

impl Lane<'_> {
    /// Fails only if no later step can run.
    pub async fn step(
        &self,
        turn: Turn<'_>,
        key: Option<&Key>,
        services: &mut Services<'_>,
    ) -> Outcome {
        let own = self.attempt(turn, services).await;
        let later = match &own {
            Err(failure) if !failure.is_local() && failure.0.reason != RunReason::RunTimeout => {
                Ok(())
            }
            _ => self.follow_up(turn, key, own.as_ref().err()).await,
        };
        let fatal = own.clone().err().filter(|own| !own.is_local()).or(later.err());
        let fatal = match fatal {
            Some(failure) => Some(self.explain(failure).await),
            None => None,
        };
        let local = own.err().filter(Failure::is_local);
        let blamed = local.clone().filter(|local| Self::counts(turn, local));
        self.conclude(turn, blamed.or(fatal.clone()).or(local)).await?;
        fatal.map_or(Ok(()), Err)
    }

    async fn attempt(&self, turn: Turn<'_>, services: &mut Services<'_>) -> Outcome {
        let (job, step) = (self.job, turn.step);
        if self.state(turn) == StepState::Pending {
            self.prepare(turn, services).await?;
        }
        let limit = step.timeout_seconds.map_or(f64::MAX, |seconds| seconds as f64);
        let exec = Exec {
            timeout_seconds: Some(self.time_left().as_secs_f64().clamp(0.001, limit)),
            ..self.command(step, &step.run, &step.env, &step.user, &step.cwd)
        };
        let reader = self.start(exec, format!("step {}", turn.slot)).await?;
        let from = self.speaker(SpeakerKind::Step, &step.name, reader.process_id().into());
        let process = from.process_id.clone();
        let mut relay = pin!(job.log.clone().relay(from, reader));
        let (exit, death) = tokio::select! {
            biased;
            death = services.death() => {
                self.signal(&process, libc::SIGKILL).await;
                (relay.await?, Some(death))
            }
            exit = &mut relay => (exit?, None),
        };
        job.edit(|record| {
            let result = &mut record.run.steps[turn.slot];
            (result.exit_code, result.signal) = (exit.exit_code, exit.signal);
            result.duration_ms = Some(exit.duration_ms);
            result.blocked = exit.blocked.iter().take(BLOCKED_HOSTS).cloned().collect();
        });
        still_there(&exit)?;
        death.or_else(|| Failure::of_step(&exit, step.timeout_seconds)).map_or(Ok(()), Err)
    }

    async fn prepare(&self, turn: Turn<'_>, services: &mut Services<'_>) -> Outcome {
        let (job, step) = (self.job, turn.step);
        if self.time_left().is_zero() {
            return Err(Failure::out_of_time());
        }
        services.stop_all_but(&step.services).await?;
        match step.cache {
            Some(_) => self.unpack(&job.inputs(turn.position)).await?,
            None => self.send_source().await?,
        }
        self.enforce(self.policy(step)).await?;
        services.start(turn).await?;
        job.update(|record| {
            let now = Utc::now();
            let after = record.run.started_at.map(|start| (now - start).num_milliseconds());
            let result = &mut record.run.steps[turn.slot];
            (result.state, result.started_at) = (StepState::Running, Some(now));
            result.started_after_ms = after.map(|ms| ms.max(0).cast_unsigned());
            result.cache = step.cache.as_ref().map(|_| CacheOutcome::Miss);
        })
        .await?;
        job.log.write(&RunEvent::StepStarted { name: step.name.clone(), cell: self.cell });
        Ok(())
    }

    /// Closes the sandbox, and keeps what is to be kept of it.
    async fn follow_up(
        &self,
        turn: Turn<'_>,
        key: Option<&Key>,
        failure: Option<&Failure>,
    ) -> Outcome {
        let job = self.job;
        self.enforce(Policy::default()).await?;
        self.collect(turn).await?;
        if let (None, Some(key)) = (failure, key) {
            match job.save(self.caller, &self.sandbox, key).await {
                Ok(true) => {
                    job.edit(|it| it.run.steps[turn.slot].cache = Some(CacheOutcome::Saved))
                }
                Ok(false) => {}
                Err(error) => self.note(format!("the step is not cached: {error}")),
            }
        }
        let first = job.read(|record| record.lanes[self.index].failure.is_none());
        if job.request.keep_failed && first && failure.is_some_and(|it| Self::counts(turn, it)) {
            let cell = self.cell.map(|cell| format!("-{cell}")).unwrap_or_default();
            let name = format!("run-{}{cell}", job.id);
            self.note(match job.snapshot(self.caller, &self.sandbox, Some(name.clone())).await {
                Ok(_) => format!("the sandbox is kept as the snapshot {name}"),
                Err(error) => format!("the sandbox could not be kept: {error}"),
            });
        }
        Ok(())
    }

    fn policy(&self, step: &RunStep) -> Policy {
        let mut policy = step.policy.clone().unwrap_or_default();
        if !self.job.request.trusted && !policy.secrets.is_empty() {
            let names = Vec::from_iter(std::mem::take(&mut policy.secrets).into_keys()).join(", ");
            self.note(format!("the run is untrusted, so {} gets no secrets: {names}", step.name));
        }
        if policy.commands.default != Action::Allow {
            policy.commands.allow.extend(PRELUDE_RULES.map(String::from));
        }
        let rules = &mut policy.filesystem;
        for path in rules.writable.iter_mut().flatten().chain(&mut rules.hidden) {
            if !path.trim().starts_with('~') {
                *path = self.in_tree(path.trim());
            }
        }
        policy
    }

    fn in_tree(&self, path: &str) -> String {
        Path::new(&self.directory).join(path).to_string_lossy().into_owned()
    }

    /// For the step itself, or for one of its services.
    pub fn command(
        &self,
        step: &RunStep,
        script: &str,
        env: &BTreeMap<String, String>,
        user: &Option<String>,
        cwd: &Option<String>,
    ) -> Exec {
        let mut facts =
            vec![("STEP", Some(step.name.clone())), ("DIR", Some(self.directory.clone()))];
        // A cached step must see nothing that its key lacks.
        if step.cache.is_none() {
            let source = self.job.read(|record| record.run.source.clone());
            facts.extend([
                ("RUN_ID", Some(self.job.id.into())),
                ("TRUSTED", Some(self.job.request.trusted.to_string())),
                ("REPOSITORY", source.repository),
                ("REF", source.reference),
                ("COMMIT", source.commit),
                ("BASE_COMMIT", source.base_commit),
                ("CELL", self.cell.map(|cell| cell.to_string())),
            ]);
        }
        let facts = facts
            .into_iter()
            .filter_map(|(name, value)| Some((format!("BLASTWALL_{name}"), value?)));
        Exec {
            command: Some(format!("{PRELUDE}{script}")),
            env: facts.chain(env.clone()).collect(),
            cwd: Some(cwd.as_ref().map_or(self.directory.clone(), |cwd| self.in_tree(cwd))),
            user: user.clone(),
            kill_leftovers: true,
            ..Exec::default()
        }
    }

    pub fn speaker(&self, kind: SpeakerKind, name: &str, process_id: String) -> RunSpeaker {
        RunSpeaker { kind, name: name.into(), cell: self.cell, process_id }
    }

    /// Its exit, or the sandbox's end, tells what came of it.
    pub async fn signal(&self, process: &str, signal: i32) {
        let signal = Signal::Number(signal);
        self.job.service.signal(self.caller, &self.sandbox, process, &signal).await.ok();
    }
}

/// Fails for a process that went with its sandbox.
pub fn still_there(exit: &Exit) -> Outcome {
    match exit.reason {
        ExitReason::SandboxEnded => Err(anyhow::anyhow!("the command {}", describe(exit)).into()),
        _ => Ok(()),
    }
}
