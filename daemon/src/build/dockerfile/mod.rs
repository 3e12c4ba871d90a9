//! Runs Dockerfiles.
//!
//! All that can be known beforehand is settled first, as a [`Recipe`], so a bad line or a missing
//! file fails the build before any step runs. Steps then run in work sandboxes, with a snapshot
//! after each that is worth caching. The last sandbox's changes are merged onto its image.

mod builder;
mod cache;
mod copy;
mod image;
mod recipe;
mod workshop;

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use blastwall_oci as oci;
use blastwall_oci::dockerfile::{Context, Invalid, Plan};
use blastwall_protocol::rest::{BuildFailure, BuildFailureReason, DockerfileSource, Policy};

pub(super) use self::cache::evict_idle_steps;

use self::builder::Builder;
use self::recipe::Recipe;
use super::failure::of_image;
use super::{Built, Job, internal};
use crate::limits;
use crate::sandbox::{Error, check, excerpt};

type Result<T, E = BuildFailure> = std::result::Result<T, E>;

const DEFAULT_PATH: &str = "Dockerfile";

pub(super) async fn build(job: &Job, source: &DockerfileSource, context: &Path) -> Result<Built> {
    check_request(source).map_err(|error| invalid(error.to_string()))?;
    let (text, context) = read(job, source, context).await?;
    let plan = Plan::read(&text, &source.args, source.target.as_deref()).map_err(refused)?;
    for name in &plan.unused_args {
        job.step(format!("no ARG declares the argument `{}`", excerpt(name)));
    }
    let policy = policy(job, source).await?;
    let recipe = Recipe::make(job, source, policy, &plan, context).await?;
    let target = recipe.target();
    if target.last_change().is_none() {
        target.tasks.iter().for_each(|task| task.announce(job, false));
        return Ok(Built { root: target.base.root.clone(), config: target.config() });
    }
    let reached = Builder::new(job, &recipe, source.no_cache).await?.reach(target).await;
    // Before the image is made, which needs room under the same quota.
    if let Err(error) = cache::evict(&job.service, &job.caller).await {
        tracing::warn!(build = %job.id, "cannot evict cached steps: {error}");
    }
    let root = image::make(job, reached?, &target.base).await?;
    Ok(Built { root, config: target.config() })
}

fn check_request(source: &DockerfileSource) -> Result<(), Error> {
    check::require(source.path.is_none() || source.text.is_none(), || {
        "give either `path` or `text`".into()
    })?;
    let path = source.path.as_deref().unwrap_or(DEFAULT_PATH);
    check::not_empty("path", path.as_bytes(), limits::PATH_BYTES)?;
    check::arguments("args", source.args.iter().flat_map(|(name, value)| [name, value]))
}

/// The Dockerfile, and the context without what is to be ignored.
async fn read(
    job: &Job,
    source: &DockerfileSource,
    context: &Path,
) -> Result<(String, Arc<Context>)> {
    let file = std::fs::File::open(context).map_err(internal)?;
    let path = source.path.clone().unwrap_or_else(|| DEFAULT_PATH.into());
    let given = source.text.clone();
    let read = reading(job, move |cancel| {
        let mut context = Context::open(file, cancel)?;
        let missing = || oci::Error::NotFound(format!("it has no file `{}`", excerpt(&path)));
        let text = given.map_or_else(|| context.text(&path)?.ok_or_else(missing), Ok)?;
        context.apply_ignore_file(&path, cancel)?;
        Ok((text, Arc::new(context)))
    });
    read.await.map_err(|failure| within("the context", failure))
}

/// Resolved once, so that every sandbox and every cache key has the same.
async fn policy(job: &Job, source: &DockerfileSource) -> Result<Policy> {
    let policy = match (&source.policy, &source.policy_name) {
        (Some(_), Some(_)) => return Err(invalid("give either `policy` or `policy_name`")),
        (None, Some(name)) => job.service.inspect_policy(&job.caller, name).await?.policy,
        (policy, None) => policy.clone().unwrap_or_default(),
    };
    // A cached step may hold what these secrets gave access to.
    job.caller.need_secrets_of(&policy)?;
    Ok(policy)
}

/// Reads the context on a thread.
async fn reading<T: Send + 'static>(
    job: &Job,
    work: impl FnOnce(&AtomicBool) -> oci::Result<T> + Send + 'static,
) -> Result<T> {
    let blame = |error| match error {
        oci::Error::BadImage(detail) | oci::Error::NotFound(detail) => invalid(detail),
        other => of_image(other),
    };
    job.blocking(move |cancel| work(cancel).map_err(blame)).await
}

fn invalid(detail: impl Into<String>) -> BuildFailure {
    BuildFailure::user(BuildFailureReason::InvalidDockerfile, detail)
}

fn refused(problem: Invalid) -> BuildFailure {
    invalid(format!("the Dockerfile: {problem}"))
}

fn too_large(most: u64) -> BuildFailure {
    let detail = format!("the files come to more than the limit of {} MiB", most >> 20);
    BuildFailure::user(BuildFailureReason::TooLarge, detail)
}

fn within(place: impl std::fmt::Display, failure: BuildFailure) -> BuildFailure {
    BuildFailure { detail: format!("{place}: {}", failure.detail), ..failure }
}
