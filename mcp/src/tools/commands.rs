//! `run` and `wait`. Neither waits longer than it was told to, since clients give up on slow calls.

use std::time::Duration;

use blastwall_protocol::rest::{
    Approval, Exec, ExitReason, FileInfo, Page, SendSignal, Signal, State, Subject,
};
use serde::Deserialize;
use tokio::time::{Instant, sleep, sleep_until, timeout_at};

use super::output::{Handle, Output};
use super::{Context, Reply, report};
use crate::limits::WAIT_SECONDS;
use crate::rest::{Failure, Rest, Result};

/// Well below the minute that many clients allow a call.
pub const USUAL_WAIT_SECONDS: u64 = 30;
/// However short the wait, an approver has this long to answer for a held command.
const LEAST_HOLD: Duration = Duration::from_secs(5);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Run {
    command: String,
    cwd: Option<String>,
    stdin: Option<String>,
    #[serde(default)]
    wait_seconds: Patience,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Wait {
    handle: Handle,
    #[serde(default)]
    wait_seconds: Patience,
    #[serde(default)]
    kill: bool,
}

#[derive(Deserialize)]
#[serde(try_from = "u64")]
struct Patience(Duration);

impl Default for Patience {
    fn default() -> Self {
        Self(Duration::from_secs(USUAL_WAIT_SECONDS))
    }
}

impl TryFrom<u64> for Patience {
    type Error = String;

    fn try_from(seconds: u64) -> Result<Self, String> {
        match seconds {
            1..=WAIT_SECONDS => Ok(Self(Duration::from_secs(seconds))),
            _ => Err(format!("it must be from 1 to {WAIT_SECONDS}")),
        }
    }
}

impl Run {
    pub async fn perform(self, context: Context<'_>) -> Result<Reply> {
        let Self { command, cwd, stdin, wait_seconds: Patience(wait) } = self;
        let exec = Exec { command: Some(command), cwd, stdin, ..Exec::default() };
        let (route, began) = (context.route("exec"), Instant::now());
        let body = tokio::select! {
            biased;
            body = context.rest.submit("POST", &route, &exec) => body?,
            failure = unanswered(context, &exec, began + wait.max(LEAST_HOLD)) => return Err(failure),
        };
        let output = Output::open(body, [0, 0]).await?;
        context.started.set(context.route(&format!("processes/{}", output.handle.process))).ok();
        // The start may have used up the time, and a quick command should still need no `wait`.
        let deadline = (began + wait).max(Instant::now() + Duration::from_secs(1));
        Ok(follow(context, output, deadline).await)
    }
}

impl Wait {
    pub async fn perform(self, context: Context<'_>) -> Result<Reply> {
        let Handle { process, offsets } = self.handle;
        let route = context.route(&format!("processes/{process}"));
        if self.kill {
            kill(context.rest, &route).await?;
        } else if !matches!(context.sandbox.state, State::Running | State::Ended) {
            // Reading output would not wake it.
            context.rest.get::<FileInfo>(&context.route("files/stat?path=/")).await?;
        }
        let [stdout, stderr] = offsets;
        let route = format!("{route}/output?stdout_offset={stdout}&stderr_offset={stderr}");
        let output = Output::open(context.rest.open(&route).await?, offsets).await?;
        let mut reply = follow(context, output, Instant::now() + self.wait_seconds.0).await;
        reply.failed &= !self.kill;
        Ok(reply)
    }
}

/// `process` is its route.
pub async fn kill(rest: &Rest, process: &str) -> Result<()> {
    let signal = SendSignal { signal: Signal::Name("SIGKILL".into()) };
    match rest.submit("POST", &format!("{process}/signal"), &signal).await {
        Err(failure) if failure.is("process_exited") => Ok(()),
        sent => sent.map(drop),
    }
}

async fn follow(context: Context<'_>, mut output: Output, deadline: Instant) -> Reply {
    let ending = timeout_at(deadline, output.read_to_exit()).await;
    let next = format!("Call `wait` with the handle {}", output.handle);
    let mut lines = output.into_sections();
    let failed = match ending {
        Ok(Ok(exit)) => {
            lines.push(report::ending(&exit));
            lines.extend(report::blocked(&exit.blocked));
            (exit.reason, exit.exit_code) != (ExitReason::Exited, Some(0))
        }
        Ok(Err(failure)) => {
            lines.push(format!("error: {failure}\nThe command may still be running. {next}"));
            true
        }
        Err(_) => {
            lines.push(format!("still running. {next}"));
            lines.extend(report::held(&pending(context).await));
            false
        }
    };
    Reply { text: lines.join("\n"), failed }
}

/// Completes if the command is still held at the deadline. Dropping its request then withdraws it.
async fn unanswered(context: Context<'_>, exec: &Exec, deadline: Instant) -> Failure {
    sleep_until(deadline).await;
    loop {
        for Approval { subject, rule, reason, .. } in pending(context).await {
            if matches!(subject, Subject::Command { command, .. } if command == exec.command) {
                let why = rule.map(|rule| format!("the rule `{rule}`")).or(reason);
                return Failure::new(format!(
                    "the command was not run: it needs the user's approval ({}), and none came in \
                     time. Tell the user, then run it again with a longer `wait_seconds`.",
                    why.as_deref().unwrap_or("the policy's default")
                ));
            }
        }
        sleep(LEAST_HOLD).await;
    }
}

/// Only to explain a wait, so a failure here fails nothing.
async fn pending(context: Context<'_>) -> Vec<Approval> {
    let route = format!("approvals?state=pending&sandbox_id={}", context.sandbox.id);
    context.rest.get::<Page<Approval>>(&route).await.map(|page| page.items).unwrap_or_default()
}
