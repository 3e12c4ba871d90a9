//! Gets a template for a run or a Dockerfile, building it first if need be.

use std::sync::Arc;

use blastwall_protocol::rest::{BuildEvent, BuildFailure, CreateTemplate, ImageConfig};
use futures::TryStreamExt;

use super::failure::interrupted;
use super::{Builds, internal};
use crate::sandbox::{Caller, Error};
use crate::template::{self, Template};

/// Is told each step. The text is untrusted.
type Progress<'a> = &'a (dyn Fn(&str) + Send + Sync);

pub struct Resolved {
    /// For `CreateSandbox::template`. It stays usable while this is kept, even if it is replaced.
    pub template: String,
    pub name: String,
    /// Of its contents.
    pub digest: String,
    pub config: ImageConfig,
    _held: Arc<Template>,
}

impl Builds {
    /// Dropping it leaves the image's build running, for the next who asks.
    pub async fn resolve(
        self: &Arc<Self>,
        caller: &Caller,
        template: Option<&str>,
        image: Option<&str>,
        progress: Progress<'_>,
    ) -> Result<Resolved, BuildFailure> {
        let found = match (template, image) {
            (Some(_), Some(_)) => Err(Error::Invalid("give either `template` or `image`".into()))?,
            (None, Some(image)) => {
                let request = CreateTemplate { image: Some(image.into()), ..Default::default() };
                self.image(caller, request, progress).await?
            }
            (name, None) => self.template(caller, name.unwrap_or(template::BASE), progress).await?,
        };
        Ok(Resolved {
            template: found.id().into(),
            name: found.info.name.clone(),
            digest: found.digest(),
            config: found.config.clone(),
            _held: found,
        })
    }

    pub(super) async fn template(
        &self,
        caller: &Caller,
        name: &str,
        progress: Progress<'_>,
    ) -> Result<Arc<Template>, BuildFailure> {
        if self.service.templates.is_unprepared(name) {
            progress(&format!(
                "Preparing the `{name}` template, which takes minutes on a host's first use"
            ));
        }
        Ok(self.service.outlast(|| self.service.find_template(caller, name)).await?)
    }

    pub(super) async fn image(
        self: &Arc<Self>,
        caller: &Caller,
        request: CreateTemplate,
        progress: Progress<'_>,
    ) -> Result<Arc<Template>, BuildFailure> {
        let mut build = self.create(caller, request, None).await?;
        if build.state.is_pending() {
            let mut lines = self.lines(build.id.parse().map_err(internal)?, 0);
            while let Some(line) = lines.try_next().await? {
                if let BuildEvent::Step { text, .. } = line {
                    progress(&text);
                }
            }
            build = self.look_up(caller, &build.id).await?;
        }
        match build.failure {
            Some(failure) => Err(failure),
            None if build.state.is_pending() => Err(interrupted()),
            None => self.template(caller, &build.name, progress).await,
        }
    }
}
