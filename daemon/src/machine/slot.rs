//! A machine's place on the host: its directory, jail, cgroup and network namespace.
//!
//! There is one teardown, `Claim::release`, and a claim exists before anything that it removes.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use futures::FutureExt;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use super::console::Console;
use super::{Halt, Machines, START_PATIENCE};
use crate::config::Shape;
use crate::egress::Gate;
use crate::fault;
use crate::helper::{Name, Request, Share, Source};
use crate::id::Id;
use crate::metrics::METRICS;
use crate::snapshot::{Blob, VmmBuild};
use crate::vmm::{self, Jail};

pub struct Slot {
    pub jail: Jail,
    /// `None` once the machine, or the daemon, is about to go.
    pub gate: Option<Gate>,
    console: Console,
    claim: Claim,
}

struct Claim {
    id: Id,
    machines: Option<Arc<Machines>>,
}

/// Slots made ahead of need, since the kernel makes namespaces and cgroups slowly and one by one.
#[derive(Default)]
pub struct Spares {
    slots: Mutex<Vec<Slot>>,
    taken: Notify,
    closed: CancellationToken,
    refiller: Mutex<Option<JoinHandle<()>>>,
}

impl Claim {
    fn new(id: Id, machines: &Arc<Machines>) -> Self {
        METRICS.machines.inc();
        Self { id, machines: Some(machines.clone()) }
    }

    fn release(&mut self) -> Option<JoinHandle<()>> {
        let (machine, machines) = (self.id, self.machines.take()?);
        Some(machines.teardowns.clone().spawn(async move {
            if let Err(error) = machines.remove(machine).await {
                tracing::error!(%machine, "cannot remove a machine; the next start will: {error:#}");
            }
            METRICS.machines.dec();
        }))
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        // After a bug, a guest left running can still be adopted by the next daemon.
        if !std::thread::panicking() {
            self.release();
        }
    }
}

impl Machines {
    pub(super) async fn slot(self: &Arc<Self>, build: &VmmBuild) -> anyhow::Result<Slot> {
        if *build == self.platform.vmm {
            self.spares.taken.notify_one();
            while let Some(slot) = self.spares.pop() {
                if slot.jail.exited().now_or_never().is_none() {
                    return Ok(slot);
                }
            }
        }
        self.new_slot(build).await
    }

    async fn new_slot(self: &Arc<Self>, build: &VmmBuild) -> anyhow::Result<Slot> {
        let machine = Id::generate();
        let claim = Claim::new(machine, self);
        std::fs::create_dir(self.dir.join(machine.to_string()))
            .context("cannot make a machine's directory")?;
        let sockets =
            self.helper.call(Request::Prepare { machine, kind: build.kind }, None).await?;
        let slot = self.assemble(claim, build, sockets)?;
        fault::step("slot.prepared")?;
        slot.supervise(vmm::driver(build.kind).stand_by(&slot.jail)).await?;
        Ok(slot)
    }

    /// `None` if its VMM is gone. Dropping the slot leaves the machine alone until it is claimed.
    pub(super) async fn adopt_slot(
        &self,
        machine: Id,
        build: &VmmBuild,
    ) -> anyhow::Result<Option<Slot>> {
        let fds = self.helper.call_any(Request::Adopt { machine }, None).await?;
        let Ok([pidfd, dns, proxy]) = <[OwnedFd; 3]>::try_from(fds) else { return Ok(None) };
        let slot = self.assemble(Claim { id: machine, machines: None }, build, [dns, proxy])?;
        slot.jail.watch(pidfd)?;
        Ok(Some(slot))
    }

    fn assemble(
        &self,
        claim: Claim,
        build: &VmmBuild,
        [dns, proxy]: [OwnedFd; 2],
    ) -> anyhow::Result<Slot> {
        let dir = self.dir.join(claim.id.to_string());
        let (console, output) = Console::open(&dir.join("console"))?;
        let jail = Jail::new(claim.id, build.clone(), dir, self.helper.clone(), output);
        Ok(Slot { jail, gate: Some(Gate::new(dns.into(), proxy.into())?), console, claim })
    }

