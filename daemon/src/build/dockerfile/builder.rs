//! Brings a sandbox to the end of a stage, starting from the latest step that is cached.
//!
//! Stages pass their results on as cached steps, so a build holds a sandbox for the stage that it
//! is in and one for the stage that it copies from. A snapshot can be evicted at any moment, or fail
//! to be stored. Its steps then run again.

use blastwall_oci::dockerfile::{Action, Transfer};
use futures::FutureExt;
use futures::future::BoxFuture;

use super::cache::Cache;
use super::recipe::{Lineage, Recipe, Task};
use super::workshop::Workshop;
use super::{Result, copy, within};
use crate::build::Job;
use crate::sandbox::Error;

pub struct Builder<'a> {
    job: &'a Job,
    recipe: &'a Recipe,
    cache: Cache<'a>,
}

/// The stage that the last step copied from, kept in case the next does too.
type Donor<'a> = Option<(usize, Workshop<'a>)>;

impl<'a> Builder<'a> {
    pub async fn new(job: &'a Job, recipe: &'a Recipe, no_cache: bool) -> Result<Self> {
        let mut cache = Cache::empty(job);
        if !no_cache {
            cache.load(recipe.keys().collect()).await?;
        }
        Ok(Self { job, recipe, cache })
    }

    /// Boxed, since it calls itself for the stages that it copies from.
    pub fn reach(&mut self, stage: &'a Lineage) -> BoxFuture<'_, Result<Workshop<'a>>> {
        async move {
            let (workshop, done) = self.resume(stage).await?;
            let mut donor = None;
            for task in &stage.tasks[done..] {
                task.announce(self.job, false);
                let performed = self.perform(task, &workshop, &mut donor).await;
                performed.map_err(|failure| within(task.place(), failure))?;
                if let Some(key) = task.key.as_ref().filter(|_| task.is_checkpoint) {
                    self.cache.store(key, &workshop.id).await;
                }
            }
            dismiss(&mut donor).await?;
            Ok(workshop)
        }
        .boxed()
    }

    /// A sandbox, and how many of the stage's steps it already has behind it.
    async fn resume(&mut self, stage: &'a Lineage) -> Result<(Workshop<'a>, usize)> {
        loop {
            let latest = stage.tasks.iter().enumerate().rev().find_map(|(index, task)| {
                let key = task.key.as_deref()?;
                Some((index + 1, key, self.cache.snapshot(key)?))
            });
            let done = latest.as_ref().map_or(0, |latest| latest.0);
            stage.tasks[..done].iter().for_each(|task| task.announce(self.job, true));
            for task in &stage.tasks[done..] {
                if let Action::Transfer(Transfer { from: Some(from), .. }) = task.step.action {
                    self.prepare(self.recipe.stage(from)).await?;
                }
            }
            let request = &self.recipe.sandbox;
            let Some((_, key, snapshot)) = latest else {
                return Ok((Workshop::open(self.job, request, &stage.base.template).await?, 0));
            };
            match Workshop::restore(self.job, request, snapshot).await {
                Err(Error::SnapshotNotFound(_) | Error::Damaged(_)) => self.cache.forget(key),
                restored => return Ok((restored?, done)),
            }
        }
    }

    /// Builds a stage ahead of the one that copies from it.
    async fn prepare(&mut self, stage: &'a Lineage) -> Result<()> {
        if stage.last_change().is_some_and(|key| self.cache.snapshot(key).is_none()) {
            return self.reach(stage).await?.close().await;
        }
        stage.tasks.iter().for_each(|task| task.announce(self.job, true));
        Ok(())
    }

    async fn perform(
        &mut self,
        task: &Task,
        workshop: &Workshop<'a>,
        donor: &mut Donor<'a>,
    ) -> Result<()> {
        match &task.step.action {
            Action::Configure | Action::NoEffect => Ok(()),
            Action::MakeDirectory { path, owner } => {
                copy::make_directory(workshop, path, owner.clone()).await
            }
            Action::Run(run) => {
                dismiss(donor).await?;
                workshop.run(run).await
            }
            Action::Transfer(transfer) => {
                if let Some(from) = transfer.from {
                    let source = match donor.take_if(|(stage, _)| *stage == from) {
                        Some((_, source)) => source,
                        None => {
                            dismiss(donor).await?;
                            self.reach(self.recipe.stage(from)).await?
                        }
                    };
                    copy::from_stage(&donor.insert((from, source)).1, workshop, transfer).await?;
                }
                copy::from_context(&self.recipe.context, &task.inputs, workshop, transfer).await
            }
        }
    }
}

async fn dismiss(donor: &mut Donor<'_>) -> Result<()> {
    match donor.take() {
        Some((_, workshop)) => workshop.close().await,
        None => Ok(()),
    }
}
