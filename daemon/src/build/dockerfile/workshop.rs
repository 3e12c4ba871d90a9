//! A sandbox in which a build's steps run. If it is not closed, it ends with the build.

use std::convert::Infallible;

use blastwall_oci::dockerfile::{Run, SCRIPT_PATH};
use blastwall_protocol::guest::{FileOp, GuestPath};
use blastwall_protocol::rest::{
    self, Blocked, BuildFailure, BuildFailureReason, CreateSandbox, Exit, ExitReason, OutputEvent,
};
use bytes::Bytes;

use super::Result;
use crate::build::Job;
use crate::metrics::label;
use crate::sandbox::{Error, FileTarget, excerpt};

/// How long a build queues for room on the host, or under its tenant's quota.
const WAIT_SECONDS: u64 = 300;
const BLOCKED_IN_FAILURE: usize = 5;
const ROOT: &str = "0:0";

pub struct Workshop<'a> {
    pub job: &'a Job,
    pub id: String,
    /// The variables that hold secrets' placeholders.
    secret_variables: Vec<String>,
}

impl<'a> Workshop<'a> {
    pub async fn open(job: &'a Job, like: &CreateSandbox, template: &str) -> Result<Self, Error> {
        Self::create(job, CreateSandbox { template: Some(template.into()), ..like.clone() }).await
    }

    pub async fn restore(job: &'a Job, like: &CreateSandbox, id: String) -> Result<Self, Error> {
        let (snapshot_id, policy) = (Some(id), like.policy.clone());
        Self::create(job, CreateSandbox { snapshot_id, policy, ..Default::default() }).await
    }

    async fn create(job: &'a Job, mut request: CreateSandbox) -> Result<Self, Error> {
        if job.stop.is_cancelled() {
            return Err(Error::Interrupted);
        }
        // The build's own time limit ends it.
        request.ttl_seconds = Some(None);
        request.labels = job.labels();
        request.wait_seconds = Some(WAIT_SECONDS);
        let secrets = request.policy.iter().flat_map(|policy| policy.secrets.keys());
        let secret_variables = secrets.cloned().collect();
        let id = job.service.create(&job.caller, request, None).await?.id;
        Ok(Self { job, id, secret_variables })
    }

    pub async fn close(self) -> Result<()> {
        Ok(self.job.service.destroy(&self.job.caller, &self.id).await?)
    }

    /// With root's rights.
    pub fn file(&self, path: GuestPath) -> FileTarget<'_> {
        FileTarget::new(&self.job.caller, &self.id, path, Some(ROOT.into()))
    }

    pub async fn run(&self, run: &Run) -> Result<()> {
        let Job { service, caller, .. } = self.job;
        if let Some(script) = &run.script {
            let body = futures::stream::iter([Ok::<_, Infallible>(Bytes::from(script.clone()))]);
            let (target, write) =
                (self.file(GuestPath::new(SCRIPT_PATH)), FileOp::write(Some(0o755)));
            service.upload(target, write, body).await.map_err(in_guest)?;
        }
        let mut env = run.env.clone();
        env.retain(|name, _| !self.secret_variables.contains(name));
        let request = rest::Exec {
            argv: Some(run.argv.clone()),
            env,
            cwd: Some(run.workdir.clone()),
            user: Some(run.user.clone().unwrap_or_else(|| "0".into())),
            kill_leftovers: true,
            ..Default::default()
        };
        let mut output = service.exec(caller, &self.id, request, None).await?;
        loop {
            match output.next().await? {
                OutputEvent::Stdout(chunk) | OutputEvent::Stderr(chunk) => {
                    self.job.output(&chunk.data);
                }
                OutputEvent::Exit(exit) => return self.judge(&exit, run),
                _ => {}
            }
        }
    }

    fn judge(&self, exit: &Exit, run: &Run) -> Result<()> {
        let blocked: Vec<_> = exit.blocked.iter().map(destination).collect();
        for (entry, destination) in exit.blocked.iter().zip(&blocked) {
            self.job.step(format!("blocked {destination} ({})", label(entry.reason)));
        }
        let error = || exit.error.as_deref().unwrap_or_default().escape_debug().to_string();
        let mut detail = match (exit.reason, exit.exit_code) {
            (ExitReason::Exited, Some(0)) => return Ok(()),
            (ExitReason::Exited, code) => format!("exit code {}", code.unwrap_or_default()),
            (ExitReason::Signaled, _) => format!("signal {}", exit.signal.unwrap_or_default()),
            (ExitReason::OutOfMemory, _) => "out of memory; give the build more".into(),
            (ExitReason::FailedToStart, Some(127)) if run.argv[0] == "/bin/sh" => {
                "the image has no /bin/sh; write RUN [\"program\", \"argument\"]".into()
            }
            (ExitReason::FailedToStart, _) => format!("it did not start: {}", error()),
            (reason, _) => format!("{}: {}", label(reason), error()),
        };
        if !blocked.is_empty() {
            let named = blocked[..blocked.len().min(BLOCKED_IN_FAILURE)].join(", ");
            detail += &format!(". The build's policy blocked {named}");
        }
        Err(BuildFailure::workload(BuildFailureReason::StepFailed, detail))
    }
}

fn destination(blocked: &Blocked) -> String {
    let host = excerpt(&blocked.host);
    blocked.port.map_or_else(|| host.clone(), |port| format!("{host}:{port}"))
}

/// What the guest refuses is the step's fault, not the platform's.
pub fn in_guest(error: Error) -> BuildFailure {
    match error {
        Error::Guest(_) | Error::GuestMisbehaved => {
            let detail = error.to_string().replace(char::is_control, " ");
            BuildFailure::workload(BuildFailureReason::StepFailed, detail)
        }
        other => other.into(),
    }
}
