//! Keeps the files that a step names. No link is followed, and no name that a guest gives is used
//! on the host: a file is stored under a hash.

use std::collections::VecDeque;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::pin::pin;

use anyhow::Context;
use blastwall_protocol::guest::{FileOp, GuestPath};
use blastwall_protocol::rest::{FileInfo, FileType, RunArtifact, TestSummary};
use futures::TryStreamExt;
use ring::digest;
use tokio::io::AsyncWriteExt;

use super::failure::Outcome;
use super::lane::{Lane, Turn};
use super::patterns::Patterns;
use super::{ARTIFACTS, SCRATCH, junit};
use crate::id::sha256;
use crate::limits;
use crate::sandbox::{Error, Result};

/// For each step.
const NOTES: u32 = 10;

struct Search<'a> {
    lane: &'a Lane<'a>,
    turn: Turn<'a>,
    /// Those that were kept or omitted, up to a bound.
    matched: Vec<PathBuf>,
    kept: u32,
    omitted: u32,
    tests: Option<TestSummary>,
}

impl Lane<'_> {
    /// A file that cannot be kept is counted and named in the log, and fails nothing.
    pub async fn collect(&self, turn: Turn<'_>) -> Outcome {
        if turn.step.artifacts.is_empty() {
            return Ok(());
        }
        let patterns = Patterns::new("artifacts", &turn.step.artifacts)?;
        let mut search =
            Search { lane: self, turn, matched: Vec::new(), kept: 0, omitted: 0, tests: None };
        let outcome = search.walk(&patterns).await;
        if outcome.is_ok() {
            for pattern in patterns.unmatched(search.matched.iter().map(PathBuf::as_path)) {
                self.note(format!("no file matches the artifact {pattern}"));
            }
        }
        self.job.edit(|record| {
            let result = &mut record.run.steps[turn.slot];
            (result.artifacts, result.artifacts_omitted) = (search.kept, search.omitted);
            result.tests = search.tests;
        });
        Ok(outcome?)
    }
}

impl Search<'_> {
    async fn walk(&mut self, patterns: &Patterns) -> Result<()> {
        let (lane, user) = (self.lane, &self.turn.step.user);
        let (service, top) = (&lane.job.service, PathBuf::new());
        let entry = service.file_entry(lane.target(&top, user.clone()), FileOp::Stat).await;
        if self.or_omit(&top, entry)?.is_some_and(|top| top.kind != FileType::Directory) {
            self.omit(&top, "it is no longer a directory");
            return Ok(());
        }
        let (mut pending, mut seen) = (VecDeque::from([(top, None)]), 0);
        while let Some((directory, cursor)) = pending.pop_front() {
            let page =
                service.list_files(lane.target(&directory, user.clone()), limits::PAGE, cursor);
            let Some(page) = self.or_omit(&directory, page.await)? else { continue };
            seen += page.items.len();
            if seen > limits::RUN_SEARCHED_ENTRIES {
                self.omit(&directory, "the search has looked at too many files, and ends here");
                break;
            }
            for entry in &page.items {
                let Some(path) = child(&directory, entry) else { continue };
                match entry.kind {
                    FileType::Directory if patterns.leads_through(&path) => {
                        if path.as_os_str().len() > limits::RUN_TEXT_BYTES {
                            self.omit(&path, "its name is too long");
                        } else {
                            pending.push_back((path, None));
                        }
                    }
                    FileType::Directory => {}
                    _ if patterns.covers(&path) => self.take(path, entry).await?,
                    _ => {}
                }
            }
            pending.extend(page.next_cursor.map(|cursor| (directory, Some(cursor))));
        }
        Ok(())
    }

    async fn take(&mut self, path: PathBuf, entry: &FileInfo) -> Result<()> {
        if entry.kind == FileType::File {
            let kept = self.keep(&path, entry.size_bytes).await;
            self.kept += u32::from(self.or_omit(&path, kept)?.is_some());
        } else {
            self.omit(&path, "it is a link or a special file");
        }
        if self.matched.len() < 2 * limits::RUN_ARTIFACTS {
            self.matched.push(path);
        }
        Ok(())
    }

    /// Takes the first `size` bytes, since a service may still be writing.
    async fn keep(&mut self, path: &Path, size: u64) -> Result<()> {
        let (lane, step) = (self.lane, self.turn.step);
        let (job, cell) = (lane.job, lane.cell);
        let name = cell.map(|cell| format!("cell-{cell}/")).unwrap_or_default() + &safe_name(path);
        if name.len() > limits::RUN_TEXT_BYTES {
            return Err(Error::TooLarge("its name is too long".into()));
        }
        let id = sha256(name.as_bytes())[..32].to_owned();
        // Cells take turns, so that together they stay within the limits.
        let _turn = job.service.turn_for(&format!("artifacts of {}", job.id), &job.tenant).await;
        let (count, bytes, source) = job.read(|record| {
            let others = record.artifacts.iter().filter(|other| other.id != id);
            let bytes =
                others.clone().map(|other| other.size_bytes).fold(size, u64::saturating_add);
            (others.count(), bytes, record.source_bytes.unwrap_or(0))
        });
        let (most, mib) = (limits::RUN_ARTIFACTS, job.service.config.runs.artifacts_mib);
        if count >= most || bytes > u64::from(mib) << 20 {
            return Err(Error::TooLarge(format!("a run keeps at most {most} files and {mib} MiB")));
        }
        job.service
            .outlast(|| job.service.charge_storage(&job.tenant, job.id, bytes + source))
            .await?;

        let (partial, whole) =
            (job.dir.join(SCRATCH).join("artifact"), job.dir.join(ARTIFACTS).join(&id));
        let download = job.service.download(lane.target(path, step.user.clone()), FileOp::Read);
        let mut chunks = pin!(download.await?.into_stream());
        let mut file = tokio::fs::File::create(&partial).await.context("cannot store it")?;
        let (mut hash, mut size_bytes) = (digest::Context::new(&digest::SHA256), 0);
        while size_bytes < size
            && let Some(mut chunk) = chunks.try_next().await?
        {
            chunk.truncate((size - size_bytes) as usize);
            size_bytes += chunk.len() as u64;
            hash.update(&chunk);
            file.write_all(&chunk).await.context("cannot store it")?;
        }
        file.flush().await.context("cannot store it")?;
        file.sync_data().await.context("cannot store it")?;
        std::fs::rename(&partial, &whole).context("cannot store it")?;
        let (step, sha256) = (step.name.clone(), hex::encode(hash.finish()));
        let artifact = RunArtifact { id, name: name.clone(), step, cell, size_bytes, sha256 };
        job.edit(|record| {
            record.artifacts.retain(|other| other.id != artifact.id);
            record.artifacts.push(artifact);
        });
        if path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("xml")) {
            match summarise(whole, size_bytes).await {
                Ok(Some(tests)) => junit::merge(self.tests.get_or_insert_default(), tests),
                Ok(None) => {}
                Err(cause) => lane.note(format!("{name} is not read as a test report: {cause}")),
            }
        }
        Ok(())
    }

    /// Passes on only the errors that say that the sandbox is gone.
    fn or_omit<T>(&mut self, path: &Path, outcome: Result<T>) -> Result<Option<T>> {
        use Error::{Detained, Ended, GuestMisbehaved, Interrupted};
        match outcome {
            Ok(value) => Ok(Some(value)),
            Err(gone @ (Detained(_) | Ended(_) | GuestMisbehaved | Interrupted)) => Err(gone),
            Err(error) => {
                self.omit(path, &error.to_string());
                Ok(None)
            }
        }
    }

    fn omit(&mut self, path: &Path, why: &str) {
        self.omitted += 1;
        if self.omitted <= NOTES {
            self.lane.note(format!("./{} is not kept: {why}", safe_name(path)));
        }
    }
}

