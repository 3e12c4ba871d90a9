//! Commands and terminals, which the SDKs know by their pid in the guest.

use std::collections::BTreeMap;
use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::http::{HeaderMap, StatusCode};
use axum::response::Response;
use base64::prelude::{BASE64_STANDARD, Engine};
use blastwall_protocol::rest::{self, Exit, ExitReason, OutputEvent, Signal, TerminalSize};
use futures::{StreamExt, stream};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Call, wire};
use crate::api::e2b::{Others, refuse_others, view};
use crate::api::extract::Input;
use crate::api::problem::{Problem, Result};
use crate::sandbox::Error;
use crate::sandbox::process::Reader;
use crate::store::Paging;

/// How long a kill waits to see its process gone.
const KILL_PATIENCE: Duration = Duration::from_secs(10);
/// Among this many of the latest, a process is still found after its exit.
const REMEMBERED: u32 = 200;

#[derive(Deserialize)]
struct Start {
    process: Program,
    pty: Option<Terminal>,
    stdin: Option<bool>,
    #[serde(flatten)]
    others: Others,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Program {
    cmd: String,
    args: Vec<String>,
    envs: BTreeMap<String, String>,
    cwd: Option<String>,
}

#[derive(Deserialize)]
struct Terminal {
    size: TerminalSize,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Selector {
    pid: u32,
}

/// For each call about a process that has been started.
#[derive(Deserialize)]
pub struct About {
    pub process: Selector,
    pty: Option<Terminal>,
    signal: Option<String>,
}

impl Call {
    pub(super) async fn process(&self, Selector { pid }: Selector) -> Result<rest::Process> {
        let (service, wanted) = (&self.api.service, |it: &rest::Process| it.pid == Some(pid));
        let running = service.running_processes(&self.caller, &self.sandbox).await?;
        if let Some(process) = running.into_iter().find(wanted) {
            return Ok(process);
        }
        let latest = Paging { limit: REMEMBERED, before: None };
        let latest = service.list_processes(&self.caller, &self.sandbox, latest).await?.items;
        Ok(latest.into_iter().find(wanted).ok_or(Error::ProcessNotFound(pid.to_string()))?)
    }

