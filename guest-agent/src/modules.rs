//! Loads the modules that the kernel asks for.
//!
//! Under a container engine the host does that, so images bring no `modprobe`, or one that cannot
//! read these modules. The kernel runs the agent's own binary in its place.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use rustix::io::Errno;

pub const DIRECTORY: &str = "/run/blastwall/modules";

/// The binary has no other path once the root has changed.
const LOADER: &str = "/proc/1/exe";
const MODULE_INIT_COMPRESSED_FILE: i32 = 4;

pub fn become_loader() -> io::Result<()> {
    fs::write("/proc/sys/kernel/modprobe", LOADER)
}

/// The module's name or alias, if the kernel started this process as its loader.
pub fn requested() -> Option<String> {
    let words: Vec<_> = std::env::args_os().collect();
    match &words[..] {
        [program, quiet, end, name] if program == LOADER && quiet == "-q" && end == "--" => {
            name.to_str().map(str::to_owned)
        }
        _ => None,
    }
}

pub fn load(name: &str) -> io::Result<()> {
    let index = |file| fs::read_to_string(Path::new(DIRECTORY).join(file));
    let (dependencies, aliases) = (index("modules.dep")?, index("modules.alias")?);
    // An alias may name several, of which some need a CPU feature that is missing.
    let mut outcome = Err(io::ErrorKind::NotFound.into());
    for files in choices(name, &dependencies, &aliases) {
        outcome = files.into_iter().try_for_each(insert).or(outcome);
    }
    outcome
}

fn insert(file: &str) -> io::Result<()> {
    let flags = if file.ends_with(".ko") { 0 } else { MODULE_INIT_COMPRESSED_FILE };
    match rustix::system::finit_module(File::open(Path::new(DIRECTORY).join(file))?, c"", flags) {
        Ok(()) | Err(Errno::EXIST) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

/// For each module that `name` stands for, the files to load, in order.
fn choices<'a>(name: &str, dependencies: &'a str, aliases: &str) -> Vec<Vec<&'a str>> {
    let files = |module: &str| {
        dependencies.lines().find_map(|line| {
            let (file, needed) = line.split_once(':')?;
            let stem = file.rsplit('/').next()?.split('.').next()?;
            same(stem, module).then(|| needed.split_whitespace().rev().chain([file]).collect())
        })
    };
    if let Some(files) = files(name) {
        return vec![files];
    }
    let aliased = aliases.lines().filter_map(|line| line.strip_prefix("alias ")?.split_once(' '));
    // Only the aliases of hardware have wildcards elsewhere, and the kernel asks for none of those.
    let matching = aliased.filter(|(alias, _)| match alias.strip_suffix('*') {
        Some(prefix) => name.get(..prefix.len()).is_some_and(|start| same(start, prefix)),
        None => same(alias, name),
    });
    matching.filter_map(|(_, module)| files(module)).collect()
}

fn same(one: &str, other: &str) -> bool {
    let fold = |byte| if byte == b'-' { b'_' } else { byte };
    one.bytes().map(fold).eq(other.bytes().map(fold))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_module_follows_what_it_depends_on() {
        let dependencies = "net/br-nf.ko.xz: net/stp.ko.xz net/llc.ko.xz\nblock/loop.ko:\n";
        let aliases = "# made by depmod\nalias rtnl-link-br br_nf\nalias block-major-7-* loop\n";
        let choices = |name| choices(name, dependencies, aliases);
        assert_eq!(choices("br_nf"), [["net/llc.ko.xz", "net/stp.ko.xz", "net/br-nf.ko.xz"]]);
        assert_eq!(choices("rtnl-link-br"), choices("br_nf"));
        assert_eq!(choices("block-major-7-0"), [["block/loop.ko"]]);
        assert!(choices("block-major-70-0").is_empty() && choices("../loop").is_empty());
    }
}
