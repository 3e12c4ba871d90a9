//! The API process's handle on one jail and the VMM in it.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::sync::OnceLock;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::net::UnixStream;

use crate::helper::{Helper, Name, Request};
use crate::id::Id;
use crate::snapshot::VmmBuild;

pub struct Jail {
    pub id: Id,
    pub build: VmmBuild,
    /// Holds the files that the VMM writes. The jail has links to them.
    pub dir: PathBuf,
    pub helper: Helper,
    output: OwnedFd,
    pidfd: OnceLock<AsyncFd<OwnedFd>>,
}

impl Jail {
    pub fn new(id: Id, build: VmmBuild, dir: PathBuf, helper: Helper, output: OwnedFd) -> Self {
        Self { id, build, dir, helper, output, pidfd: OnceLock::new() }
    }

    pub async fn launch(&self, args: Vec<String>) -> anyhow::Result<()> {
        let request =
            Request::Launch { machine: self.id, build: Name::new(&self.build.digest)?, args };
        let [pidfd] = self.helper.call(request, Some(self.output.as_fd())).await?;
        Ok(self.watch(pidfd)?)
    }

    pub fn watch(&self, pidfd: OwnedFd) -> io::Result<()> {
        let pidfd = crate::sys::watch(pidfd, Interest::READABLE)?;
        self.pidfd.set(pidfd).map_err(|_| io::Error::other("the jail already has a VMM"))
    }

    /// Resolves once the VMM has been started and has exited.
    pub async fn exited(&self) {
        match self.pidfd.get() {
            Some(pidfd) => drop(pidfd.readable().await),
            None => std::future::pending().await,
        }
    }

    /// Connects to a socket in the jail. The future borrows nothing, so it can be made again later.
    pub fn connector(
        &self,
        socket: &'static str,
    ) -> impl Fn() -> futures::future::BoxFuture<'static, io::Result<UnixStream>> + Send + Sync + use<>
    {
        let (helper, machine) = (self.helper.clone(), self.id);
        move || {
            let helper = helper.clone();
            Box::pin(async move {
                let request = Request::Connect { machine, socket: Name::new(socket)? };
                let [stream] = helper.call(request, None).await.map_err(io::Error::other)?;
                UnixStream::from_std(stream.into())
            })
        }
    }
}
