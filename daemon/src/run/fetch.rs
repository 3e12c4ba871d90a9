//! Fetches a git source in a sandbox of its own, so that an image needs no git, and no step sees
//! the token's placeholder or the policy that reaches the server. Only the files come out.

use std::pin::pin;
use std::time::Duration;

use anyhow::Context;
use blastwall_protocol::guest::{FileOp, GuestPath};
use blastwall_protocol::rest::{
    Cause, CreateSandbox, DescriptionOrigin, Exec, ExecResult, ExitReason, GitSource, Policy,
    RUN_FILE_BYTES, RunDescription, RunReason,
};
use futures::TryStreamExt;
use tokio::io::{AsyncWrite, AsyncWriteExt};

use super::failure::{Failure, Outcome, describe};
use super::git::Remote;
use super::job::Job;
use super::plan;
use crate::limits;
use crate::metrics::label;
use crate::sandbox::{Caller, FileTarget};

const PART: &str = "fetch";
const NO_FILE: i32 = 3;
const CHECK_OUT: &str = "git -C tree checkout --quiet --detach refs/blastwall/head";

struct Fetch<'a> {
    job: &'a Job,
    caller: &'a Caller,
    sandbox: String,
}

/// Leaves the source's archive, and in the record its commit and the plan.
pub async fn fetch(job: &Job, caller: &Caller, git: &GitSource) -> Outcome {
    let seconds = limits::RUN_FETCH_SECONDS;
    let sandbox = job.sandbox(caller, PART, seconds, CreateSandbox::default()).await?;
    let fetch = Fetch { job, caller, sandbox };
    let fetched = tokio::time::timeout(Duration::from_secs(seconds), fetch.carry_out(git)).await;
    fetched
        .map_err(|_| Failure::source(format!("the fetch took more than {seconds} seconds")))??;
    Ok(job.destroy(Some(PART)).await?)
}

