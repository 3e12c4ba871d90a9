//! Uploads. A local failure aborts the request, so the daemon never takes a part for the whole.

use std::ffi::OsStr;
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use blastwall_protocol::rest::FileType;
use bytes::Bytes;
use futures::{Stream, StreamExt};
use reqwest::header::CONTENT_TYPE;
use reqwest::{Body, Method};
use tokio::sync::mpsc;
use tokio_util::io::ReaderStream;

use super::{CHUNK, Files, PERMISSIONS, pack, progress};
use crate::console;

impl Files<'_> {
    pub async fn upload_stdin(&self, target: &Path) -> Result<()> {
        self.put(&self.route("files", target), console::read_stdin(), None).await
    }

    pub async fn upload_file(&self, source: &Path, target: &Path) -> Result<()> {
        let file = tokio::fs::File::open(source).await?;
        let metadata = file.metadata().await?;
        let size = metadata.is_file().then_some(metadata.len());
        // Only an archive carries a time, but it needs a size, which the kernel's own files lack.
        let is_virtual = |path: PathBuf| path.starts_with("/proc") || path.starts_with("/sys");
        if size.is_some()
            && !source.canonicalize().is_ok_and(is_virtual)
            && let Some(place) = self.replaceable(target).await?
            && let (Some(parent), Some(name)) = (place.parent(), place.file_name())
        {
            return self
                .upload_archive(source, Some(name), &Path::new(".").join(parent), size)
                .await;
        }
        let mode = metadata.mode() & PERMISSIONS;
        let route = format!("{}&mode={mode:04o}", self.route("files", target));
        self.put(&route, ReaderStream::with_capacity(file, CHUNK), size).await
    }

    /// Where a write to `target` lands, if an archive's entry has the same effect there. An entry
    /// replaces what it finds, where a write follows links and respects the old owner and mode.
    async fn replaceable(&self, target: &Path) -> Result<Option<PathBuf>> {
        match self.stat(target).await {
            Ok((path, old)) => {
                let writable =
                    u32::from_str_radix(&old.mode, 8).is_ok_and(|mode| mode & 0o200 != 0);
                let own = self.user.is_none_or(|user| user == old.owner);
                Ok((old.kind == FileType::File && writable && own).then_some(path))
            }
            // A link that leads nowhere is missing too, but has an entry.
            Err(error) if error.status() == Some(404) => {
                Ok(self.entry(target).await.is_err().then(|| target.to_owned()))
            }
            Err(error) => Err(error.into()),
        }
    }

    /// Puts the directory into `target` under `name` or, with no name, puts its contents there.
    pub async fn upload_tree(
        &self,
        source: &Path,
        name: Option<&OsStr>,
        target: &Path,
    ) -> Result<()> {
        self.upload_archive(source, name, target, None).await
    }

    async fn upload_archive(
        &self,
        source: &Path,
        name: Option<&OsStr>,
        target: &Path,
        size: Option<u64>,
    ) -> Result<()> {
        let (source, name) = (source.to_owned(), name.map(OsStr::to_owned));
        let (sender, mut receiver) = mpsc::channel(4);
        tokio::task::spawn_blocking(move || {
            let writer = BufWriter::with_capacity(CHUNK, ChannelWriter(sender.clone()));
            if let Err(error) = pack::pack(&source, name.as_deref(), writer) {
                let _ = sender.blocking_send(Err(io::Error::other(format!("{error:#}"))));
            }
        });
        let archive = futures::stream::poll_fn(move |context| receiver.poll_recv(context));
        self.put(&self.route("archive", target), archive, size).await
    }

    async fn put(
        &self,
        route: &str,
        content: impl Stream<Item = io::Result<Bytes>> + Send + 'static,
        size: Option<u64>,
    ) -> Result<()> {
        let bar = progress(size);
        let (counter, (failures, mut failed)) = (bar.clone(), mpsc::channel(1));
        let content = content.inspect(move |chunk| match chunk {
            Ok(bytes) => counter.inc(bytes.len() as u64),
            Err(error) => drop(failures.try_send(error.to_string())),
        });
        let request = self.client.request(Method::PUT, route);
        let request = request.header(CONTENT_TYPE, "application/octet-stream");
        let sent = self.client.send(request.body(Body::wrap_stream(content))).await;
        bar.finish_and_clear();
        match failed.try_recv() {
            Ok(cause) => Err(anyhow::Error::msg(cause)),
            Err(_) => Ok(sent.map(drop)?),
        }
    }
}

struct ChannelWriter(mpsc::Sender<io::Result<Bytes>>);

impl Write for ChannelWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let sent = self.0.blocking_send(Ok(Bytes::copy_from_slice(bytes)));
        sent.map(|()| bytes.len()).map_err(|_| io::ErrorKind::BrokenPipe.into())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
