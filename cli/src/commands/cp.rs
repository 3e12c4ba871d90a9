//! `blastwall cp`. Where a copy lands follows from the arguments alone, never from a name that
//! the guest reports.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use blastwall_protocol::rest::FileType;

use crate::connection::Connection;
use crate::failure::hinted;
use crate::signals::{Signals, exit_code};
use crate::transfer::Files;

const HELP: &str = "\
Examples:
  blastwall cp data.csv ID:            into the user's home
  blastwall cp src/. ID:project        a directory's contents
  blastwall cp ID:project/dist .       makes ./dist
  blastwall cp ID:report.json - | jq .

As with `cp -r`, a copy goes inside DEST if that is a directory, and otherwise becomes DEST.
Write a local name that holds a colon as ./NAME.";

#[derive(clap::Args)]
#[command(after_help = HELP)]
pub struct Args {
    /// A local path, ID:PATH, or - for standard input
    #[arg(value_name = "SRC")]
    source: OsString,
    /// A local path, ID:PATH, or - for standard output
    #[arg(value_name = "DEST")]
    destination: OsString,
    /// User to read or write as in the sandbox [default: the template's]
    #[arg(short, long, value_name = "NAME")]
    user: Option<String>,
    #[command(flatten)]
    connection: Connection,
}

pub async fn main(args: Args) -> Result<u8> {
    let (id, source, destination, inward) = match (split(&args.source), split(&args.destination)) {
        ((None, source), (Some(id), destination)) => (id, source, destination, true),
        ((Some(id), source), (None, destination)) => (id, source, destination, false),
        _ => {
            return Err(hinted(
                "exactly one of SRC and DEST must be in a sandbox",
                "write that one as ID:PATH, and a local name that holds a colon as ./NAME",
            ));
        }
    };
    let client = args.connection.client().await?;
    let sandbox = client.resolve(id).await?;
    let files = Files { client: &client, sandbox: &sandbox, user: args.user.as_deref() };
    let copy = async {
        if inward {
            upload(&files, source, destination).await
        } else {
            download(&files, source, destination).await
        }
    };
    match Signals::catch()?.race(copy).await {
        Ok(copied) => {
            copied.map(|()| 0).with_context(|| format!("cannot copy {}", source.display()))
        }
        Err(signal) => Ok(exit_code(signal)),
    }
}

async fn upload(files: &Files<'_>, source: &Path, destination: &Path) -> Result<()> {
    let existing = match files.stat(destination).await {
        Ok((_, info)) => Some(info.kind == FileType::Directory),
        Err(error) if error.status() == Some(404) => None,
        Err(error) => return Err(error.into()),
    };
    if source.as_os_str() == "-" {
        let named = existing != Some(true) && !ends_with(destination, "/");
        ensure!(named, "standard input needs a file name, not a directory");
        return files.upload_stdin(destination).await;
    }
    let is_directory = source.metadata()?.is_dir();
    let target = target(source, is_directory, destination, existing)?;
    if !is_directory {
        return files.upload_file(source, &target).await;
    }
    match (target.parent(), target.file_name()) {
        // As an entry of the archive, a new directory gets its own mode and time too.
        (Some(parent), Some(name)) if files.stat(&target).await.is_err() => {
            files.upload_tree(source, Some(name), &Path::new(".").join(parent)).await
        }
        _ => files.upload_tree(source, None, &target).await,
    }
}

async fn download(files: &Files<'_>, source: &Path, destination: &Path) -> Result<()> {
    let (resolved, info) = files.stat(source).await?;
    let is_directory = info.kind == FileType::Directory;
    if destination.as_os_str() == "-" {
        return files.download_to_stdout(&resolved, is_directory).await;
    }
    let existing = destination.metadata().ok().map(|metadata| metadata.is_dir());
    let target = target(source, is_directory, destination, existing)?;
    if is_directory {
        files.download_tree(&resolved, &info, &target).await
    } else {
        files.download_file(&resolved, &info, &target).await
    }
}

/// The sandbox, if the argument names one, and the path.
pub(super) fn split(argument: &OsStr) -> (Option<&str>, &Path) {
    let bytes = argument.as_bytes();
    if let Some(colon) = bytes.iter().position(|&byte| byte == b':')
        && let Ok(id) = str::from_utf8(&bytes[..colon])
        && !id.contains(['/', '.'])
    {
        // No shell expands a tilde here, and relative paths start at home anyway.
        let path = Path::new(OsStr::from_bytes(&bytes[colon + 1..]));
        let path = path.strip_prefix("~").unwrap_or(path);
        return (Some(id), if path.as_os_str().is_empty() { Path::new(".") } else { path });
    }
    (None, Path::new(argument))
}

/// `existing` says whether the destination is a directory, if there is one.
fn target(
    source: &Path,
    is_directory: bool,
    destination: &Path,
    existing: Option<bool>,
) -> Result<PathBuf> {
    let name = source.file_name().filter(|_| !ends_with(source, "/.") && !ends_with(source, "/./"));
    let inside = name.map_or_else(|| destination.to_owned(), |name| destination.join(name));
    match (existing, is_directory) {
        (Some(true), _) => Ok(inside),
        (Some(false), true) => bail!("{} exists and is not a directory", destination.display()),
        (None, false) if ends_with(destination, "/") => Ok(inside),
        _ => Ok(destination.to_owned()),
    }
}

/// `Path` itself overlooks a trailing slash or dot.
fn ends_with(path: &Path, suffix: &str) -> bool {
    path.as_os_str().as_bytes().ends_with(suffix.as_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn arguments() {
        for (argument, id, path) in [
            ("ab:/x:y", Some("ab"), "/x:y"),
            ("ab:", Some("ab"), "."),
            ("ab:~/x", Some("ab"), "x"),
            ("./ab:x", None, "./ab:x"),
            ("-", None, "-"),
        ] {
            assert_eq!(split(OsStr::new(argument)), (id, Path::new(path)));
        }
    }

    #[test]
    fn targets_follow_cp() {
        for (source, is_directory, destination, existing, expected) in [
            ("a/f", false, "d", Some(true), Some("d/f")),
            ("a/f", false, "d", Some(false), Some("d")),
            ("a/f", false, "d/", None, Some("d/f")),
            ("a/s/", true, "d", Some(true), Some("d/s")),
            ("a/s/.", true, "d", Some(true), Some("d")),
            ("..", true, "d", Some(true), Some("d")),
            ("a/s", true, "d", None, Some("d")),
            ("a/s", true, "d", Some(false), None),
        ] {
            let found = target(Path::new(source), is_directory, Path::new(destination), existing);
            assert_eq!(found.ok(), expected.map(PathBuf::from), "{source} to {destination}");
        }
    }
}
