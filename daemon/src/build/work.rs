//! Takes one build from the queue to its end. Its last step snapshots the default shape and clones
//! it, so a template that is `ready` has been seen to work.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use blastwall_protocol::rest::{BuildFailure, BuildFailureReason as Reason, TemplateState};
use chrono::Utc;
use tokio::time::timeout;

use super::failure::interrupted;
use super::image::{check_config, config_of};
use super::order::{Order, Source};
use super::{Built, Job, UPLOAD, dockerfile, internal};
use crate::id;
use crate::machine::back_off;
use crate::sandbox::Error;
use crate::snapshot::{Blob, Commands, Pin};
use crate::store::TemplateRecord;
use crate::template::Template;

/// For a Dockerfile's steps to finish what they are making, once the build has been stopped.
const WIND_DOWN: Duration = Duration::from_secs(10);
const DISK_POLL: Duration = Duration::from_millis(100);

impl Job {
    pub(super) async fn run(self, order: Order, mut record: TemplateRecord) {
        let (builds, service) = (self.builds.clone(), self.service.clone());
        let mut made = None;
        let built = self.supervise(&order, &mut record, &mut made).await;
        builds.clear_up(&record).await;
        builds.share_log(record.id).await;
        record.finished_at = Some(Utc::now());
        let outcome = match built {
            Ok(template) => builds.publish(&mut record, template).await,
            Err(failure) => Err(failure),
        };
        if let Err(failure) = outcome {
            (record.state, record.failure) = (TemplateState::Failed, Some(failure));
            // A full disk is the likeliest cause. If the daemon stops first, the next one ends it.
            let mut pause = Duration::ZERO;
            while service.store.save_templates(&[&record]).await.is_err()
                && !builds.closing.is_cancelled()
            {
                pause = back_off(pause);
                tokio::time::sleep(pause).await;
            }
        }
        builds.note_ending(&record);
        let retired = async {
            if record.state != TemplateState::Ready {
                service.release_storage(record.id).await?;
                if let Some(template) = &made {
                    service.templates.retire(template).await?;
                }
            }
            anyhow::Ok(())
        };
        if let Err(error) = retired.await {
            tracing::warn!(build = %record.id, "cannot clean up: {error:#}");
        }
        builds.pending.lock().remove(&record.id);
        builds.tidy.notify_one();
    }

    async fn supervise(
        &self,
        order: &Order,
        record: &mut TemplateRecord,
        made: &mut Option<Arc<Template>>,
    ) -> Result<Arc<Template>, BuildFailure> {
        let has_steps = matches!(order.source, Source::Dockerfile(_));
        let queue = if has_steps { &self.builds.dockerfiles } else { &self.builds.images };
        let _turn = tokio::select! {
            turn = queue.turn(&record.tenant) => turn.map_err(internal)?,
            failure = self.stopped() => return Err(failure),
        };
        record.state = TemplateState::Building;
        self.service.store.save_templates(&[record]).await.map_err(internal)?;
        let seconds = self.service.config.templates.build_timeout_seconds;
        let mut work = pin!(self.make(order, record, made));
        let failure = tokio::select! {
            biased;
            failure = self.stopped() => failure,
            failure = self.disk_ran_short() => failure,
            outcome = timeout(Duration::from_secs(seconds), &mut work) => match outcome {
                Ok(outcome) => return outcome,
                Err(_) => {
                    let detail = format!("the build took more than {seconds} s");
                    BuildFailure::workload(Reason::Timeout, detail)
                }
            },
        };
        self.stop.cancel();
        if has_steps {
            let destroying = self.builds.destroy_sandboxes(&self.caller.tenant, self.id);
            tokio::join!(destroying, timeout(WIND_DOWN, work)).1.ok();
        }
        Err(failure)
    }

    async fn stopped(&self) -> BuildFailure {
        tokio::select! {
            () = self.stop.cancelled() => self.stopped_for.get().cloned().unwrap_or_else(interrupted),
            lapse = self.caller.lapsed() => lapse.into(),
        }
    }

