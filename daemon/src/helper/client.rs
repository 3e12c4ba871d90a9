//! The API process's end of the socket to the helper.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use serde::de::DeserializeOwned;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::account::Account;
use super::message::{Answer, Request, receive, send};
use crate::host::images::OnDemand;
use crate::id::Id;
use crate::snapshot::Blob;

/// Far above what any request takes, even on a host that is swamped.
const PATIENCE: Duration = Duration::from_secs(120);
const IMAGE_PATIENCE: Duration = Duration::from_secs(3600);

#[derive(Clone)]
pub struct Helper(Arc<AsyncFd<OwnedFd>>);

impl Helper {
    pub fn new(socket: OwnedFd) -> io::Result<Self> {
        Ok(Self(Arc::new(watch(socket)?)))
    }

    /// Gives the `N` descriptors that the request is answered with.
    pub async fn call<const N: usize>(
        &self,
        request: Request,
        with: Option<BorrowedFd<'_>>,
    ) -> anyhow::Result<[OwnedFd; N]> {
        let fds = self.call_any(request, with).await?;
        fds.try_into().map_err(|_| anyhow!("the helper's answer lacks a descriptor"))
    }

    pub async fn call_any(
        &self,
        request: Request,
        with: Option<BorrowedFd<'_>>,
    ) -> anyhow::Result<Vec<OwnedFd>> {
        Ok(self.exchange::<Account>(request, with, PATIENCE).await?.1)
    }

    pub async fn account(&self, machine: Id) -> anyhow::Result<Account> {
        let (account, _) = self.exchange(Request::Account { machine }, None, PATIENCE).await?;
        account.context("the helper's answer lacks the account")
    }

    /// The image's root, and its file.
    pub async fn image(&self, image: OnDemand) -> anyhow::Result<(Blob, OwnedFd)> {
        let (blob, mut fds) = self.exchange(Request::Image(image), None, IMAGE_PATIENCE).await?;
        blob.zip(fds.pop()).context("the helper's answer lacks the image")
    }

    async fn exchange<T: DeserializeOwned>(
        &self,
        request: Request,
        with: Option<BorrowedFd<'_>>,
        patience: Duration,
    ) -> anyhow::Result<(Option<T>, Vec<OwnedFd>)> {
        let exchange = async {
            let (ours, theirs) = super::socket_pair()?;
            let fds: Vec<_> = [theirs.as_fd()].into_iter().chain(with).collect();
            self.0.async_io(Interest::WRITABLE, |socket| send(socket, &request, &fds)).await?;
            drop(theirs);
            watch(ours)?.async_io(Interest::READABLE, |socket| receive::<Answer<T>>(socket)).await
        };
        let answer = tokio::time::timeout(patience, exchange).await;
        let (answer, fds) =
            answer.unwrap_or_else(|e| Err(e.into())).context("no answer from the root helper")?;
        answer.map(|account| (account, fds)).map_err(anyhow::Error::msg)
    }

    /// Resolves when the helper has exited. It never writes to this socket.
    pub async fn gone(&self) {
        let _ = self.0.async_io(Interest::READABLE, |socket| receive::<Answer>(socket)).await;
    }
}

fn watch(socket: OwnedFd) -> io::Result<AsyncFd<OwnedFd>> {
    rustix::io::ioctl_fionbio(&socket, true)?;
    crate::sys::watch(socket, Interest::READABLE | Interest::WRITABLE)
}
