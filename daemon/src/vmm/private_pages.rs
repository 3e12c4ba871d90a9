//! Saves the pages that a process has changed in its private mapping of a file.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::FileExt;

use anyhow::{Context, ensure};

use crate::snapshot::sparse::PAGE;

// The bits of an entry in `/proc/PID/pagemap`.
const PRESENT: u64 = 1 << 63;
const SWAPPED: u64 = 1 << 62;
const FILE_BACKED: u64 = 1 << 61;
const BATCH_PAGES: u64 = 512;

/// Writes the changed pages of the mapped file `name`, or with `whole` all of them, to the same
/// offsets of `to`, which has the file's length.
pub fn save(
    [maps, pagemap, memory]: [File; 3],
    name: &str,
    to: &File,
    whole: bool,
) -> anyhow::Result<()> {
    let mut text = String::new();
    maps.take(4 << 20).read_to_string(&mut text)?;
    let length = to.metadata()?.len();
    let mut covered = 0;
    let mut buffer = vec![0; (BATCH_PAGES * PAGE) as usize];
    for (start, end, offset) in text.lines().filter_map(|line| mapping(line, name)) {
        ensure!(
            offset == covered && end - start <= length - covered,
            "the mapping has an odd layout"
        );
        covered += end - start;
        for batch in (start..end).step_by(buffer.len()) {
            let mut entries = vec![0; BATCH_PAGES.min((end - batch) / PAGE) as usize * 8];
            pagemap
                .read_exact_at(&mut entries, batch / PAGE * 8)
                .context("cannot read the page map")?;
            let entries = entries.as_chunks().0.iter().map(|&entry| u64::from_ne_bytes(entry));
            let changed: Vec<_> = entries.map(|entry| whole || is_private(entry)).collect();
            let mut address = batch;
            for run in changed.chunk_by(|a, b| a == b) {
                let bytes = &mut buffer[..run.len() * PAGE as usize];
                if run[0] {
                    memory.read_exact_at(bytes, address)?;
                    to.write_all_at(bytes, offset + (address - start))?;
                }
                address += bytes.len() as u64;
            }
        }
    }
    ensure!(covered == length, "{covered} of {length} bytes are mapped");
    Ok(())
}

fn is_private(entry: u64) -> bool {
    entry & (PRESENT | SWAPPED) != 0 && entry & FILE_BACKED == 0
}

/// The start, end and file offset in a line of `/proc/PID/maps`, if it maps the file `name`.
fn mapping(line: &str, name: &str) -> Option<(u64, u64, u64)> {
    line.strip_suffix(name)?.strip_suffix('/')?;
    let mut fields = line.split_whitespace();
    let (start, end) = fields.next()?.split_once('-')?;
    let hex = |text| u64::from_str_radix(text, 16).ok();
    Some((hex(start)?, hex(end)?, hex(fields.nth(1)?)?))
}