    /// An image can be larger than what is free, and running sandboxes need that more.
    async fn disk_ran_short(&self) -> BuildFailure {
        loop {
            if let Err(lack) = self.service.pool.capacity.check_disk_reserve() {
                return Error::from(lack).into();
            }
            tokio::time::sleep(DISK_POLL).await;
        }
    }

    async fn make(
        &self,
        order: &Order,
        record: &mut TemplateRecord,
        made: &mut Option<Arc<Template>>,
    ) -> Result<Arc<Template>, BuildFailure> {
        let (root, _pin) = self.make_root(&order.source, record).await.map_err(|mut failure| {
            let most = u64::from(self.service.config.templates.max_image_mib) << 20;
            if failure.reason == Reason::TooLarge && self.max_image_bytes < most {
                let left = self.max_image_bytes >> 20;
                failure.detail += &format!(" (the tenant's storage quota leaves {left} MiB)");
            }
            failure
        })?;
        check_config(&record.config)?;

        record.root = Some(root);
        let templates = &self.service.templates;
        let template = made.insert(templates.assemble(record).map_err(internal)?).clone();
        let shape = self.service.current().shape(None, None).map_err(anyhow::Error::msg);
        let variant = templates.variant(template.clone(), shape.map_err(internal)?, None);
        let on_wait = || self.step("Waiting for quota or room to boot it");
        let _room =
            self.service.admit_build(&record.tenant, self.id, variant.shape, on_wait).await?;
        self.step("Booting it and taking its snapshot");
        let log = |bytes: &[u8]| self.output(bytes);
        templates.snapshot(&variant, Some(&log)).await?;
        if record.commands.after_clone.is_some() {
            self.step("Trying `after_clone` in a clone");
            templates.clone_of(&variant, Some(&log)).await?.0.destroy().await;
        }
        self.service.outlast(|| self.service.keep(vec![("root", template.root())])).await?;
        Ok(template)
    }

    /// Also puts the settings that come with the root in the record.
    async fn make_root(
        &self,
        source: &Source,
        record: &mut TemplateRecord,
    ) -> Result<(Blob, Pin), BuildFailure> {
        let (image, layers) = match source {
            Source::Scratch => return self.merge(Vec::new()).await,
            Source::Image(reference) => self.pull_image(reference).await?,
            Source::Archive(archive) => self.read_archive(archive.tag.clone()).await?,
            Source::Dockerfile(source) => {
                let built = dockerfile::build(self, source, &self.dir.join(UPLOAD)).await?;
                return self.keep(built, record).await;
            }
            Source::Template(name) => {
                let progress = |text: &str| self.step(text);
                let parent = self.builds.template(&self.caller, name, &progress).await?;
                inherit(&mut record.commands, &parent.info.commands);
                let base = self.hold(parent);
                return self.keep(Built { root: base.root, config: base.config }, record).await;
            }
        };
        record.image_digest = Some(image.digest.to_string());
        record.config = config_of(image.config);
        self.merge(layers).await
    }

    async fn keep(
        &self,
        Built { root: path, config }: Built,
        record: &mut TemplateRecord,
    ) -> Result<(Blob, Pin), BuildFailure> {
        record.config = config;
        let blobs = self.service.machines.blobs.clone();
        let bases: Vec<_> = self.bases.lock().iter().map(|base| base.root().clone()).collect();
        self.blocking(move |_| {
            let adopt = || {
                let blob = match bases.into_iter().find(|base| blobs.path(base) == path) {
                    Some(unchanged) => unchanged,
                    None => Blob::of_digest(&id::sha256_file(&path)?, path.metadata()?.len()),
                };
                let pin = blobs.pin([&blob.id]);
                blobs.adopt(&path, &blob).map(|()| (blob, pin))
            };
            adopt().map_err(internal)
        })
        .await
    }
}

/// `ready` belongs to its `start`.
fn inherit(own: &mut Commands, parent: &Commands) {
    if own.start.is_none() {
        (own.start, own.ready) = (parent.start.clone(), parent.ready.clone());
    }
    own.after_clone = own.after_clone.take().or_else(|| parent.after_clone.clone());
}
