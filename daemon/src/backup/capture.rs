//! Copies `data` as of one moment: that of the database's copy.
//!
//! Blobs never change, but the daemon may delete them. An open file keeps its contents, so all are
//! opened just before that moment and just after it, and then checked against what the copy names.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use anyhow::{Context, bail};
use blastwall_protocol::rest::State;
use serde::{Deserialize, Serialize};

use crate::host::layout::DataDir;
use crate::snapshot::archive::{open_regular, write_end, write_file, write_tree};
use crate::snapshot::{Blob, FLAT};
use crate::store::{DATABASE_FILE, Store};

const ATTEMPTS: u32 = 10;

/// What a backup holds, and what it cannot.
#[derive(Serialize, Deserialize)]
pub struct Contents {
    pub paused_sandboxes: usize,
    /// Their records and output are kept, but not their disks or memory.
    pub running_sandboxes: Vec<String>,
    /// Blobs that the state directory itself lacks, or has with the wrong length.
    pub damaged_blobs: BTreeSet<String>,
}

struct Moment {
    database: File,
    blobs: BTreeMap<OsString, File>,
    contents: Contents,
}

pub fn write(data: &DataDir, node: &str, out: &mut dyn Write) -> anyhow::Result<Contents> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let Moment { database, blobs, contents } = runtime.block_on(settled(data, node))?;
    let relative = |dir: &Path| dir.strip_prefix(&data.0).map(Path::to_owned);
    // Logs grow, so they go first, while they still fit the database.
    for dir in [data.sandboxes(), data.runs(), data.builds()] {
        write_tree(out, &data.0, &relative(&dir)?)?;
    }
    write_file(out, &relative(&data.database())?.join(DATABASE_FILE), &database)?;
    for (name, file) in blobs {
        write_file(out, &relative(&data.blobs())?.join(name), &file)?;
    }
    write_end(out)?;
    Ok(contents)
}

/// A blob that came and went between the two looks is not named by the next copy. One that is
/// missed twice is damaged.
async fn settled(data: &DataDir, node: &str) -> anyhow::Result<Moment> {
    let mut missed = BTreeSet::new();
    for _ in 0..ATTEMPTS {
        let moment = moment(data, node).await?;
        if moment.contents.damaged_blobs.is_subset(&missed) {
            return Ok(moment);
        }
        missed = moment.contents.damaged_blobs;
    }
    bail!("snapshots come and go too quickly to be copied; try again, or drain the daemon first")
}

async fn moment(data: &DataDir, node: &str) -> anyhow::Result<Moment> {
    let scratch = data.database().join("backup");
    // A backup that was killed may have left it.
    fs::remove_dir_all(&scratch).ok();
    fs::create_dir(&scratch).context("cannot make room for the database's copy")?;
    let read = async {
        let mut blobs = open_all(&data.blobs())?;
        let store = Store::copy(&data.database(), &scratch, node).await?;
        blobs.extend(open_all(&data.blobs())?);

        let is_held = |blob: &Blob| {
            let file = blobs.get(&OsString::from(&blob.id));
            file.is_some_and(|file| file.metadata().is_ok_and(|found| found.len() == blob.bytes))
        };
        let manifests = store.manifests().await?;
        let roots = store.template_roots().await?;
        let named = manifests.iter().flat_map(|manifest| manifest.blobs()).map(|(_, blob)| blob);
        let damaged = named.chain(&roots).filter(|blob| !is_held(blob));
        let damaged_blobs = damaged.map(|blob| blob.id.clone()).collect();
        let live = store.live_sandboxes().await?;
        let (paused, running): (Vec<_>, Vec<_>) = live
            .iter()
            .partition(|record| record.state == State::Paused || record.machine.is_none());
        let contents = Contents {
            paused_sandboxes: paused.len(),
            running_sandboxes: running.iter().map(|record| record.id.to_string()).collect(),
            damaged_blobs,
        };
        anyhow::Ok(Moment { database: File::open(scratch.join(DATABASE_FILE))?, blobs, contents })
    };
    let moment = read.await;
    fs::remove_dir_all(&scratch)?;
    moment
}

fn open_all(dir: &Path) -> anyhow::Result<BTreeMap<OsString, File>> {
    let mut files = BTreeMap::new();
    for entry in fs::read_dir(dir)? {
        let entry = entry?;
        if entry.file_name().to_string_lossy().starts_with(FLAT) {
            continue;
        }
        files.extend(open_regular(&entry.path())?.map(|file| (entry.file_name(), file)));
    }
    Ok(files)
}
