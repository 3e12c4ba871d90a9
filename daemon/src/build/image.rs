//! Turns an image, from a registry or an archive, into a root filesystem.

use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

use blastwall_oci::{self as oci, Layer, Progress, Reference, Stage};
use blastwall_protocol::rest::{BuildEvent, BuildFailure, BuildFailureReason, ImageConfig};
use futures::FutureExt;

use super::failure::of_image;
use super::{Job, UPLOAD, internal};
use crate::egress::Pull;
use crate::sandbox::check;
use crate::snapshot::{Blob, Pin};

const SILENCE: Duration = Duration::from_secs(60);

impl Job {
    fn limits(&self) -> oci::Limits {
        let most = self.max_image_bytes;
        oci::Limits { download_bytes: most, expanded_bytes: most, ..oci::Limits::default() }
    }

    pub(super) async fn pull_image(
        &self,
        reference: &Reference,
    ) -> Result<(oci::Image, Vec<Layer>), BuildFailure> {
        let (settings, tenant) = (&self.service.config.templates, &self.caller.tenant);
        let reference = settings.locate(reference).map_err(of_image)?;
        let registry = reference.registry();
        self.step(format!("Resolving {reference}"));
        let login =
            self.logins.iter().find(|it| it.registry.as_ref().is_none_or(|host| host == registry));
        let pull = Pull::new(self.service.egress.clone(), tenant);
        let access = oci::Access {
            client: pull.client(&self.builds.roots).map_err(internal)?,
            vet: Arc::new(move |url| {
                let pull = pull.clone();
                async move { pull.vet(&url).await }.boxed()
            }),
            plain_http: settings.is_plain_http(registry),
            credentials: login.map(|login| oci::Credentials {
                username: login.username.clone(),
                password: login.password.clone(),
            }),
            silence: SILENCE,
        };
        let remote = oci::RemoteImage::resolve(access, &reference, &self.limits()).await;
        let remote = remote.map_err(of_image)?;
        let report = |progress: Progress| match progress.stage {
            Stage::Downloading if progress.bytes > 0 => {
                let (done_bytes, total_bytes) = (progress.bytes, progress.size);
                self.log.event(&BuildEvent::Progress { done_bytes, total_bytes });
            }
            _ => self.step(progress.to_string()),
        };
        let layers = remote.pull(&self.builds.layers, tenant, &report).await.map_err(of_image)?;
        Ok((remote.image().clone(), layers))
    }

    pub(super) async fn read_archive(
        &self,
        tag: Option<String>,
    ) -> Result<(oci::Image, Vec<Layer>), BuildFailure> {
        self.step("Reading the archive");
        let (dir, limits) = (self.dir.clone(), self.limits());
        self.blocking(move |abandoned| {
            let file = File::open(dir.join(UPLOAD)).map_err(internal)?;
            oci::read_archive(file, tag.as_deref(), &dir, &limits, abandoned).map_err(of_image)
        })
        .await
    }

    pub(super) async fn merge(&self, layers: Vec<Layer>) -> Result<(Blob, Pin), BuildFailure> {
        self.step("Making the root filesystem");
        let (path, limits) = (self.dir.join("root.erofs"), self.limits());
        let blobs = self.service.machines.blobs.clone();
        self.blocking(move |abandoned| {
            let merged = oci::merge(None, &layers, &path, &limits, abandoned).map_err(of_image)?;
            let blob = Blob::of_digest(&merged.sha256, merged.size);
            let pin = blobs.pin([&blob.id]);
            blobs.adopt(&path, &blob).map_err(internal)?;
            Ok((blob, pin))
        })
        .await
    }
}

pub(super) fn config_of(image: oci::ImageConfig) -> ImageConfig {
    let oci::ImageConfig { env, user, working_dir, entrypoint, cmd, shell, on_build } = image;
    let env = env.into_iter().collect();
    ImageConfig { user, workdir: working_dir, env, entrypoint, cmd, shell, on_build }
}

/// An image's settings go with each of its commands, so they have the limits of a request's.
pub(super) fn check_config(config: &ImageConfig) -> Result<(), BuildFailure> {
    let words = config.entrypoint.iter().chain(&config.cmd).chain(&config.shell);
    let words = words.chain(&config.on_build);
    let (user, workdir) = (config.user.as_deref(), config.workdir.as_deref());
    let checks = [
        check::env(&config.env),
        check::arguments("cmd", words),
        check::c_string("user", user.unwrap_or_default().as_bytes(), crate::limits::USER_BYTES),
        check::c_string("workdir", workdir.unwrap_or("/").as_bytes(), crate::limits::PATH_BYTES),
    ];
    checks.into_iter().collect::<Result<(), _>>().map_err(|error| {
        BuildFailure::user(BuildFailureReason::InvalidImage, format!("the image's {error}"))
    })
}
