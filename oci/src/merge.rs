//! Layers become one EROFS image in two passes. The first verifies them and builds the tree, and
//! nothing is written until it has passed. The second copies the files that are left.

use std::fs::{self, File};
use std::path::Path;
use std::sync::atomic::AtomicBool;

use crate::digest::Hasher;
use crate::erofs::{Plan, Reader, Writer};
use crate::error::stop_if;
use crate::layer::{Expansion, Slice};
use crate::tarball::{next_entry, padding};
use crate::tree::{Changes, Content, NodeId, Source, Tree};
use crate::{Digest, Error, Layer, Limits, Result};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Merged {
    /// A multiple of 4096.
    pub size: u64,
    /// In hex. The same inputs always give the same image.
    pub sha256: String,
    /// The names in the image.
    pub entries: u64,
}

/// Writes `layers`, lowest first, over the EROFS image `bottom` or over nothing. Blocks.
///
/// `output` is synced on success and removed on failure.
pub fn merge(
    bottom: Option<&Path>,
    layers: &[Layer],
    output: &Path,
    limits: &Limits,
    cancel: &AtomicBool,
) -> Result<Merged> {
    let merged = Merge { layers, limits, cancel }.run(bottom, output);
    if merged.is_err() {
        // It may not exist yet, and the first error is the one to report.
        let _ = fs::remove_file(output);
    }
    merged
}

struct Merge<'a> {
    layers: &'a [Layer],
    limits: &'a Limits,
    cancel: &'a AtomicBool,
}

impl Merge<'_> {
    fn run(&self, bottom: Option<&Path>, output: &Path) -> Result<Merged> {
        self.limits.admit_layer_count(self.layers.len())?;
        let in_bottom = |error: Error| error.within("the parent image");
        let bottom = bottom.map(Reader::open).transpose().map_err(in_bottom)?;
        let mut tree = match &bottom {
            Some(bottom) => bottom.load(self.limits, self.cancel).map_err(in_bottom)?,
            None => Tree::new(self.limits),
        };
        let mut spent = 0;
        for index in 0..self.layers.len() {
            let name = format!("layer {} of {}", index + 1, self.layers.len());
            spent +=
                self.apply(&mut tree, index, spent, &name).map_err(|error| error.within(&name))?;
        }

        let plan = Plan::new(&tree, self.limits)?;
        let file =
            File::options().read(true).write(true).create(true).truncate(true).open(output)?;
        let writer = Writer::begin(&file, &plan, self.cancel)?;
        for files in plan.files().chunk_by(|(_, one), (_, other)| one.source == other.source) {
            match (files[0].1.source, &bottom) {
                (Source::Layer(index), _) => self.copy_from_layer(index, files, &writer)?,
                (Source::Bottom, Some(bottom)) => self.copy_from(&bottom.image, files, &writer)?,
                (Source::Bottom, None) => unreachable!("only a bottom image yields such files"),
            }
        }
        let digest = Hasher::sha256().consume(&file, || stop_if(self.cancel))?;
        file.sync_all()?;
        Ok(Merged { size: plan.size, sha256: digest.hex().into(), entries: plan.entries })
    }

    /// Gives the layer's decompressed size.
    fn apply(&self, tree: &mut Tree, index: usize, spent: u64, name: &str) -> Result<u64> {
        let layer = &self.layers[index];
        let mut input = Expansion::new(&layer.stored, self.limits, self.cancel)?
            .metered(spent, layer.diff_id.as_ref().map(Digest::hasher));
        let mut changes = Changes::default();
        while let Some(entry) = next_entry(&mut input)? {
            let stored = entry.stored;
            input.admit(stored)?;
            changes.note(tree, entry, Source::Layer(index), input.position())?;
            // Some tools leave out the last file's padding.
            if input.skip(stored.saturating_add(padding(stored)))? < stored {
                return Err(Error::cut_short());
            }
        }
        input.skip(u64::MAX)?;
        let size = input.position();
        if let Some((expected, found)) = layer.diff_id.as_ref().zip(input.into_digest()) {
            expected.confirm(&found, &format!("the content (diff_id) of {name}"))?;
        }
        changes.apply(tree, self.cancel)?;
        Ok(size)
    }

    fn copy_from_layer(
        &self,
        index: usize,
        files: &[(NodeId, &Content)],
        writer: &Writer<'_>,
    ) -> Result<()> {
        let mut input = Expansion::new(&self.layers[index].stored, self.limits, self.cancel)?;
        for (id, content) in files {
            for piece in &content.pieces {
                input.skip(piece.from - input.position())?;
                let mut offset = piece.to;
                let copied = input.pour(piece.length, |bytes| {
                    writer.fill(*id, offset, bytes)?;
                    offset += bytes.len() as u64;
                    Ok(())
                })?;
                if copied < piece.length {
                    return Err(Error::cut_short());
                }
            }
        }
        Ok(())
    }

    fn copy_from(
        &self,
        image: &Slice,
        files: &[(NodeId, &Content)],
        writer: &Writer<'_>,
    ) -> Result<()> {
        const STEP: u64 = 256 << 10;
        for (id, content) in files {
            for piece in &content.pieces {
                for done in (0..piece.length).step_by(STEP as usize) {
                    stop_if(self.cancel)?;
                    let bytes = image.bytes(piece.from + done, STEP.min(piece.length - done))?;
                    writer.fill(*id, piece.to + done, &bytes)?;
                }
            }
        }
        Ok(())
    }
}
