//! The stages that a build needs, with their images found, their files picked and their steps keyed.
//!
//! A step's key is a hash of the key before it, its action and the files that it copies. The first
//! key covers the image, the policy, the ceilings of the caller's key and the sandbox's size.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use blastwall_oci::dockerfile::{
    Action, Config, Context, Origin, Plan, Selection, Source, State, Step, Times, Transfer,
};
use blastwall_protocol::rest::{CreateSandbox, DockerfileSource, ImageConfig, Policy};
use ring::digest::{self, SHA256};
use serde::Serialize;

use super::{Result, invalid, reading, refused, too_large, within};
use crate::build::{Base, Job, internal};

/// Changes whenever the same step would leave other files.
const KEY_VERSION: u32 = 1;

pub struct Recipe {
    /// By the plan's indices.
    stages: BTreeMap<usize, Lineage>,
    target: usize,
    pub context: Arc<Context>,
    /// The size and the policy of every sandbox.
    pub sandbox: CreateSandbox,
}

/// A stage, with the steps of the stages that it starts from.
#[derive(Clone)]
pub struct Lineage {
    pub base: Arc<Base>,
    pub tasks: Vec<Arc<Task>>,
    state: State,
    key: String,
}

pub struct Task {
    pub step: Step,
    /// Stands for the files after this step. `None` if it changes none.
    pub key: Option<String>,
    /// What it takes from the context.
    pub inputs: Vec<Input>,
    /// A copy is quicker to repeat than to snapshot, unless another stage or build starts there.
    pub is_checkpoint: bool,
    announced: AtomicBool,
}

#[derive(Clone)]
pub struct Input {
    pub selection: Selection,
    pub extract: bool,
}

impl Recipe {
    pub async fn make(
        job: &Job,
        source: &DockerfileSource,
        policy: Policy,
        plan: &Plan,
        context: Arc<Context>,
    ) -> Result<Self> {
        let &DockerfileSource { vcpus, memory_mib, disk_mib, .. } = source;
        let policy = Some(policy);
        let sandbox = CreateSandbox { vcpus, memory_mib, disk_mib, policy, ..Default::default() };
        let mut recipe = Self { stages: BTreeMap::new(), target: 0, context, sandbox };
        for &index in &plan.needed {
            let stage = &plan.stages[index];
            let place = format!("line {}: {}", stage.line, stage.text);
            job.step(&place);
            let mut lineage = match &stage.origin {
                Origin::Stage(parent) => recipe.stage(*parent).clone(),
                Origin::Image(reference) => {
                    let base = job.base(reference).await;
                    let base = base.map_err(|failure| within(&place, failure))?;
                    if !base.config.on_build.is_empty() && !stage.is_only_copied_from() {
                        let problem = "the image has ONBUILD instructions, which are not supported";
                        return Err(invalid(format!("{place}: {problem}")));
                    }
                    recipe.start(job, base)?
                }
            };
            let steps = plan.steps(index, &mut lineage.state).map_err(refused)?;
            let last_change = steps.iter().rposition(|step| changes_files(&step.action));
            for (position, step) in steps.into_iter().enumerate() {
                let place = place_of(&step);
                let added = recipe.add(job, &mut lineage, step, Some(position) == last_change);
                added.await.map_err(|failure| within(place, failure))?;
            }
            recipe.stages.insert(index, lineage);
            recipe.target = index;
        }
        Ok(recipe)
    }

    /// Only for a stage that the target needs.
    pub fn stage(&self, index: usize) -> &Lineage {
        &self.stages[&index]
    }

    pub fn target(&self) -> &Lineage {
        self.stage(self.target)
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        let tasks = self.stages.values().flat_map(|lineage| &lineage.tasks);
        tasks.filter_map(|task| task.key.as_deref())
    }

    fn start(&self, job: &Job, base: Base) -> Result<Lineage> {
        let CreateSandbox { vcpus, memory_mib, disk_mib, policy, .. } = &self.sandbox;
        let (size, ceilings) = ((vcpus, memory_mib, disk_mib), &*job.caller.ceilings);
        let key = key_of(&(KEY_VERSION, &base.digest, size, policy, ceilings))?;
        let ImageConfig { user, workdir, env, entrypoint, cmd, shell, .. } = base.config.clone();
        let state = Config { user, workdir, env, entrypoint, cmd, shell }.into();
        Ok(Lineage { base: Arc::new(base), tasks: Vec::new(), state, key })
    }

