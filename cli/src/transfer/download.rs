//! Downloads. A file gets its real name only once all of it has arrived.

use std::fs::{File, Permissions};
use std::io::{self, BufReader, IsTerminal};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::pin::pin;

use anyhow::{Context, Result, ensure};
use blastwall_protocol::rest::FileInfo;
use bytes::Bytes;
use futures::{Stream, StreamExt, TryStreamExt};
use indicatif::ProgressBar;
use reqwest::Method;
use tokio::io::AsyncWriteExt;
use tokio_util::io::{StreamReader, SyncIoBridge};

use super::{CHUNK, Files, PERMISSIONS, progress, unpack};
use crate::client::ApiError;
use crate::console;

impl Files<'_> {
    /// A directory is written as a tar archive.
    pub async fn download_to_stdout(&self, source: &Path, is_directory: bool) -> Result<()> {
        let terminal = io::stdout().is_terminal();
        ensure!(!(terminal && is_directory), "a directory is a tar archive; redirect the output");
        let resource = if is_directory { "archive" } else { "files" };
        let mut content = pin!(self.fetch(resource, source, ProgressBar::hidden()).await?);
        while let Some(chunk) = content.try_next().await? {
            console::write_raw(rustix::stdio::stdout(), chunk).await?;
        }
        Ok(())
    }

    pub async fn download_file(&self, source: &Path, info: &FileInfo, target: &Path) -> Result<()> {
        let content = self.fetch("files", source, progress(Some(info.size_bytes))).await?;
        let unwritable = || format!("cannot write {}", target.display());
        // A device or a pipe, such as /dev/null, is written to rather than replaced.
        if target.metadata().is_ok_and(|metadata| !metadata.is_file()) {
            let device = tokio::fs::OpenOptions::new().write(true).open(target).await;
            return save(content, device.with_context(unwritable)?).await;
        }
        let target = &target.canonicalize().unwrap_or_else(|_| target.to_owned());
        let directory = Path::new(".").join(target.parent().unwrap_or(target));
        let partial = tempfile::Builder::new().prefix(".blastwall-").tempfile_in(directory);
        let partial = partial.with_context(unwritable)?;
        save(content, partial.as_file().try_clone()?.into()).await?;
        copy_attributes(info, partial.as_file())?;
        partial.persist(target).map(drop).map_err(|failure| failure.error).with_context(unwritable)
    }

    pub async fn download_tree(&self, source: &Path, info: &FileInfo, target: &Path) -> Result<()> {
        let content = Box::pin(self.fetch("archive", source, progress(None)).await?);
        let archive = SyncIoBridge::new(StreamReader::new(content));
        let is_new = !target.exists();
        let root = std::fs::create_dir_all(target).and_then(|()| File::open(target));
        let root = root.with_context(|| format!("cannot write {}", target.display()))?;
        let unpacking = tokio::task::spawn_blocking(move || {
            unpack::unpack(BufReader::with_capacity(CHUNK, archive), &root).map(|()| root)
        });
        let root = unpacking.await??;
        if is_new { copy_attributes(info, &root) } else { Ok(()) }
    }

    pub(super) async fn fetch(
        &self,
        resource: &str,
        path: &Path,
        bar: ProgressBar,
    ) -> Result<impl Stream<Item = io::Result<Bytes>> + Send + use<>> {
        let route = self.route(resource, path);
        let answer = self.client.call(|| self.client.request(Method::GET, &route)).await?;
        Ok(answer.bytes_stream().map(move |chunk| {
            let chunk = chunk.map_err(|error| io::Error::other(ApiError::cut(error)))?;
            bar.inc(chunk.len() as u64);
            Ok(chunk)
        }))
    }
}

async fn save(
    content: impl Stream<Item = io::Result<Bytes>>,
    mut file: tokio::fs::File,
) -> Result<()> {
    let mut content = pin!(content);
    while let Some(chunk) = content.try_next().await? {
        file.write_all(&chunk).await?;
    }
    Ok(file.flush().await?)
}

fn copy_attributes(info: &FileInfo, file: &File) -> Result<()> {
    let mode = u32::from_str_radix(&info.mode, 8).context("the file's mode is not octal")?;
    file.set_modified(info.modified_at.into())?;
    Ok(file.set_permissions(Permissions::from_mode(mode & PERMISSIONS))?)
}
