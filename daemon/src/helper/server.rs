//! The helper's loop. Each request gets a thread of its own, which may change its namespaces.

use std::collections::HashMap;
use std::fs;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::sync::{Arc, mpsc};

use anyhow::{Context, ensure};
use parking_lot::Mutex;

use super::account::{self, Account};
use super::cgroup::Cgroups;
use super::jail::Jail;
use super::message::{Answer, Name, Request, receive, send};
use super::{launch, process};
use crate::host::images::OnDemand;
use crate::host::layout::{Layout, UID_RANGE};
use crate::id::Id;
use crate::net;
use crate::snapshot::Blob;

struct Server {
    layout: Layout,
    cgroups: Cgroups,
    machines: Mutex<Machines>,
}

#[derive(Default)]
struct Machines {
    jails: HashMap<Id, Arc<Jail>>,
    /// Ids are handed out in a ring, so that one comes round again as late as possible.
    last_uid_offset: u32,
}

/// Serves until the API process is gone, and finishes the requests under way.
pub fn run(socket: OwnedFd, layout: Layout, image_dir: PathBuf) -> anyhow::Result<()> {
    // A terminal's Ctrl-C must reach neither the helper nor the VMMs.
    rustix::process::setsid()?;
    // The jailer exits and leaves Firecracker behind, which must be reaped here.
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
    let null = fs::File::options().read(true).write(true).open("/dev/null")?;
    rustix::stdio::dup2_stdin(&null)?;
    rustix::stdio::dup2_stdout(&null)?;
    std::env::set_current_dir("/")?;

    let cgroups = Cgroups::new(&layout.installation.id);
    let server = &Server { layout, cgroups, machines: Mutex::default() };
    let mut queues = HashMap::<Id, mpsc::Receiver<()>>::new();
    std::thread::scope(|scope| {
        while let Ok((request, fds)) = receive::<Request>(&socket) {
            let mut fds = fds.into_iter();
            let Some(reply) = fds.next() else { continue };
            if let Request::Image(image) = request {
                build_image(image, image_dir.clone(), server.layout.data().blobs(), reply);
                continue;
            }
            // One machine's requests run in order, so a teardown never overtakes what it removes.
            queues.retain(|_, last| last.try_recv() != Err(mpsc::TryRecvError::Disconnected));
            let (running, done) = mpsc::channel();
            let earlier = request.queue().and_then(|machine| queues.insert(machine, done));
            let work = move || {
                let _running = running;
                earlier.and_then(|done| done.recv().ok());
                let mut account = None;
                let handled = server.handle(request, fds.next(), &mut account);
                let (answer, fds): (Answer, _) = match handled {
                    Ok(fds) => (Ok(account), fds),
                    Err(error) => (Err(format!("{error:#}")), Vec::new()),
                };
                // Nobody is left to tell if this fails.
                send(reply, &answer, &fds.iter().map(AsFd::as_fd).collect::<Vec<_>>()).ok();
            };
            if let Err(error) = std::thread::Builder::new().spawn_scoped(scope, work) {
                tracing::error!(%error, "the helper cannot start a thread");
            }
        }
    });
    server.cgroups.remove_if_empty();
    Ok(())
}

/// The helper does not wait for this thread when it exits, and the recipe dies with it.
fn build_image(image: OnDemand, cache: PathBuf, blobs: PathBuf, reply: OwnedFd) {
    let work = move || match image.root(&cache, &blobs) {
        Ok((blob, file)) => send(reply, &Answer::<Blob>::Ok(Some(blob)), &[file.as_fd()]),
        Err(error) => send(reply, &Answer::<Blob>::Err(format!("{error:#}")), &[]),
    };
    if let Err(error) = std::thread::Builder::new().spawn(work) {
        tracing::error!(%error, "the helper cannot start a thread");
    }
}

