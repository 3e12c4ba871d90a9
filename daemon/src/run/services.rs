//! A lane's services. One runs only while the steps that name it follow one another, since it
//! shares each one's policy.

use std::collections::BTreeMap;
use std::time::Duration;

use blastwall_protocol::rest::{Exec, Exit, RunReason, RunService, SpeakerKind};
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::failure::{Failure, Outcome, describe};
use super::lane::{Lane, Turn};
use super::step::still_there;
use crate::sandbox::process::Reader;
use crate::sandbox::{self, Error};

const READY_SECONDS: u64 = 60;
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// How long a service gets to end after each signal.
const PATIENCE: Duration = Duration::from_secs(10);

pub struct Services<'a> {
    lane: &'a Lane<'a>,
    /// The process of each, by name.
    running: BTreeMap<String, String>,
    /// One for each that is running, which ends with its exit.
    relays: JoinSet<(String, sandbox::Result<Exit>)>,
}

impl<'a> Services<'a> {
    /// Takes up those that an earlier daemon started.
    pub async fn adopt(lane: &'a Lane<'a>) -> Outcome<Self> {
        let mut this = Self { lane, running: BTreeMap::new(), relays: JoinSet::new() };
        for (name, process) in lane.job.read(|record| record.lanes[lane.index].services.clone()) {
            let reader = lane.job.service.output(lane.caller, &lane.sandbox, &process, [0, 0]);
            this.follow(name, reader.await?);
        }
        Ok(this)
    }

    fn follow(&mut self, name: String, reader: Reader) {
        let from = self.lane.speaker(SpeakerKind::Service, &name, reader.process_id().into());
        self.running.insert(name.clone(), from.process_id.clone());
        let relay = self.lane.job.log.clone().relay(from, reader);
        self.relays.spawn(async { (name, relay.await) });
    }

    /// Starts those of the step's that are not running, each once the one before is ready.
    pub async fn start(&mut self, turn: Turn<'_>) -> Outcome {
        let lane = self.lane;
        for service in &lane.plan.services {
            let name = &service.name;
            if !turn.step.services.contains(name) || self.running.contains_key(name) {
                continue;
            }
            lane.note(format!("starting the service {name}"));
            let command = |script: &str| {
                lane.command(turn.step, script, &service.env, &service.user, &service.cwd)
            };
            let reader =
                lane.start(command(&service.run), format!("service {} {name}", turn.slot)).await?;
            let process: String = reader.process_id().into();
            self.follow(name.clone(), reader);
            let check = service.ready.run.as_deref().map(command);
            let ready = tokio::select! {
                death = self.death() => Err(death),
                ready = ready(lane, service, check) => ready,
            };
            if ready.is_err() {
                self.stop(std::slice::from_ref(name), false).await.ok();
                return ready;
            }
            lane.job.edit(|record| record.lanes[lane.index].services.insert(name.clone(), process));
        }
        Ok(())
    }

    /// Waits for one to exit unasked. Safe to cancel.
    pub async fn death(&mut self) -> Failure {
        let (name, exit) = self.next_exit().await;
        died(&name, exit)
    }

    async fn next_exit(&mut self) -> (String, sandbox::Result<Exit>) {
        let Some(Ok((name, exit))) = self.relays.join_next().await else {
            return std::future::pending().await;
        };
        self.running.remove(&name);
        self.lane.job.edit(|record| record.lanes[self.lane.index].services.remove(&name));
        (name, exit)
    }

    pub async fn stop_all_but(&mut self, kept: &[String]) -> Outcome {
        let names: Vec<_> = self.running.keys().filter(|it| !kept.contains(it)).cloned().collect();
        self.stop(&names, true).await
    }

    pub async fn stop_all(&mut self, gently: bool) -> Outcome {
        let names: Vec<_> = self.running.keys().cloned().collect();
        self.stop(&names, gently).await
    }

    async fn stop(&mut self, names: &[String], gently: bool) -> Outcome {
        let mut outcome = Ok(());
        for signal in gently.then_some(libc::SIGTERM).into_iter().chain([libc::SIGKILL]) {
            for name in names {
                if let Some(process) = self.running.get(name) {
                    self.lane.signal(process, signal).await;
                }
            }
            let gone = async {
                while names.iter().any(|name| self.running.contains_key(name)) {
                    let (name, exit) = self.next_exit().await;
                    if !names.contains(&name) {
                        outcome = Err(died(&name, exit));
                    }
                }
            };
            if timeout(PATIENCE, gone).await.is_ok() {
                return outcome;
            }
        }
        Err(Failure::workload(RunReason::ServiceFailed, "a service could not be stopped"))
    }
}

fn died(name: &str, exit: sandbox::Result<Exit>) -> Failure {
    let exit = match exit.map_err(Failure::from).and_then(|it| still_there(&it).map(|()| it)) {
        Ok(exit) => exit,
        Err(lost) => return lost,
    };
    let hint = if exit.exit_code == Some(0) { "; it must stay in the foreground" } else { "" };
    let detail = format!("the service {name} {}{hint}", describe(&exit));
    Failure::workload(RunReason::ServiceFailed, detail)
}

async fn ready(lane: &Lane<'_>, service: &RunService, check: Option<Exec>) -> Outcome {
    let seconds = service.ready.timeout_seconds.unwrap_or(READY_SECONDS);
    let limit = Duration::from_secs(seconds).min(lane.time_left());
    let check = check.map(|exec| Exec { timeout_seconds: Some(seconds as f64), ..exec });
    let mut obstacle = "its check did not finish".to_owned();
    let poll = async {
        let mut pause = FIRST_PAUSE;
        while let Some(found) = probe(lane, service.ready.port, check.clone()).await? {
            obstacle = found;
            tokio::time::sleep(pause).await;
            pause = LONGEST_PAUSE.min(2 * pause);
        }
        Ok(())
    };
    match timeout(limit, poll).await {
        Ok(outcome) => outcome,
        Err(_) if limit.as_secs() < seconds => Err(Failure::out_of_time()),
        Err(_) => {
            let detail =
                format!("the service {} was not ready in {seconds} s: {obstacle}", service.name);
            Err(Failure::workload(RunReason::ServiceFailed, detail))
        }
    }
}

/// Says what is not ready yet.
async fn probe(lane: &Lane<'_>, port: Option<u16>, check: Option<Exec>) -> Outcome<Option<String>> {
    let Lane { job, caller, sandbox, .. } = lane;
    if let Some(port) = port {
        match job.service.dial(caller, sandbox, port).await {
            Ok(_) => {}
            Err(Error::Guest(_)) => return Ok(Some(format!("port {port} is closed"))),
            Err(error) => return Err(error.into()),
        }
    }
    let Some(check) = check else { return Ok(None) };
    let result = job.service.exec(caller, sandbox, check, None).await?.gather().await?;
    still_there(&result.exit)?;
    let said =
        || format!("its check {}: {}{}", describe(&result.exit), result.stdout, result.stderr);
    Ok((result.exit.exit_code != Some(0)).then(said))
}
