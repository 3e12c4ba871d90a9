//! From a source to a run. Whatever can be refused without a daemon is refused before one is needed.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result};
use blastwall_protocol::rest::{CreateRun, Run};
use reqwest::Method;

use super::source::{Local, Source};
use crate::client::{ApiError, Client};
use crate::image;

pub struct Submission {
    pub request: CreateRun,
    /// Where an inline description came from.
    origin: Option<String>,
    archive: Option<File>,
}

impl Submission {
    /// Reads the description, but packs nothing yet.
    pub async fn of(source: &Source, file: Option<&Path>, mut request: CreateRun) -> Result<Self> {
        let local = match source {
            Source::Local(local) => local,
            Source::Remote(git) => {
                request.source.git = Some(git.clone());
                request.file = file.map(|path| path.to_string_lossy().into_owned());
                return Ok(Self { request, origin: None, archive: None });
            }
        };
        let (mut description, origin) = local.description(file).await?;
        if let Some(reference) = description.image.as_mut().filter(|text| image::is_local(text)) {
            *reference = beside_the_source(reference, local)?;
        }
        request.description = Some(description);
        request.source.repository = Some(local.repository.clone());
        for (label, commit) in [("commit", &local.commit), ("base", &local.base)] {
            request
                .labels
                .extend(commit.iter().map(|commit| (label.to_owned(), commit.id.clone())));
        }
        Ok(Self { request, origin: Some(origin), archive: None })
    }

    pub async fn pack(&mut self, source: &Source) -> Result<()> {
        if let Source::Local(local) = source {
            self.archive = Some(local.pack().await?);
        }
        Ok(())
    }

    /// Builds the image and uploads the tree. Dropping the future leaves no run behind.
    pub async fn stage(&self, client: &Client) -> Result<CreateRun> {
        let mut request = self.request.clone();
        // Built from here, where its files and the registry's login are.
        if let Some(description) = request.description.as_mut().filter(|it| it.template.is_none())
            && let Some(reference) = description.image.take()
        {
            description.template = Some(image::ensure(client, &reference).await?.id);
        }
        if let Some(archive) = &self.archive {
            let upload = client.upload(archive.try_clone()?).await;
            request.source.upload_id = Some(upload.context("cannot upload the source")?.id);
        }
        Ok(request)
    }

    /// For what `stage` returned.
    pub async fn create(&self, client: &Client, request: &CreateRun) -> Result<Run> {
        let created = client.post("runs", request).await;
        if let Some(id) = &request.source.upload_id {
            // If this fails, it expires.
            let _ = client.send(client.bounded(Method::DELETE, &format!("uploads/{id}"))).await;
        }
        created.map_err(|error| {
            match (error.downcast_ref().and_then(ApiError::status), &self.origin) {
                (Some(422), Some(origin)) => error.context(format!("cannot run {origin}")),
                _ => error,
            }
        })
    }
}

/// A local image's relative path starts in the tested directory.
fn beside_the_source(reference: &str, local: &Local) -> Result<String> {
    let (kind, path) = reference.trim().split_once(':').context("the image names no path")?;
    let path = local.project.dir.join(path);
    let text = path.to_str().context("the image's path is not UTF-8")?;
    // What follows a colon may be a tag.
    for path in [text, text.split_once(':').map_or(text, |(path, _)| path)] {
        local.refuse_links(Path::new(path))?;
    }
    Ok(format!("{kind}:{text}"))
}