    /// From the present end of its output.
    async fn follow(&self, process: &rest::Process) -> Result<Reader> {
        let offsets = [process.stdout_bytes, process.stderr_bytes];
        Ok(self.api.service.output(&self.caller, &self.sandbox, &process.id, offsets).await?)
    }
}

pub(super) async fn start(call: Call, headers: HeaderMap, body: Body) -> Result<Response> {
    let Start { process, pty, stdin, others } = wire::first(&mut wire::messages(body)).await?;
    refuse_others(&others)?;
    let service = &call.api.service;
    let sandbox = service.inspect(&call.caller, &call.sandbox).await?;
    let known = [
        ("E2B_SANDBOX", "true"),
        ("E2B_SANDBOX_ID", &sandbox.id),
        ("E2B_TEMPLATE_ID", view::template_id(&sandbox)),
    ];
    let millis = |value: &axum::http::HeaderValue| value.to_str().ok()?.parse::<u32>().ok();
    let malformed = || Problem::invalid("`Connect-Timeout-Ms` must be a number");
    let timeout =
        headers.get("connect-timeout-ms").map(|value| millis(value).ok_or_else(malformed));
    let request = rest::Exec {
        argv: Some([process.cmd].into_iter().chain(process.args).collect()),
        env: known
            .map(|(name, value)| (name.into(), value.into()))
            .into_iter()
            .chain(process.envs)
            .collect(),
        cwd: process.cwd.filter(|cwd| !cwd.is_empty()),
        user: call.user.clone(),
        timeout_seconds: timeout.transpose()?.filter(|ms| *ms > 0).map(|ms| f64::from(ms) / 1000.0),
        open_stdin: stdin != Some(false),
        pty: pty.map(|terminal| terminal.size),
        ..rest::Exec::default()
    };
    let (process, reader) = service.spawn(&call.caller, &call.sandbox, request, None).await?;
    events(process, reader)
}

pub(super) async fn connect(call: Call, body: Body) -> Result<Response> {
    let about: About = wire::first(&mut wire::messages(body)).await?;
    let process = call.process(about.process).await?;
    let reader = call.follow(&process).await?;
    events(process, reader)
}

fn events(process: rest::Process, reader: Reader) -> Result<Response> {
    if let (None, Some(exit)) = (process.pid, &process.exit) {
        ending(exit.clone())?;
    }
    let stdout = if process.pty { "pty" } else { "stdout" };
    let rest = reader.into_events().filter_map(move |event| {
        let data = |name: &str, bytes| Ok(json!({"data": {name: BASE64_STANDARD.encode(bytes)}}));
        std::future::ready(match event {
            Ok(OutputEvent::Stdout(chunk)) => Some(data(stdout, chunk.data)),
            Ok(OutputEvent::Stderr(chunk)) => Some(data("stderr", chunk.data)),
            Ok(OutputEvent::Exit(exit)) => Some(ending(exit)),
            Ok(OutputEvent::Gap { .. }) => {
                Some(Err(Problem::new(StatusCode::GONE, "output_lost", "output is no longer held")))
            }
            Ok(_) => None,
            Err(error) => Some(Err(error.into())),
        })
    });
    let all = stream::iter([Ok(json!({"start": {"pid": process.pid}}))]).chain(rest);
    let wrap = |event: Value| json!({"event": event});
    Ok(wire::respond(all.map(move |event| event.map(wrap)), wrap(json!({"keepalive": {}}))))
}

fn ending(exit: Exit) -> Result<Value> {
    let why = exit.error.unwrap_or_default();
    let mut status = match (exit.reason, exit.exit_code) {
        (ExitReason::FailedToStart, _) => return Err(Problem::invalid(why)),
        (ExitReason::SandboxEnded, _) => {
            return Err(Problem::new(StatusCode::CONFLICT, "sandbox_ended", why));
        }
        (ExitReason::Timeout, _) => {
            let detail = "the command was killed at its timeout";
            return Err(Problem::new(StatusCode::GATEWAY_TIMEOUT, "deadline_exceeded", detail));
        }
        (ExitReason::OutOfMemory, _) => "killed for lack of memory".into(),
        (_, Some(code)) => format!("exit status {code}"),
        (_, None) => format!("killed by signal {}", exit.signal.unwrap_or_default()),
    };
    if let Some(blocked) = exit.blocked.first() {
        status += &format!("; the sandbox's policy blocked {}", blocked.host);
    }
    Ok(json!({"end": {
        "exitCode": exit.exit_code.unwrap_or(-1),
        "exited": exit.exit_code.is_some(),
        "error": (exit.exit_code != Some(0)).then_some(&status),
        "status": status,
    }}))
}

pub(super) async fn list(call: Call) -> Result<Json<Value>> {
    let show = |process: rest::Process| {
        let line = process.command.map(|line| vec!["/bin/bash".into(), "-c".into(), line]);
        let argv = process.argv.or(line)?;
        let (program, arguments) = argv.split_first()?;
        Some(json!({"pid": process.pid?, "config": {"cmd": program, "args": arguments}}))
    };
    let running = call.api.service.running_processes(&call.caller, &call.sandbox).await?;
    Ok(Json(json!({"processes": running.into_iter().filter_map(show).collect::<Vec<_>>()})))
}

pub(super) async fn signal(call: Call, Input(about, _): Input<About>) -> Result<Json<Value>> {
    let name = about.signal.as_deref().and_then(|name| name.strip_prefix("SIGNAL_"));
    let signal = Signal::Name(name.unwrap_or_default().into());
    let process = call.process(about.process).await?;
    call.api.service.signal(&call.caller, &call.sandbox, &process.id, &signal).await?;
    if name == Some("SIGKILL") {
        let gone = call.follow(&process).await?.into_events().count();
        tokio::time::timeout(KILL_PATIENCE, gone).await.ok();
    }
    Ok(Json(json!({})))
}

pub(super) async fn resize(call: Call, Input(about, _): Input<About>) -> Result<Json<Value>> {
    let size = about.pty.ok_or_else(|| Problem::invalid("`pty` is required"))?.size;
    let process = call.process(about.process).await?;
    call.api.service.resize(&call.caller, &call.sandbox, &process.id, size).await?;
    Ok(Json(json!({})))
}
