//! `blastwall files`.

use std::ffi::{OsStr, OsString};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use blastwall_protocol::rest::{FileInfo, FileType, MakeDirectory, MoveFile};
use reqwest::Method;

use super::cp::split;
use super::watch::watch;
use crate::client::decode;
use crate::connection::Connection;
use crate::console::{self, wire_name};
use crate::failure::hinted;
use crate::transfer::Files;

#[derive(clap::Args)]
#[command(after_help = "A relative PATH starts in the user's home.")]
pub struct Args {
    #[command(subcommand)]
    verb: Verb,
}

#[derive(clap::Subcommand)]
enum Verb {
    /// List a directory
    #[command(visible_alias = "list")]
    Ls(Place),
    /// Describe a file, a directory or a link
    Stat(Place),
    /// Make a directory and its parents
    Mkdir {
        /// Permissions in octal [default: 0755]
        #[arg(short, long)]
        mode: Option<String>,
        #[command(flatten)]
        place: Place,
    },
    /// Move or rename within a sandbox
    Mv {
        #[command(flatten)]
        place: Place,
        /// The new name, or a directory to move into; its ID: may be left out
        #[arg(value_name = "DEST", help_heading = None)]
        destination: OsString,
    },
    /// Remove a file, a link or an empty directory
    Rm {
        /// Remove a directory with all that it holds
        #[arg(short, long)]
        recursive: bool,
        #[command(flatten)]
        place: Place,
    },
    /// Print a directory's changes as they happen
    Watch {
        /// Include the directories below it
        #[arg(short, long)]
        recursive: bool,
        #[command(flatten)]
        place: Place,
    },
}

#[derive(clap::Args)]
struct Place {
    /// A sandbox and a path in it
    #[arg(value_name = "ID:PATH")]
    path: OsString,
    /// User whose rights apply [default: the template's]
    #[arg(short, long, value_name = "NAME")]
    user: Option<String>,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connection: Connection,
}

pub async fn main(Args { verb }: Args) -> Result<u8> {
    let (Verb::Ls(place)
    | Verb::Stat(place)
    | Verb::Mkdir { place, .. }
    | Verb::Mv { place, .. }
    | Verb::Rm { place, .. }
    | Verb::Watch { place, .. }) = &verb;
    let (Some(id), path) = split(&place.path) else {
        let message = format!("`{}` names no sandbox", place.path.display());
        return Err(hinted(message, "write it as ID:PATH, or ID: for the user's home"));
    };
    let client = place.connection.client().await?;
    let sandbox = client.resolve(id).await?;
    let files = Files { client: &client, sandbox: &sandbox, user: place.user.as_deref() };
    let changed = |entry: FileInfo| if place.json { console::print_json(&entry) } else { Ok(()) };
    match &verb {
        Verb::Ls(_) => list(&files, path, place.json).await?,
        Verb::Stat(_) => describe(files.entry(path).await?, place.json)?,
        Verb::Mkdir { mode, .. } => {
            let (path, mode, user) = (text(path)?, mode.clone(), place.user.clone());
            let route = format!("sandboxes/{sandbox}/files/mkdir");
            changed(client.post(&route, &MakeDirectory { path, mode, user }).await?)?;
        }
        Verb::Mv { destination, .. } => changed(rename(&files, path, destination).await?)?,
        Verb::Rm { recursive, .. } => {
            // An empty variable after the colon must not cost the whole home.
            ensure!(
                path.file_name().is_some(),
                "name what to remove: `{}` is too wide",
                path.display()
            );
            let route = format!("{}&recursive={recursive}", files.route("files", path));
            client.once(client.request(Method::DELETE, &route)).await?;
        }
        Verb::Watch { recursive, .. } => watch(&files, path, *recursive, place.json).await?,
    }
    Ok(0)
}

fn text(path: &Path) -> Result<String> {
    let text = path.to_str().map(String::from);
    text.with_context(|| format!("{} is not UTF-8, which this command needs", path.display()))
}

async fn list(files: &Files<'_>, path: &Path, json: bool) -> Result<()> {
    let entries = match files.stat(path).await? {
        (directory, FileInfo { kind: FileType::Directory, .. }) => {
            files
                .client
                .collect(&files.route("files/list", &directory), usize::MAX, |_| true)
                .await?
        }
        _ => vec![files.entry(path).await?],
    };
    if json {
        return console::print_json(&entries);
    }
    let header = ["TYPE", "MODE", "OWNER", "GROUP", "SIZE", "MODIFIED", "NAME"];
    let rows = entries.into_iter().map(|entry| {
        let target = entry.link_target.map(|target| format!(" -> {target}")).unwrap_or_default();
        [
            wire_name(entry.kind),
            entry.mode,
            entry.owner,
            entry.group,
            entry.size_bytes.to_string(),
            console::time(entry.modified_at),
            entry.name + &target,
        ]
    });
    console::print_table(&[header.map(String::from)].into_iter().chain(rows).collect::<Vec<_>>())
}

fn describe(entry: FileInfo, json: bool) -> Result<()> {
    if json {
        return console::print_json(&entry);
    }
    console::print_fields([
        ("Path", entry.path),
        ("Type", wire_name(entry.kind)),
        ("Target", entry.link_target.unwrap_or_default()),
        ("Size", entry.size_bytes.to_string()),
        ("Mode", entry.mode),
        ("Owner", entry.owner),
        ("Group", entry.group),
        ("Modified", console::time(entry.modified_at)),
    ])
}

async fn rename(files: &Files<'_>, from: &Path, destination: &OsStr) -> Result<FileInfo> {
    let (client, (other, to)) = (files.client, split(destination));
    if let Some(other) = other
        && client.resolve(other).await? != files.sandbox
    {
        return Err(hinted(
            "both paths must be in one sandbox",
            "`blastwall cp` copies out and in",
        ));
    }
    let to = match (files.stat(to).await, from.file_name()) {
        (Ok((_, FileInfo { kind: FileType::Directory, .. })), Some(name)) => to.join(name),
        (Err(error), _) if error.status() != Some(404) => return Err(error.into()),
        _ => to.to_owned(),
    };
    let body = MoveFile { from: text(from)?, to: text(&to)?, user: files.user.map(String::from) };
    let request = client.request(Method::POST, &format!("sandboxes/{}/files/move", files.sandbox));
    Ok(decode(client.once(request.json(&body)).await?).await?)
}
