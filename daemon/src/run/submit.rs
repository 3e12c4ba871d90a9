//! Takes a new run: checks all that can be known now, stores it, and queues it.

use std::sync::Arc;

use blastwall_protocol::rest::{
    CreateRun, DescriptionOrigin, RUN_FILE, Run, RunReason, RunSourceInfo, RunState,
};
use chrono::Utc;

use super::failure::Failure;
use super::git::Remote;
use super::patterns::within_tree;
use super::{Runs, SOURCE, plan};
use crate::id::Id;
use crate::limits;
use crate::sandbox::check::{self, require};
use crate::sandbox::{Caller, Error, Idempotency, Result, Scope};
use crate::store::{Owned, RECORD_VERSION, RunRecord};

impl Runs {
    pub async fn submit(
        self: &Arc<Self>,
        caller: &Caller,
        mut request: CreateRun,
        once: Option<Idempotency>,
    ) -> Result<Run> {
        caller.need(Scope::Runs)?;
        if request.trusted {
            caller.need(Scope::TrustedRuns)?;
        }
        let origin = check_request(&mut request)?;
        let service = &self.service;
        let reserved = service.reserve(caller, once, 1).await?;
        let id = reserved.ids[0];
        if reserved.repeated
            && let Some(first) = service.store.run(&caller.tenant, id).await?
        {
            return Ok(first.run);
        }
        service.refuse_if_draining(caller)?;
        let (worker, description) = (caller.for_work(id), request.description.take());
        let mut record = new_record(id, caller, request, origin);
        if let Some(git) = &record.request.source.git {
            let remote = Remote::of(git)?;
            git.secret.iter().try_for_each(|name| caller.need_secret(name, "source.git.secret"))?;
            service.validate_policy(&worker, &remote.policy(git.secret.as_ref())).map_err(
                |error| match error {
                    Error::Policy(error) => {
                        Error::Invalid(format!("`source.git` cannot be fetched: {error}"))
                    }
                    other => other,
                },
            )?;
            let source = &mut record.run.source;
            (source.repository, source.base) = (Some(remote.url().into()), git.base.clone());
            source.reference = Some(git.reference.clone());
        }
        if let Some(description) = description {
            let plan = plan::make(service, &worker, description, record.run.trusted).await?;
            plan::adopt(&mut record, plan);
        }
        let (this, caller) = (self.clone(), caller.clone());
        let admit = async move {
            let _reserved = reserved;
            let admitted = this.admit(&caller, record).await;
            if admitted.is_err() {
                this.discard(id).await.ok();
            }
            admitted
        };
        service.detach(admit).await
    }

    async fn admit(self: &Arc<Self>, caller: &Caller, mut record: RunRecord) -> Result<Run> {
        let (service, id) = (&self.service, record.id);
        let _turn = service.exclusive("runs", &caller.tenant).await?;
        caller.check()?;
        let unfinished = self.unfinished(&caller.tenant).await?.into_iter();
        let (older, others): (Vec<_>, Vec<_>) = unfinished
            .filter(|old| old.ending.is_none())
            .partition(|old| supersedes(caller, &record.request, old));
        let most = service.config.runs.max_unfinished;
        if others.len() >= most as usize {
            return Err(Error::TooMany(format!("a tenant may have {most} runs queued or running")));
        }
        let log = self.open_log(id).await?;
        if let Some(upload) = &record.request.source.upload_id {
            let upload =
                service.link_upload(caller, upload, &self.directory(id).join(SOURCE)).await?;
            let most = limits::RUN_SOURCE_BYTES;
            if upload.size_bytes > most {
                return Err(Error::TooLarge(format!("a source may have at most {most} bytes")));
            }
            service.charge_storage(&caller.tenant, id, upload.size_bytes).await?;
            service.push_files(Owned::Run, id, self.directory(id)).await?;
            record.source_bytes = Some(upload.size_bytes);
            record.run.source.digest = Some(format!("sha256:{}", upload.sha256));
        }
        let run = record.run.clone();
        service.store.save_run(&record).await?;
        for old in older {
            let detail = format!("run {id} of the same concurrency group took its place");
            self.stop_anywhere(old.id, *Failure::user(RunReason::Superseded, detail).0).await;
        }
        self.launch(record, log);
        Ok(run)
    }

    async fn unfinished(&self, tenant: &str) -> anyhow::Result<Vec<RunRecord>> {
        if self.service.cluster.is_some() {
            return self.service.store.unfinished_runs_of(tenant).await;
        }
        let jobs = self.select(|job| job.tenant == tenant);
        Ok(jobs.iter().map(|job| job.read(RunRecord::clone)).collect())
    }
}

fn supersedes(caller: &Caller, new: &CreateRun, old: &RunRecord) -> bool {
    let same =
        new.concurrency_group.is_some() && new.concurrency_group == old.request.concurrency_group;
    same && (new.trusted || !old.request.trusted) && caller.need_ceilings_in(&old.ceilings).is_ok()
}

/// Also names the file, if one holds the description.
fn check_request(request: &mut CreateRun) -> Result<DescriptionOrigin> {
    let source = &request.source;
    check::env(&request.env)?;
    check::labels(&request.labels)?;
    for (field, text) in [
        ("concurrency_group", &request.concurrency_group),
        ("source.repository", &source.repository),
    ] {
        text.iter()
            .try_for_each(|it| check::not_empty(field, it.as_bytes(), limits::RUN_TEXT_BYTES))?;
    }
    require(
        source.git.is_none() || (source.upload_id.is_none() && source.repository.is_none()),
        || "`source.git` goes with neither `upload_id` nor `repository`".into(),
    )?;
    if request.description.is_some() {
        require(request.file.is_none(), || "give either `description` or `file`".into())?;
        return Ok(DescriptionOrigin::Inline);
    }
    let Some(git) = &source.git else {
        return Err(Error::Invalid("`description` is required, unless the source is `git`".into()));
    };
    require(request.trusted || git.base.is_some(), || {
        "an untrusted run reads its description from `source.git.base`; give that, or `description`"
            .into()
    })?;
    request.file = Some(within_tree("file", request.file.as_deref().unwrap_or(RUN_FILE))?);
    Ok(if request.trusted { DescriptionOrigin::Ref } else { DescriptionOrigin::Base })
}

fn new_record(id: Id, caller: &Caller, request: CreateRun, origin: DescriptionOrigin) -> RunRecord {
    let run = Run {
        id: id.into(),
        state: RunState::Queued,
        result: None,
        trusted: request.trusted,
        source: RunSourceInfo {
            repository: request.source.repository.clone(),
            ..Default::default()
        },
        template: None,
        directory: None,
        concurrency_group: request.concurrency_group.clone(),
        labels: request.labels.clone(),
        created_at: Utc::now(),
        started_at: None,
        ended_at: None,
        expires_at: None,
        steps: Vec::new(),
        cells: Vec::new(),
        sandbox_ids: Vec::new(),
        snapshots: Vec::new(),
    };
    RunRecord {
        version: RECORD_VERSION,
        id,
        tenant: caller.tenant.clone(),
        key: caller.key.clone(),
        ceilings: caller.ceilings.to_vec(),
        revision: 0,
        run,
        request,
        origin,
        plan: None,
        template: None,
        source_bytes: None,
        deadline: None,
        lanes: Vec::new(),
        fork: None,
        artifacts: Vec::new(),
        ending: None,
        retries: 0,
    }
}
