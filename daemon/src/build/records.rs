//! What becomes of a build's record, files and storage: when it succeeds, is deleted or grows old,
//! and after a crash. A tenant's templates change only during its turn for "templates".

use std::collections::{HashMap, HashSet};
use std::io::ErrorKind;
use std::sync::Arc;
use std::time::{Duration, Instant};

use blastwall_protocol::rest::{BuildFailure, TemplateState as State};
use chrono::{TimeDelta, Utc};

use super::failure::interrupted;
use super::{Builds, dockerfile, internal, job};
use crate::id::Id;
use crate::limits;
use crate::sandbox::{Caller, Error, Result, Scope};
use crate::store::{Paging, TemplateRecord};
use crate::template::Template;

const TIDY_INTERVAL: Duration = Duration::from_secs(600);
const STRAY_INTERVAL: Duration = Duration::from_secs(2);
const EVICTION_INTERVAL: Duration = Duration::from_secs(3600);

impl Builds {
    /// Gives the template its name, unless a later request has been quicker.
    pub(super) async fn publish(
        &self,
        record: &mut TemplateRecord,
        template: Arc<Template>,
    ) -> Result<(), BuildFailure> {
        let (service, templates) = (&self.service, &self.service.templates);

        let _turn = service.exclusive("templates", &record.tenant).await.map_err(Error::from)?;
        let current = service.store.ready_template(&record.tenant, &record.name).await;
        let mut current = current.map_err(internal)?;
        if current.as_ref().is_some_and(|current| current.id > record.id) {
            record.state = State::Replaced;
            return service.store.save_templates(&[record]).await.map_err(internal);
        }
        let bytes = templates.space(&template).await.map_err(internal)?;
        service.charge_storage(&record.tenant, record.id, bytes).await?;
        record.state = State::Ready;
        current.iter_mut().for_each(|current| current.state = State::Replaced);
        let changed: Vec<_> = current.iter().chain([&*record]).collect();
        service.store.save_templates(&changed).await.map_err(internal)?;
        let replaced = templates.install(template);
        if let Some(old) = current {
            let retired = match &replaced {
                Some(replaced) => templates.retire(replaced).await,
                None => Ok(()),
            };
            if let Err(error) = service.release_storage(old.id).await.and(retired) {
                tracing::warn!(template = %old.id, "cannot clean up: {error:#}");
            }
        }
        service.spread().await;
        Ok(())
    }

    pub(super) fn note_ending(&self, record: &TemplateRecord) {
        let failure = record.failure.as_ref();
        let (reason, cause) = (failure.map(|it| it.reason), failure.map(|it| it.cause));
        let detail = serde_json::json!({
            "state": record.state, "name": record.name, "source": record.source,
            "reference": record.reference, "reason": reason, "cause": cause,
        });
        tracing::info!(build = %record.id, %detail, "a build has ended");
        self.service.audit.note(&record.tenant, "build.ended", &record.id.to_string(), detail);
    }

    /// Deletes one build by its id, or every build of a name. Sandboxes and snapshots stay.
    pub async fn delete(self: &Arc<Self>, caller: &Caller, reference: &str) -> Result<()> {
        caller.need(Scope::Templates)?;
        let (this, records) = (self.clone(), self.own_records(caller, reference).await?);
        self.service.detach(async move { Ok(this.remove(&records).await?) }).await
    }

    /// Stops and removes all that the tenant has here.
    pub async fn forget_tenant(&self, tenant: &str) -> anyhow::Result<()> {
        // A build that is being admitted is stored by the end of its turn.
        drop(self.service.turn_for("templates", tenant).await);
        let paging = Paging { limit: u32::MAX, before: None };
        self.remove(&self.service.store.templates(tenant, true, paging).await?).await
    }

    async fn remove(&self, records: &[TemplateRecord]) -> anyhow::Result<()> {
        let service = &self.service;
        self.stop_all(records).await;
        for record in records {
            let _turn = service.exclusive("templates", &record.tenant).await?;
            service.release_storage(record.id).await?;
            service.store.delete_template(record.id).await?;
            if let Some(template) = service.templates.uninstall(&record.id.to_string()) {
                service.templates.retire(&template).await?;
            }
            self.remove_files(record.id).await?;
        }
        if records.iter().any(|record| record.state == State::Ready) {
            service.spread().await;
        }
        Ok(())
    }