async fn summarise(file: PathBuf, size: u64) -> Result<Option<TestSummary>, String> {
    if size > limits::RUN_REPORT_BYTES {
        return Err(format!("it is larger than {} bytes", limits::RUN_REPORT_BYTES));
    }
    let read = move || {
        let bytes = std::fs::read(file).map_err(|error| error.to_string())?;
        junit::summarise(&String::from_utf8_lossy(&bytes))
    };
    tokio::task::spawn_blocking(read).await.map_err(|error| error.to_string())?
}

/// Only the last part of what the guest says is used, and that is never `..`.
fn child(directory: &Path, entry: &FileInfo) -> Option<PathBuf> {
    Some(directory.join(GuestPath::from(entry.encoded_path.clone()).as_path().file_name()?))
}

/// Percent-encodes what could harm a terminal, or a client that saves the file under this name.
/// Different paths get different names.
fn safe_name(path: &Path) -> String {
    let encode = |bytes: &[u8]| bytes.iter().map(|byte| format!("%{byte:02X}")).collect::<String>();
    let part = |part: &OsStr| {
        let (mut name, mut bytes) = (String::new(), part.as_bytes());
        if bytes.eq_ignore_ascii_case(b".git") || bytes.starts_with(b"-") {
            (name, bytes) = (encode(&bytes[..1]), &bytes[1..]);
        }
        for chunk in bytes.utf8_chunks() {
            for c in chunk.valid().chars() {
                if c.is_alphanumeric() || " ._-+=,@()[]".contains(c) {
                    name.push(c);
                } else {
                    name += &encode(c.encode_utf8(&mut [0; 4]).as_bytes());
                }
            }
            name += &encode(chunk.invalid());
        }
        name
    };
    path.iter().map(part).collect::<Vec<_>>().join("/")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_safe_to_print_and_to_save() {
        for (path, name) in [
            (&b"out/r\xc3\xa9sum\xc3\xa9 (1).xml"[..], "out/résumé (1).xml"),
            (b"a\x1b[2J\n\xff%", "a%1B[2J%0A%FF%25"),
            (b"..\\c:", "..%5Cc%3A"),
            (b"x/.GIT/config", "x/%2EGIT/config"),
            (b"-rf", "%2Drf"),
        ] {
            assert_eq!(safe_name(Path::new(OsStr::from_bytes(path))), name);
        }
    }
}
