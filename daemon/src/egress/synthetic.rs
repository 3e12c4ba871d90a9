//! The addresses that stand for names inside one sandbox.
//!
//! A name's position in the record is its address. A name is on disk before its address is given out,
//! and never moves: a guest may remember an address through a pause, a fork or a daemon restart.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::net::Ipv4Addr;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use super::name::Name;

pub const MAX_NAMES: usize = 4096;
const FIRST: u32 = Ipv4Addr::new(198, 19, 0, 1).to_bits();
const HEADER: &str = "blastwall-names 1";

pub struct Names {
    path: PathBuf,
    /// Where the last whole line ends. What follows is a torn write, and is written over.
    length: u64,
    names: Vec<Name>,
    positions: HashMap<Name, usize>,
}

impl Names {
    pub fn open(path: PathBuf, inherited: &[String]) -> io::Result<Names> {
        let mut record = Names { path, length: 0, names: Vec::new(), positions: HashMap::new() };
        record.load().map_err(|error| record.explain(error))?;
        // The guest already knows the inherited addresses, so they cannot wait for a lookup.
        if record.length == 0 && !inherited.is_empty() {
            record.rewrite(inherited, false).map_err(|error| record.explain(error))?;
        }
        Ok(record)
    }

    pub fn replace(&mut self, names: &[String]) -> io::Result<()> {
        self.rewrite(names, true).map_err(|error| self.explain(error))
    }

    pub fn list(&self) -> Vec<String> {
        self.names.iter().map(Name::to_string).collect()
    }

    pub fn name_at(&self, address: Ipv4Addr) -> Option<Name> {
        self.names.get(address.to_bits().checked_sub(FIRST)? as usize).cloned()
    }

    /// The address of `name`, or `None` if it is new and the record is full.
    pub fn address_of(&mut self, name: &Name) -> io::Result<Option<Ipv4Addr>> {
        let position = match self.positions.get(name) {
            Some(position) => *position,
            None if self.names.len() >= MAX_NAMES => return Ok(None),
            None => self.append(name).map_err(|error| self.explain(error))?,
        };
        Ok(Some(Ipv4Addr::from_bits(FIRST + position as u32)))
    }

    fn load(&mut self) -> io::Result<()> {
        let bytes = match fs::read(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
            other => other?,
        };
        let whole = bytes.iter().rposition(|byte| *byte == b'\n').map_or(0, |end| end + 1);
        let text = String::from_utf8_lossy(&bytes[..whole]);
        let mut lines = text.lines();
        if lines.next().is_some_and(|header| header != HEADER) {
            return Err(invalid(format!("it does not start with {HEADER:?}")));
        }
        self.adopt(parse(lines)?, whole);
        Ok(())
    }

    fn append(&mut self, name: &Name) -> io::Result<usize> {
        let line = if self.length == 0 {
            fs::create_dir_all(self.directory())?;
            format!("{HEADER}\n{name}\n")
        } else {
            format!("{name}\n")
        };
        let mut options = File::options();
        let file = options.write(true).create(self.length == 0).truncate(false).open(&self.path)?;
        file.write_all_at(line.as_bytes(), self.length)?;
        self.length += line.len() as u64;
        self.positions.insert(name.clone(), self.names.len());
        self.names.push(name.clone());
        Ok(self.names.len() - 1)
    }

    fn rewrite(&mut self, names: &[String], flush: bool) -> io::Result<()> {
        let names = parse(names.iter().map(String::as_str))?;
        let lines = [HEADER].into_iter().chain(names.iter().map(Name::as_str));
        let text: String = lines.flat_map(|line| [line, "\n"]).collect();
        fs::create_dir_all(self.directory())?;
        let mut file = tempfile::NamedTempFile::new_in(self.directory())?;
        file.write_all(text.as_bytes())?;
        if flush {
            file.as_file().sync_all()?;
        }
        file.persist(&self.path)?;
        self.adopt(names, text.len());
        Ok(())
    }

    fn adopt(&mut self, names: Vec<Name>, length: usize) {
        self.positions = names.iter().cloned().zip(0..).collect();
        self.names = names;
        self.length = length as u64;
    }

    fn directory(&self) -> &Path {
        self.path.parent().unwrap_or(Path::new("."))
    }

    fn explain(&self, error: io::Error) -> io::Error {
        io::Error::new(error.kind(), format!("record of names {}: {error}", self.path.display()))
    }
}

fn parse<'a>(lines: impl Iterator<Item = &'a str>) -> io::Result<Vec<Name>> {
    let name = |line| Name::parse(line).map_err(|error| invalid(format!("{line:?}: {error}")));
    let names = lines.map(name).collect::<io::Result<Vec<_>>>()?;
    if names.len() > MAX_NAMES {
        return Err(invalid(format!("it has more than {MAX_NAMES} names")));
    }
    Ok(names)
}

fn invalid(cause: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, cause)
}