    async fn add(&self, job: &Job, lineage: &mut Lineage, step: Step, is_last: bool) -> Result<()> {
        let (inputs, files) = match &step.action {
            Action::Transfer(Transfer { from: Some(from), .. }) => {
                (Vec::new(), self.stage(*from).key.clone())
            }
            Action::Transfer(transfer) => self.pick(job, transfer).await?,
            _ => Default::default(),
        };
        let mut key = None;
        if changes_files(&step.action) {
            lineage.key = key_of(&(&lineage.key, &step.action, files))?;
            key = Some(lineage.key.clone());
        }
        let is_checkpoint = is_last || matches!(step.action, Action::Run(_));
        let announced = AtomicBool::new(false);
        lineage.tasks.push(Arc::new(Task { step, key, inputs, is_checkpoint, announced }));
        Ok(())
    }

    /// What a step takes from the context, and a hash of that.
    async fn pick(&self, job: &Job, transfer: &Transfer) -> Result<(Vec<Input>, String)> {
        let paths = transfer.sources.iter().filter_map(|source| match source {
            Source::Path(path) => Some(path.clone()),
            Source::Inline { .. } => None,
        });
        let (paths, extracts): (Vec<_>, _) = (paths.collect(), transfer.extracts_archives);
        let (context, most) = (self.context.clone(), job.max_image_bytes());
        let picked = reading(job, move |cancel| {
            let (mut inputs, mut bytes) = (Vec::new(), 0_u64);
            let mut hasher = Hasher { digest: digest::Context::new(&SHA256), cancel };
            for path in &paths {
                for selection in context.select(path, cancel)? {
                    // Each counts for something, which bounds the number of empty files too.
                    bytes = bytes.saturating_add(selection.bytes).saturating_add(16 << 10);
                    if bytes > most {
                        return Ok(None);
                    }
                    context.write(&selection, Times::Zeroed, &mut hasher)?;
                    let extract = extracts && context.is_archive(&selection, cancel)?;
                    inputs.push(Input { selection, extract });
                }
            }
            Ok(Some((inputs, hex::encode(hasher.digest.finish()))))
        });
        picked.await?.ok_or_else(|| too_large(most))
    }
}

impl Lineage {
    pub fn last_change(&self) -> Option<&str> {
        self.tasks.iter().rev().find_map(|task| task.key.as_deref())
    }

    pub fn config(&self) -> ImageConfig {
        let Config { user, workdir, env, entrypoint, cmd, shell } = self.state.config.clone();
        ImageConfig { user, workdir, env, entrypoint, cmd, shell, on_build: Vec::new() }
    }
}

impl Task {
    pub fn place(&self) -> String {
        place_of(&self.step)
    }

    /// A step that two stages share is logged once, unless it has to run again.
    pub fn announce(&self, job: &Job, from_cache: bool) {
        let runs = self.key.is_some() && !from_cache;
        if self.announced.swap(true, Ordering::Relaxed) && !runs {
            return;
        }
        let remark = match self.step.action {
            Action::NoEffect => " (has no effect on a sandbox)",
            _ if from_cache && self.key.is_some() => " (cached)",
            _ => "",
        };
        job.step(self.place() + remark);
    }
}

fn place_of(step: &Step) -> String {
    format!("line {}: {}", step.line, step.text)
}

fn changes_files(action: &Action) -> bool {
    !matches!(action, Action::Configure | Action::NoEffect)
}

fn key_of(parts: &impl Serialize) -> Result<String> {
    Ok(hex::encode(digest::digest(&SHA256, &serde_json::to_vec(parts).map_err(internal)?)))
}

struct Hasher<'a> {
    digest: digest::Context,
    cancel: &'a AtomicBool,
}

impl Write for Hasher<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.cancel.load(Ordering::Relaxed) {
            return Err(io::Error::other("the build has ended"));
        }
        self.digest.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
