//! A build's files. The SDKs send a tar file for each `COPY`, all relative to one directory.

use std::fs::File;
use std::io;

use axum::body::Body;
use futures::{StreamExt, TryStreamExt};
use tokio_util::io::{ReaderStream, SyncIoBridge};

use crate::api::e2b::gzip::unzipped;
use crate::sandbox::{Caller, Error, Result, Service};

/// The first byte of a gzip file, and of no sensible name in a tar file.
const GZIP: u8 = 0x1f;

/// Gives the upload's id. It is kept uncompressed, so that the tenant's limits see its real size.
pub async fn receive(service: &Service, caller: &Caller, body: Body) -> Result<String> {
    let mut body = Box::pin(body.into_data_stream().map_err(io::Error::other).peekable());
    let is_gzip =
        matches!(body.as_mut().peek().await, Some(Ok(chunk)) if chunk.starts_with(&[GZIP]));
    let mut body = if is_gzip { unzipped(body) } else { body.boxed() };
    Ok(service.receive_upload(caller, None, &mut body).await?.id)
}

/// Makes one upload of several, whose entries are passed on unread.
pub async fn join(service: &Service, caller: &Caller, uploads: &[String]) -> Result<String> {
    let mut parts = Vec::new();
    for id in uploads {
        parts.push(service.open_upload(caller, id).await?);
    }
    let (writer, reader) = tokio::io::duplex(256 * 1024);
    let writer = SyncIoBridge::new(writer);
    let writing = tokio::task::spawn_blocking(|| concatenate(parts, writer));
    let joined = service.receive_upload(caller, None, &mut ReaderStream::new(reader)).await?.id;
    if let Err(error) = writing.await.map_err(anyhow::Error::from)? {
        service.delete_upload(caller, &joined).await.ok();
        return Err(Error::Invalid(format!("an upload is not a tar file: {error}")));
    }
    Ok(joined)
}

fn concatenate(parts: Vec<File>, to: impl io::Write) -> io::Result<()> {
    let mut joined = tar::Builder::new(io::BufWriter::new(to));
    for part in parts {
        for entry in tar::Archive::new(io::BufReader::new(part)).entries()?.raw(true) {
            let entry = entry?;
            joined.append(&entry.header().clone(), entry)?;
        }
    }
    io::Write::flush(&mut joined.into_inner()?)
}
