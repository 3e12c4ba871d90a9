//! `COPY`, `ADD` and `WORKDIR`: tar streams that the agent puts in place, so the image needs no tool.
//! Nothing is stored or unpacked on the way.

use std::convert::Infallible;
use std::io::BufWriter;
use std::path::Path;
use std::sync::Arc;

use blastwall_oci::Limits;
use blastwall_oci::dockerfile::{Context, Member, Source, TarWriter, Times, Transfer, Wildcard};
use blastwall_protocol::guest::{FailureKind, FileOp, GuestPath, MAX_DATA, Placement};
use blastwall_protocol::rest::{BuildFailure, BuildFailureReason};
use bytes::Bytes;
use futures::{Stream, StreamExt, stream};
use tokio_util::io::{ReaderStream, SyncIoBridge};

use super::recipe::Input;
use super::workshop::{Workshop, in_guest};
use super::{Result, invalid, reading, too_large};
use crate::build::internal;
use crate::limits;
use crate::sandbox::Error;

/// Where the sources of one step go.
struct Destination<'a> {
    workshop: &'a Workshop<'a>,
    transfer: &'a Transfer,
    /// With several sources it is a directory, however it is written.
    has_several: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Shape {
    File,
    Directory,
    /// Its entries keep their own modes.
    Archive,
}

impl Destination<'_> {
    async fn receive<E>(
        &self,
        shape: Shape,
        tar: impl Stream<Item = Result<Bytes, E>>,
    ) -> Result<()> {
        let placement = Placement {
            lone_file: shape == Shape::File
                && !self.has_several
                && self.transfer.sources.len() == 1,
            owner: self.transfer.owner.clone(),
            mode: self.transfer.mode.filter(|_| shape != Shape::Archive),
        };
        place(self.workshop, &self.transfer.destination, placement, tar).await
    }
}

async fn place<E>(
    workshop: &Workshop<'_>,
    path: &str,
    placement: Placement,
    tar: impl Stream<Item = Result<Bytes, E>>,
) -> Result<()> {
    let target = workshop.file(GuestPath::new(path));
    workshop.job.service.upload(target, FileOp::Place(placement), tar).await.map_err(in_guest)
}

pub async fn make_directory(
    workshop: &Workshop<'_>,
    path: &str,
    owner: Option<String>,
) -> Result<()> {
    let nothing = stream::empty::<Result<Bytes, Infallible>>();
    place(workshop, path, Placement { owner, ..Default::default() }, nothing).await
}

/// Also the step's here-documents.
pub async fn from_context(
    context: &Arc<Context>,
    inputs: &[Input],
    workshop: &Workshop<'_>,
    transfer: &Transfer,
) -> Result<()> {
    let destination = Destination { workshop, transfer, has_several: inputs.len() > 1 };
    for input in inputs {
        send_input(context.clone(), input.clone(), &destination).await?;
    }
    for source in &transfer.sources {
        if let Source::Inline { name, text } = source {
            let tar = inline(name, text).map_err(internal)?;
            destination.receive(Shape::File, stream::iter([Ok::<_, Infallible>(tar)])).await?;
        }
    }
    Ok(())
}

fn inline(name: &str, text: &str) -> std::io::Result<Bytes> {
    let mut tar = TarWriter::new(Vec::new());
    let member = Member::File { size: text.len() as u64, contents: &mut text.as_bytes() };
    let now = chrono::Utc::now().timestamp().cast_unsigned();
    tar.add(Path::new(name), 0o644, now, member)?;
    tar.finish().map(Bytes::from)
}

async fn send_input(context: Arc<Context>, input: Input, to: &Destination<'_>) -> Result<()> {
    let shape = match &input {
        Input { extract: true, .. } => Shape::Archive,
        Input { selection, .. } if selection.is_directory => Shape::Directory,
        _ => Shape::File,
    };
    let limits = Limits { expanded_bytes: to.workshop.job.max_image_bytes(), ..Limits::default() };
    let (reader, writer) = tokio::io::duplex(4 * MAX_DATA);
    let sink = BufWriter::with_capacity(MAX_DATA, SyncIoBridge::new(writer));
    let write = reading(to.workshop.job, move |cancel| match shape {
        Shape::Archive => context.write_archive(&input.selection, &limits, cancel, sink),
        _ => context.write(&input.selection, Times::Kept, sink),
    });
    let receive = to.receive(shape, ReaderStream::with_capacity(reader, MAX_DATA));
    // When one side fails the other does too, for want of a partner.
    match tokio::join!(write, receive) {
        (Err(unread), Err(refusal)) if unread.reason == BuildFailureReason::Internal => {
            Err(refusal)
        }
        (written, received) => written.and(received),
    }
}

