//! Downloads that go to the caller, and not to this host's disk.

use std::cell::Cell;
use std::io::{self, BufReader, Read};
use std::path::Path;
use std::pin::pin;

use anyhow::{Result, ensure};
use futures::TryStreamExt;
use indicatif::ProgressBar;
use tokio_util::io::{StreamReader, SyncIoBridge};

use super::unpack::{MAX_HEADER_BYTES, Metered};
use super::{CHUNK, Files};

impl Files<'_> {
    pub async fn download_bytes(&self, source: &Path, limit: usize) -> Result<Vec<u8>> {
        let mut content = pin!(self.fetch("files", source, ProgressBar::hidden()).await?);
        let mut bytes = Vec::new();
        while let Some(chunk) = content.try_next().await? {
            bytes.extend(chunk);
            ensure!(bytes.len() <= limit, "it is larger than {limit} bytes");
        }
        Ok(bytes)
    }

    /// Shows `visit` the name, mode, size and content of each regular file in the archive of a file
    /// or directory. All four are the guest's word.
    pub async fn fold_files<T: Send + 'static>(
        &self,
        source: &Path,
        mut state: T,
        visit: impl Fn(&mut T, &Path, u32, u64, &mut dyn Read) -> Result<()> + Send + 'static,
    ) -> Result<T> {
        let content = Box::pin(self.fetch("archive", source, ProgressBar::hidden()).await?);
        // Ends the thread's reading when this future is dropped.
        let (_wanted, dropped) = tokio::sync::oneshot::channel::<()>();
        let content = futures::StreamExt::take_until(content, dropped);
        let reader = BufReader::with_capacity(CHUNK, SyncIoBridge::new(StreamReader::new(content)));
        let reading = tokio::task::spawn_blocking(move || {
            let allowance = Cell::new(MAX_HEADER_BYTES);
            let mut archive = tar::Archive::new(Metered { reader, allowance: &allowance });
            for entry in archive.entries()? {
                let mut entry = entry?;
                allowance.set(u64::MAX);
                if entry.header().entry_type().is_file() {
                    let (name, mode) = (entry.path()?.into_owned(), entry.header().mode()?);
                    visit(&mut state, &name, mode, entry.size(), &mut entry)?;
                }
                ensure!(!entry.header().entry_type().is_gnu_sparse(), "a file is stored sparse");
                io::copy(&mut entry, &mut io::sink())?;
                allowance.set(MAX_HEADER_BYTES);
            }
            io::copy(&mut archive.into_inner(), &mut io::sink())?;
            Ok(state)
        });
        reading.await?
    }
}