    pub(super) async fn remove_files(&self, id: Id) -> std::io::Result<()> {
        unless_absent(tokio::fs::remove_dir_all(self.scratch(id)).await)?;
        unless_absent(tokio::fs::remove_file(self.log_path(id)).await)
    }

    /// Removes what a build needed only while it ran.
    pub(super) async fn clear_up(&self, record: &TemplateRecord) {
        self.destroy_sandboxes(&record.tenant, record.id).await;
        if let Err(error) = unless_absent(tokio::fs::remove_dir_all(self.scratch(record.id)).await)
        {
            tracing::warn!(build = %record.id, "cannot remove its directory: {error}");
        }
    }

    pub(super) async fn destroy_sandboxes(&self, tenant: &str, build: Id) {
        let caller = Caller::admin(tenant).for_work(build);
        let label = [(job::LABEL.into(), Some(build.to_string()))];
        if let Err(error) = self.service.destroy_group(&caller, &label).await {
            tracing::warn!(%build, "cannot destroy its sandboxes: {error}");
        }
    }

    /// A create cannot be cut short, so its sandbox may come after its build, or its daemon, ended.
    pub(super) async fn destroy_strays(self: Arc<Self>) {
        while self.closing.run_until_cancelled(tokio::time::sleep(STRAY_INTERVAL)).await.is_some() {
            for (tenant, build) in self.service.work_labelled(job::LABEL) {
                let has_ended = !self.pending.lock().contains_key(&build);
                if has_ended {
                    self.destroy_sandboxes(&tenant, build).await;
                }
            }
        }
    }

    /// Ends the builds that the last daemon left, and removes the files that no record names.
    pub(super) async fn recover(&self) -> anyhow::Result<()> {
        let store = &self.service.store;
        let states = [State::Queued, State::Building, State::Ready, State::Failed, State::Replaced];
        let mut known = HashSet::new();
        for mut record in store.templates_on_node(&states).await? {
            known.insert(record.id);
            if record.state != State::Ready {
                self.service.release_storage(record.id).await?;
            }
            if record.state.is_pending() {
                self.clear_up(&record).await;
                (record.state, record.failure) = (State::Failed, Some(interrupted()));
                record.finished_at = Some(Utc::now());
                store.save_templates(&[&record]).await?;
                self.note_ending(&record);
            }
        }
        for entry in std::fs::read_dir(&self.dir)? {
            let name = entry?.file_name();
            match name.to_string_lossy().trim_end_matches(".log").parse() {
                Ok(id) if !known.contains(&id) => self.remove_files(id).await?,
                Ok(id) => unless_absent(std::fs::remove_dir_all(self.scratch(id)))?,
                Err(_) => {}
            }
        }
        Ok(())
    }

    pub(super) async fn keep_tidy(self: Arc<Self>) {
        let mut evict_at = Instant::now();
        while !self.closing.is_cancelled() {
            if Instant::now() >= evict_at {
                evict_at = Instant::now() + EVICTION_INTERVAL;
                if let Err(error) = dockerfile::evict_idle_steps(&self.service).await {
                    tracing::warn!("cannot evict cached steps: {error}");
                }
            }
            if let Err(error) = self.forget_old().await {
                tracing::warn!("cannot clean up after builds: {error:#}");
            }
            tokio::time::timeout(TIDY_INTERVAL, self.tidy.notified()).await.ok();
        }
    }

    async fn forget_old(&self) -> anyhow::Result<()> {
        let (config, layers) = (self.service.current(), self.layers.clone());
        let most = u64::from(config.templates.layer_cache_mib) << 20;
        tokio::task::spawn_blocking(move || layers.prune(most)).await??;
        let cutoff = Utc::now() - TimeDelta::seconds(config.retention.ended_seconds as i64);
        let mut ended =
            self.service.store.templates_on_node(&[State::Failed, State::Replaced]).await?;
        let mut seen = HashMap::<String, usize>::new();
        ended.retain(|record| {
            let count = seen.entry(record.tenant.clone()).or_default();
            *count += 1;
            *count > limits::ENDED_BUILDS || record.finished_at.is_some_and(|at| at < cutoff)
        });
        self.remove(&ended).await
    }
}

fn unless_absent(removal: std::io::Result<()>) -> std::io::Result<()> {
    removal.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}