    /// Removes whatever is left of a machine. Safe to repeat.
    pub async fn remove(&self, machine: Id) -> anyhow::Result<()> {
        let [] = self.helper.call(Request::Destroy { machine }, None).await?;
        match tokio::fs::remove_dir_all(self.dir.join(machine.to_string())).await {
            Err(error) if error.kind() != std::io::ErrorKind::NotFound => Err(error.into()),
            _ => Ok(()),
        }
    }

    /// Keeps this many slots ready from now on.
    pub fn keep_spares(self: &Arc<Self>, count: usize) {
        let this = self.clone();
        let refiller = tokio::spawn(async move {
            let spares = &this.spares;
            let mut pause = Duration::ZERO;
            loop {
                let needed = async {
                    tokio::time::sleep(pause).await;
                    while spares.slots.lock().len() >= count {
                        spares.taken.notified().await;
                    }
                    // A request that finds no spare makes its own, for the same work.
                    this.foreground.quiet().await;
                };
                if spares.closed.run_until_cancelled(needed).await.is_none() {
                    return;
                }
                match this.new_slot(&this.platform.vmm).await {
                    Ok(slot) => {
                        spares.slots.lock().push(slot);
                        pause = Duration::ZERO;
                    }
                    Err(error) => {
                        tracing::warn!("cannot prepare a spare jail: {error:#}");
                        pause = super::back_off(pause);
                    }
                }
            }
        });
        *self.spares.refiller.lock() = Some(refiller);
    }
}

impl Spares {
    fn pop(&self) -> Option<Slot> {
        self.slots.lock().pop()
    }

    pub async fn close(&self) {
        self.closed.cancel();
        let refiller = self.refiller.lock().take();
        if let Some(refiller) = refiller {
            refiller.await.ok();
        }
        self.slots.lock().clear();
    }
}

impl Slot {
    pub fn claim(&mut self, machines: &Arc<Machines>) {
        self.claim = Claim::new(self.jail.id, machines);
    }

    /// Links blobs, and files of the machine's own directory, into the jail.
    pub async fn equip(
        &self,
        blobs: &[(&str, &Blob)],
        own: &[&str],
        limits: Option<Shape>,
    ) -> anyhow::Result<()> {
        let mut files = Vec::new();
        for (name, blob) in blobs {
            files
                .push(Share { name: Name::new(name)?, source: Source::Blob(Name::new(&blob.id)?) });
        }
        for name in own {
            files.push(Share { name: Name::new(name)?, source: Source::Own });
        }
        let request = Request::Equip { machine: self.jail.id, files, limits };
        self.jail.helper.call(request, None).await.map(|[]| ())
    }

    /// Opens a file in the machine's directory, made empty if it is missing.
    pub fn own_file(&self, name: &str) -> std::io::Result<File> {
        File::options().write(true).create(true).truncate(false).open(self.jail.dir.join(name))
    }

    pub async fn halted(&self) -> Halt {
        tokio::select! {
            () = self.jail.exited() => {}
            () = self.console.guest_stopped() => {}
        }
        self.console.explain_halt()
    }

    /// Runs a step of a start under a deadline. If the guest dies, its last words are the error.
    pub async fn supervise<T>(
        &self,
        step: impl Future<Output = anyhow::Result<T>>,
    ) -> anyhow::Result<T> {
        let outcome = tokio::select! {
            outcome = tokio::time::timeout(START_PATIENCE, step) => outcome,
            halt = self.halted() => return Err(anyhow!(halt.detail)),
        };
        match outcome.context("the guest did not answer in time")? {
            Ok(value) => Ok(value),
            Err(error) => {
                match tokio::time::timeout(Duration::from_millis(100), self.halted()).await {
                    Ok(halt) => Err(error.context(halt.detail)),
                    Err(_) => Err(error),
                }
            }
        }
    }

    pub async fn destroy(self) {
        let Self { mut claim, gate, .. } = self;
        drop(gate);
        if let Some(teardown) = claim.release() {
            teardown.await.ok();
        }
    }
}