pub async fn from_stage(
    donor: &Workshop<'_>,
    workshop: &Workshop<'_>,
    transfer: &Transfer,
) -> Result<()> {
    let (mut paths, mut allowance) = (Vec::new(), limits::COPY_LISTED_ENTRIES);
    for source in &transfer.sources {
        if let Source::Path(pattern) = source {
            let found = find(donor, pattern, &mut allowance).await?;
            paths.extend(found.into_iter().map(|path| (path, Wildcard::occurs_in(pattern))));
        }
    }
    let destination = Destination { workshop, transfer, has_several: paths.len() > 1 };
    let (most, mut bytes) = (workshop.job.max_image_bytes(), 0);
    for (path, is_optional) in paths {
        let download = match donor.job.service.download(donor.file(path), FileOp::Collect).await {
            Err(error) if is_optional && is_absent(&error) => continue,
            download => download.map_err(in_guest)?,
        };
        let shape = if download.is_directory { Shape::Directory } else { Shape::File };
        let mut cut = None;
        let tar = download.into_stream().map(|chunk| {
            let chunk = chunk.map_err(in_guest).and_then(|chunk| {
                bytes += chunk.len() as u64;
                if bytes > most { Err(too_large(most)) } else { Ok(chunk) }
            });
            chunk.map_err(|failure| cut = Some(failure))
        });
        let received = destination.receive(shape, tar).await;
        cut.map_or(received, Err)?;
    }
    Ok(())
}

/// The paths that a source may stand for. What follows its last wildcard is not looked up.
async fn find(donor: &Workshop<'_>, source: &str, allowance: &mut usize) -> Result<Vec<GuestPath>> {
    let mut found = vec![GuestPath::new("/")];
    for part in source.split('/').filter(|part| !part.is_empty()) {
        if !Wildcard::occurs_in(part) {
            found.iter_mut().for_each(|path| *path = GuestPath::new(path.as_path().join(part)));
            continue;
        }
        let pattern = Wildcard::for_name(part).map_err(invalid)?;
        for directory in std::mem::take(&mut found) {
            for name in list(donor, &directory, allowance).await? {
                if pattern.matches(name.as_path()) {
                    found.push(GuestPath::new(directory.as_path().join(name.as_path())));
                }
            }
        }
    }
    Ok(found)
}

async fn list(
    donor: &Workshop<'_>,
    directory: &GuestPath,
    allowance: &mut usize,
) -> Result<Vec<GuestPath>> {
    const NAME_BYTES: usize = 255;
    let (mut names, mut cursor) = (Vec::new(), None);
    loop {
        let target = donor.file(directory.clone());
        let page = match donor.job.service.list_files(target, limits::PAGE, cursor).await {
            Err(error) if is_absent(&error) => return Ok(names),
            page => page.map_err(in_guest)?,
        };
        *allowance = allowance.checked_sub(page.items.len().max(1)).ok_or_else(|| {
            let detail =
                format!("its wildcards cover over {} entries", limits::COPY_LISTED_ENTRIES);
            BuildFailure::user(BuildFailureReason::TooLarge, detail)
        })?;
        for item in page.items {
            let path = GuestPath::from(item.encoded_path);
            let name = path.as_path().file_name().filter(|name| name.len() <= NAME_BYTES);
            names.extend(name.map(GuestPath::new));
        }
        cursor = page.next_cursor;
        if cursor.is_none() {
            return Ok(names);
        }
    }
}

fn is_absent(error: &Error) -> bool {
    let absent = [FailureKind::NotFound, FailureKind::NotDirectory];
    matches!(error, Error::Guest(failure) if absent.contains(&failure.kind))
}