impl Fetch<'_> {
    async fn carry_out(&self, git: &GitSource) -> Outcome {
        let Self { job, caller, sandbox } = self;
        let (remote, origin) = (Remote::of(git)?, job.read(|record| record.origin));
        let file = job.request.file.as_deref().unwrap_or_default();
        let (from, holder) = match origin {
            DescriptionOrigin::Base => ("base", git.base.as_deref().unwrap_or_default()),
            DescriptionOrigin::Ref => ("head", &*git.reference),
            _ => ("", ""),
        };
        let history = match git.depth.unwrap_or(1) {
            0 => "--tags".into(),
            depth => format!("--depth={depth}"),
        };
        job.log.note(None, format!("fetching {} from {}", git.reference, remote.url()));
        job.service.replace_policy(caller, sandbox, remote.policy(git.secret.as_ref())).await?;
        let variables = [
            ("URL", remote.url()),
            ("REF", &git.reference),
            ("BASE", git.base.as_deref().unwrap_or_default()),
            ("LOGIN", git.username.as_deref().unwrap_or("x-access-token")),
            ("HISTORY", &history),
            ("FROM", from),
            ("FILE", file),
        ];
        let fetched = self.shell(include_str!("fetch.sh"), &variables).await?;
        if fetched.exit.exit_code == Some(NO_FILE) {
            let detail = format!("{file} does not exist in {holder}");
            return Err(Failure::user(RunReason::InvalidDescription, detail));
        }
        let (commit, base_commit) = commits(&self.succeeded(fetched).await?, git.base.is_some())?;
        job.log.note(None, format!("{} is commit {commit}", git.reference));
        let plan = if from.is_empty() { None } else { Some(self.plan(file, holder).await?) };

        job.service.replace_policy(caller, sandbox, Policy::default()).await?;
        self.succeeded(self.shell(CHECK_OUT, &[]).await?).await?;
        let bytes = self.keep_tree().await?;
        let record = job.update(|record| {
            (record.run.source.commit, record.run.source.base_commit) = (Some(commit), base_commit);
            record.source_bytes = Some(bytes);
            plan.into_iter().for_each(|plan| plan::adopt(record, plan));
        });
        Ok(record.await?)
    }

    /// What a client named reaches the script only in variables.
    async fn shell(&self, script: &str, variables: &[(&str, &str)]) -> Outcome<ExecResult> {
        let env = variables.iter().map(|&(name, value)| (name.into(), value.into())).collect();
        let exec = Exec { command: Some(script.into()), env, ..Exec::default() };
        Ok(self.job.service.exec(self.caller, &self.sandbox, exec, None).await?.gather().await?)
    }

    /// Gives its standard output.
    async fn succeeded(&self, result: ExecResult) -> Outcome<String> {
        let ExecResult { exit, stdout, stderr, .. } = result;
        if exit.reason == ExitReason::SandboxEnded {
            let ended = self.job.service.inspect(self.caller, &self.sandbox).await?.ended;
            let cause = ended.map_or(Cause::Platform, |ended| ended.cause);
            let detail = format!("the fetch {}", describe(&exit));
            return Err(Failure::new(RunReason::SandboxEnded, cause, detail));
        }
        if exit.exit_code == Some(0) {
            return Ok(stdout);
        }
        let blocked = exit.blocked.first();
        let blocked = blocked.map(|it| format!(" ({} was blocked: {})", it.host, label(it.reason)));
        let blocked = blocked.unwrap_or_default();
        Err(Failure::source(format!("git {}{blocked}: {stderr}", describe(&exit))))
    }

    async fn plan(&self, file: &str, holder: &str) -> Outcome<RunDescription> {
        let invalid = |cause: String| {
            Failure::user(RunReason::InvalidDescription, format!("{file} in {holder}: {cause}"))
        };
        let mut bytes = Vec::new();
        let read = self.download("description", FileOp::Read, RUN_FILE_BYTES as u64, &mut bytes);
        read.await?.ok_or_else(|| invalid("it is larger than 1 MiB".into()))?;
        let given =
            RunDescription::from_toml(&bytes).map_err(|error| invalid(error.to_string()))?;
        self.job.log.note(None, format!("the description is {file} in {holder}"));
        let made =
            plan::make(&self.job.service, self.caller, given, self.job.request.trusted).await;
        made.map_err(|error| match Failure::from(error) {
            Failure(it) if it.cause == Some(Cause::User) => invalid(it.detail.unwrap_or_default()),
            other => other,
        })
    }

    async fn keep_tree(&self) -> Outcome<u64> {
        let Job { service, tenant, id, .. } = self.job;
        let left = service.storage_left(tenant).await?.unwrap_or(u64::MAX);
        let most = left.min(limits::RUN_SOURCE_BYTES);
        let mut file =
            tokio::fs::File::create(self.job.source()).await.context("keep the source")?;
        let bytes =
            self.download("tree", FileOp::Pack, most, &mut file).await?.ok_or_else(|| {
                Failure::source(format!(
                    "the tree is larger than the {most} bytes that it may take"
                ))
            })?;
        service.outlast(|| service.charge_storage(tenant, *id, bytes)).await?;
        Ok(bytes)
    }

    /// Gives the size, unless that is more than `most`.
    async fn download(
        &self,
        path: &str,
        op: FileOp,
        most: u64,
        to: &mut (impl AsyncWrite + Unpin),
    ) -> Outcome<Option<u64>> {
        let (caller, sandbox, path) = (self.caller, &*self.sandbox, GuestPath::new(path));
        let target = FileTarget::new(caller, sandbox, path, None);
        let mut chunks = pin!(self.job.service.download(target, op).await?.into_stream());
        let mut size = 0;
        while let Some(chunk) = chunks.try_next().await? {
            size += chunk.len() as u64;
            if size > most {
                return Ok(None);
            }
            to.write_all(&chunk).await.context("keep the source")?;
        }
        to.flush().await.context("keep the source")?;
        Ok(Some(size))
    }
}

/// The ref's, and the base's.
fn commits(output: &str, has_base: bool) -> Outcome<(String, Option<String>)> {
    let is_id = |line: &str| matches!(line.len(), 40 | 64) && hex::decode(line).is_ok();
    match output.lines().collect::<Vec<_>>()[..] {
        [head] if !has_base && is_id(head) => Ok((head.into(), None)),
        [base, head] if has_base && is_id(base) && is_id(head) => {
            Ok((head.into(), Some(base.into())))
        }
        _ => Err(Failure::source("git did not name the commit")),
    }
}
