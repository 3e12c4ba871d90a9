//! Filesystem rules, turned into something that the kernel enforces.
//!
//! A mount namespace decides what can be seen and changed. Landlock, seccomp and the loss of
//! capabilities keep root inside it. Each request gets a namespace and a Landlock domain of its
//! own, built from the tree as it is then, and a request without rules gets none of this.
//!
//! Confined code is hostile, and may run while the next namespace is built. So a path is resolved
//! once, and from then on opened without following any link.

mod anchor;
mod guards;
mod mount_table;
mod namespace;
mod placeholders;
mod plan;
mod resolve;
mod view;

use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, anyhow};
use blastwall_protocol::guest::{Failure, FailureKind, PathRules};

pub use view::{Use, View};

use self::anchor::Anchors;
use self::placeholders::{Lease, Placeholders};
use self::plan::Plan;
use crate::failure;
use crate::sys::Walls;

pub struct Confiner {
    anchors: Anchors,
    placeholders: Arc<Placeholders>,
}

/// Rules that limit something.
pub struct Rules {
    confiner: Arc<Confiner>,
    sets: Vec<PathRules>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Subject {
    Command,
    /// A thread of the agent. The kernel lets it follow the agent's own links in `/proc`.
    FileRequest,
}

pub struct Confinement {
    pub walls: Walls,
    pub view: View,
    /// `/dev/null` as the namespace has it. Through the agent's own, its mode could be changed.
    pub null: OwnedFd,
}

impl Confiner {
    /// `image` is the template's root, and `disk` a directory that no workload's path leads to.
    pub fn new(image: File, disk: PathBuf) -> Arc<Self> {
        Arc::new(Self { anchors: Anchors::new(image, disk), placeholders: Arc::default() })
    }

    pub fn rules(self: &Arc<Self>, sets: &[PathRules]) -> Option<Rules> {
        let limiting = sets.iter().filter(|set| set.limits());
        let sets: Vec<_> = limiting.cloned().collect();
        (!sets.is_empty()).then(|| Rules { confiner: self.clone(), sets })
    }
}

impl Rules {
    /// Changes nothing about the calling thread. The lease must outlive all that is confined.
    pub fn prepare(&self, subject: Subject) -> Result<(Confinement, Lease), Failure> {
        // Made here, since it could not clear up from inside the namespace.
        let mut lease = Lease::new(self.confiner.placeholders.clone());
        let build = || self.build(subject, &mut lease);
        let built = std::thread::scope(|scope| {
            let builder = std::thread::Builder::new().spawn_scoped(scope, build);
            builder.context("start a thread")?.join().map_err(|_| anyhow!("panicked"))?
        });
        Ok((built.map_err(unenforceable)?, lease))
    }

    /// Leaves the thread in the new namespace.
    fn build(&self, subject: Subject, lease: &mut Lease) -> anyhow::Result<Confinement> {
        let namespace = namespace::unshare().context("make a mount namespace")?;
        let mounts = mount_table::read().context("list the mounts")?;
        let plan = Plan::make(&self.confiner.anchors, &self.sets, &mounts, subject, lease)?;
        guards::stop_module_helper(&plan).context("turn off the loading of modules on demand")?;
        let arranged = namespace::arrange(&plan, &mounts, subject)?;
        let walls = Walls {
            namespace,
            landlock: guards::landlock(&plan).context("set up Landlock (version 2 or later)")?,
            filters: guards::filters().context("compile the seccomp filters")?,
            capabilities: guards::CAPABILITIES,
        };
        let view = View { plan, cover_device: arranged.cover_device };
        Ok(Confinement { walls, view, null: arranged.null })
    }
}

pub fn unenforceable(cause: impl Into<anyhow::Error>) -> Failure {
    let message = format!("cannot enforce the filesystem rules: {:#}", cause.into());
    failure::new(FailureKind::PermissionDenied, message)
}
