//! What a `COPY` or an `ADD` takes from the context, as tar streams. Everything here blocks.

use std::collections::HashMap;
use std::ffi::OsString;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;

use super::context::{Content, Item};
use super::{Context, Member, TarWriter, Times, Wildcard};
use crate::error::{quote, stop_if};
use crate::layer::{Expansion, Slice};
use crate::{Error, Limits, Result, tarball};

const MAX_MATCHES: usize = 10_000;

/// One file or directory that a source names.
#[derive(Clone, Debug)]
pub struct Selection {
    /// Its last component, before any link was followed.
    pub name: OsString,
    pub is_directory: bool,
    /// Of its files, each counted once.
    pub bytes: u64,
    path: PathBuf,
}

impl Context {
    /// A pattern may match nothing, but a plain path must exist.
    pub fn select(&self, source: &str, cancel: &AtomicBool) -> Result<Vec<Selection>> {
        let mut found = vec![(OsString::new(), PathBuf::new())];
        for part in source.split('/').filter(|part| !part.is_empty()) {
            let pattern = Wildcard::occurs_in(part).then(|| Wildcard::for_name(part));
            let pattern = pattern.transpose().map_err(Error::BadImage)?;
            let mut next = Vec::new();
            for (_, directory) in &found {
                stop_if(cancel)?;
                let names = match &pattern {
                    None => vec![part.into()],
                    Some(pattern) => {
                        let children = self.below(directory).map(|(name, _)| name);
                        let children = children.filter(|name| name.components().count() == 1);
                        children.filter(|name| pattern.matches(name)).map(OsString::from).collect()
                    }
                };
                let reach =
                    |name: OsString| Some((name.clone(), self.resolve(&directory.join(name))?));
                next.extend(names.into_iter().filter_map(reach));
                if next.len() > MAX_MATCHES {
                    let problem = format!("{} matches over {MAX_MATCHES} paths", quote(source));
                    return Err(Error::TooLarge(problem));
                }
            }
            found = next;
        }
        if found.is_empty() && !Wildcard::occurs_in(source) {
            let problem = "is not in the context, or .dockerignore excludes it";
            return Err(Error::NotFound(format!("{} {problem}", quote(source))));
        }
        let describe = |(name, path): (OsString, PathBuf)| {
            stop_if(cancel)?;
            let files = self.below(&path).filter_map(|(_, item)| match item.content {
                Content::File { offset, size } => Some((offset, size)),
                _ => None,
            });
            let bytes = files.collect::<HashMap<_, _>>().values().sum();
            Ok(Selection { name, is_directory: self.items[&path].is_directory(), bytes, path })
        };
        found.into_iter().map(describe).collect()
    }

    /// `top` and all in it, by names relative to it.
    fn below<'a>(&'a self, top: &'a Path) -> impl Iterator<Item = (&'a Path, &'a Item)> {
        let following = self.items.range(top.to_owned()..);
        following.map_while(move |(path, item)| Some((path.strip_prefix(top).ok()?, item)))
    }

    /// A file under its name, or a directory as `.` with its contents.
    pub fn write(&self, selection: &Selection, times: Times, sink: impl Write) -> Result<()> {
        let mut tar = TarWriter::new(sink);
        let mut first_names = HashMap::new();
        for (name, item) in self.below(&selection.path) {
            let name = match name.as_os_str().is_empty() {
                false => name,
                true if selection.is_directory => Path::new("."),
                true => Path::new(&selection.name),
            };
            let mut data;
            let member = match &item.content {
                Content::Directory => Member::Directory,
                Content::Symlink(target) => Member::Symlink(target),
                &Content::File { offset, size } => match *first_names.entry(offset).or_insert(name)
                {
                    first if first != name => Member::HardLink(first),
                    _ => {
                        data = self.archive.part(offset, size)?;
                        Member::File { size, contents: &mut data }
                    }
                },
            };
            tar.add(name, item.mode, if times == Times::Kept { item.mtime } else { 0 }, member)?;
        }
        Ok(tar.finish().map(drop)?)
    }

    fn contents(&self, selection: &Selection) -> Result<Option<Slice>> {
        match self.items[&selection.path].content {
            Content::File { offset, size } => self.archive.part(offset, size).map(Some),
            _ => Ok(None),
        }
    }

    /// Whether `ADD` extracts it. That goes by its contents, not by its name.
    pub fn is_archive(&self, selection: &Selection, cancel: &AtomicBool) -> Result<bool> {
        let Some(contents) = self.contents(selection)? else { return Ok(false) };
        let limits = Limits::default();
        let within = |error: Error| error.within(&quote(selection.name.as_encoded_bytes()));
        let expansion = Expansion::new(&contents, &limits, cancel).map_err(within)?;
        Ok(matches!(tarball::next_entry(&mut expansion.take(4 << 20)), Ok(Some(_))))
    }

    /// An archive, decompressed.
    pub fn write_archive(
        &self,
        selection: &Selection,
        limits: &Limits,
        cancel: &AtomicBool,
        mut sink: impl Write,
    ) -> Result<()> {
        let Some(contents) = self.contents(selection)? else { return Ok(()) };
        let pass = |bytes: &[u8]| sink.write_all(bytes).map_err(Error::Io);
        Expansion::new(&contents, limits, cancel)?.pour(u64::MAX, pass)?;
        Ok(sink.flush()?)
    }
}