impl Server {
    fn handle(
        &self,
        request: Request,
        with: Option<OwnedFd>,
        account: &mut Option<Account>,
    ) -> anyhow::Result<Vec<OwnedFd>> {
        match request {
            Request::Prepare { machine, kind } => {
                let jail =
                    self.register(machine, |uid| Jail::new(&self.layout, machine, kind, uid))?;
                jail.create()?;
                self.cgroups.create(machine, kind)?;
                *jail.namespace.lock() = Some(net::create(jail.uid())?);
                Ok(net::listen()?.into())
            }
            Request::Equip { machine, files, limits } => {
                let jail = self.jail(machine)?;
                files.iter().try_for_each(|file| jail.share(&self.layout, file))?;
                if let Some(shape) = limits {
                    self.cgroups.limit(machine, jail.kind(), shape)?;
                }
                Ok(vec![])
            }
            Request::Throttle { machine, cpu_percent } => {
                self.cgroups.throttle(self.jail(machine)?.id, cpu_percent).map(|()| vec![])
            }
            Request::Launch { machine, build, args } => {
                let build = self.layout.vmm_builds().join(build.as_str());
                let output = with.context("no descriptor for the VMM's output")?;
                Ok(vec![launch::launch(
                    &*self.jail(machine)?,
                    &self.cgroups,
                    &build,
                    &args,
                    output,
                )?])
            }
            Request::Connect { machine, socket } => Ok(vec![self.jail(machine)?.connect(&socket)?]),
            Request::Memory { machine } => self.jail(machine)?.process()?.open_memory(),
            Request::Account { machine } => {
                *account = Some(account::of(&self.jail(machine)?.process()?)?);
                Ok(vec![])
            }
            Request::Adopt { machine } => {
                let Some(jail) = Jail::load(&self.layout, machine)? else { return Ok(vec![]) };
                let Some(pidfd) = jail.running_vmm()? else { return Ok(vec![]) };
                // The last daemon may have died behind its fence.
                jail.fence(false)?;
                net::enter(&pidfd)?;
                let [dns, proxy] = net::listen()?;
                self.machines.lock().jails.insert(machine, Arc::new(jail));
                Ok(vec![pidfd, dns, proxy])
            }
            Request::Destroy { machine } => self.destroy(machine).map(|()| vec![]),
            Request::Fence { fenced } => {
                let jails: Vec<_> = self.machines.lock().jails.values().cloned().collect();
                let outcomes: Vec<_> = jails.iter().map(|jail| jail.fence(fenced)).collect();
                outcomes.into_iter().collect::<anyhow::Result<()>>().map(|()| vec![])
            }
            Request::Sweep { builds } => self.sweep(&builds).map(|()| vec![]),
            Request::Image(_) => anyhow::bail!("an image is not built in turn with the rest"),
        }
    }

    fn jail(&self, machine: Id) -> anyhow::Result<Arc<Jail>> {
        self.machines.lock().jails.get(&machine).cloned().context("no such machine")
    }

    fn register(&self, machine: Id, make: impl FnOnce(u32) -> Jail) -> anyhow::Result<Arc<Jail>> {
        let mut machines = self.machines.lock();
        ensure!(!machines.jails.contains_key(&machine), "machine {machine} exists");
        ensure!(machines.jails.len() < UID_RANGE as usize - 1, "no user id is free");
        let uid = loop {
            machines.last_uid_offset = machines.last_uid_offset % (UID_RANGE - 1) + 1;
            let uid = self.layout.installation.uid_base + machines.last_uid_offset;
            if machines.jails.values().all(|jail| jail.uid() != uid) {
                break uid;
            }
        };
        let jail = Arc::new(make(uid));
        machines.jails.insert(machine, jail.clone());
        Ok(jail)
    }

    fn destroy(&self, machine: Id) -> anyhow::Result<()> {
        let known = match self.jail(machine) {
            Ok(jail) => Some(jail),
            Err(_) => Jail::load(&self.layout, machine)?.map(Arc::new),
        };
        if let Some(jail) = known {
            jail.end()?;
        }
        self.cgroups.destroy(machine)?;
        match fs::remove_dir_all(self.layout.jails().join(machine.to_string())) {
            Err(error) if error.kind() != std::io::ErrorKind::NotFound => return Err(error.into()),
            _ => self.machines.lock().jails.remove(&machine),
        };
        Ok(())
    }

    fn sweep(&self, builds: &[Name]) -> anyhow::Result<()> {
        let names =
            |dir| fs::read_dir(dir).map(|list| list.flatten().map(|entry| entry.file_name()));
        let base = self.layout.installation.uid_base;
        let adopted: Vec<_> = self.machines.lock().jails.values().map(|jail| jail.uid()).collect();
        for name in names(self.layout.jails())? {
            if let Some(machine) = name.to_str().and_then(|name| name.parse().ok())
                && self.jail(machine).is_err()
            {
                // A helper that was killed in mid launch has recorded the user, not the process.
                if let Ok(Some(jail)) = Jail::load(&self.layout, machine)
                    && jail.process().is_err()
                    && jail.uid() > base
                    && !adopted.contains(&jail.uid())
                {
                    process::kill_all_of_user(jail.uid())?;
                }
                if let Err(error) = self.destroy(machine) {
                    tracing::error!(%machine, "cannot remove a machine: {error:#}");
                }
            }
        }
        for name in names(self.layout.vmm_builds())? {
            if !builds.iter().any(|build| name == build.as_str()) {
                fs::remove_dir_all(self.layout.vmm_builds().join(name))?;
            }
        }
        Ok(())
    }
}
