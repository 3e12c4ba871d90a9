//! Bounds the output that is kept of a sandbox's exited processes. The oldest goes first, and its
//! readers get a gap in its place.

use std::collections::VecDeque;
use std::path::Path;
use std::{fs, io};

use super::log;
use crate::id::Id;
use crate::limits;

/// A directory and a file take this much of the disk, however little they hold.
const LEAST_BYTES: u64 = 8192;

#[derive(Default)]
pub struct Retention {
    oldest_first: VecDeque<(Id, u64)>,
    bytes: u64,
}

impl Retention {
    /// Counts what an earlier daemon kept, less the output of these running processes.
    pub fn load(sandbox_dir: &Path, running: &[Id]) -> io::Result<Self> {
        let (mut retention, mut kept) = (Self::default(), Vec::new());
        let entries = match fs::read_dir(log::root(sandbox_dir)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(retention),
            entries => entries?,
        };
        for entry in entries {
            let entry = entry?;
            let id = entry.file_name().to_str().and_then(|name| name.parse::<Id>().ok());
            if let Some(id) = id.filter(|id| !running.contains(id)) {
                let sizes = fs::read_dir(entry.path())?.map(|file| Ok(file?.metadata()?.len()));
                kept.push((id, sizes.sum::<io::Result<u64>>()?));
            }
        }
        kept.sort();
        kept.into_iter().for_each(|(id, bytes)| retention.count(id, bytes));
        Ok(retention)
    }

    fn count(&mut self, process: Id, bytes: u64) {
        if bytes > 0 {
            self.oldest_first.push_back((process, bytes.max(LEAST_BYTES)));
            self.bytes += bytes.max(LEAST_BYTES);
        }
    }

    /// Gives the processes whose output must go to make room for this one's.
    pub fn exited(&mut self, process: Id, bytes: u64) -> Vec<Id> {
        self.count(process, bytes);
        let mut spent = Vec::new();
        while self.bytes > limits::SANDBOX_OUTPUT_BYTES
            && let Some((oldest, bytes)) = self.oldest_first.pop_front()
        {
            self.bytes -= bytes;
            spent.push(oldest);
        }
        spent
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_output_goes_also_after_a_restart() {
        let (dir, half) = (tempfile::tempdir().unwrap(), limits::SANDBOX_OUTPUT_BYTES / 2);
        let [first, second, running] = [(); 3].map(|()| Id::generate());
        for id in [first, second, running] {
            let output = log::directory(dir.path(), id);
            fs::create_dir_all(&output).unwrap();
            fs::File::create(output.join("stdout.0")).unwrap().set_len(half).unwrap();
        }
        let mut retention = Retention::load(dir.path(), &[running]).unwrap();
        assert_eq!(retention.exited(Id::generate(), 0), []);
        assert_eq!(retention.exited(Id::generate(), 1), [first]);
        assert_eq!(retention.exited(running, half), [second]);
    }
}
