//! Describing, listing, making, moving and removing files.

use std::collections::BTreeMap;

use axum::Json;
use axum::http::StatusCode;
use blastwall_protocol::guest::{FailureKind, FileOp};
use blastwall_protocol::rest::{FileInfo, FileType};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Call, place};
use crate::api::extract::Input;
use crate::api::problem::{Problem, Result};
use crate::limits;
use crate::sandbox::{Error, check};

/// Of the extended attributes that are a file's metadata.
pub const METADATA_PREFIX: &str = "e2b.";
/// What a guest can make one listing hold, at this many bytes for each entry that it may have.
const BYTES_PER_ENTRY: usize = 512;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Asked {
    #[serde(alias = "source")]
    path: String,
    destination: String,
    depth: usize,
}

pub fn metadata(info: &FileInfo) -> BTreeMap<&str, &str> {
    let all = info.attributes.iter();
    all.filter_map(|(name, value)| Some((name.strip_prefix(METADATA_PREFIX)?, &**value))).collect()
}

/// A link's type and mode are those of what it leads to.
pub fn show(info: &FileInfo) -> Value {
    let (kind, mode) =
        info.resolved.as_ref().map_or((info.kind, &info.mode), |to| (to.kind, &to.mode));
    let mode = u32::from_str_radix(mode, 8).unwrap_or_default() & 0o777;
    let letter = match info.kind {
        FileType::Directory => 'd',
        FileType::Symlink => 'L',
        FileType::File | FileType::Other => '-',
    };
    let bits = "rwxrwxrwx".chars().zip((0..9).rev());
    let rights = bits.map(|(right, bit)| if mode >> bit & 1 == 1 { right } else { '-' });
    json!({
        "name": info.name,
        "path": info.path,
        "type": match kind {
            FileType::Directory => "FILE_TYPE_DIRECTORY",
            FileType::Symlink => "FILE_TYPE_SYMLINK",
            FileType::File | FileType::Other => "FILE_TYPE_FILE",
        },
        "size": info.size_bytes.min(i64::MAX as u64).to_string(),
        "mode": mode,
        "permissions": std::iter::once(letter).chain(rights).collect::<String>(),
        "owner": info.owner,
        "group": info.group,
        "modifiedTime": info.modified_at,
        "symlinkTarget": info.resolved.as_ref().map(|to| &to.path).or(info.link_target.as_ref()),
        "metadata": metadata(info),
    })
}

impl Call {
    pub(super) async fn stat(&self, path: &str) -> Result<FileInfo, Error> {
        self.api.service.file_entry(self.target(path), FileOp::Stat).await
    }
}

fn is_missing(error: &Error) -> bool {
    matches!(error, Error::Guest(failure) if failure.kind == FailureKind::NotFound)
}

fn entry(info: &FileInfo) -> Json<Value> {
    Json(json!({"entry": show(info)}))
}

pub(super) async fn stat(call: Call, Input(asked, _): Input<Asked>) -> Result<Json<Value>> {
    Ok(entry(&call.stat(&asked.path).await?))
}

/// Depth first and by name, without following links below the directory itself.
pub(super) async fn list(call: Call, Input(asked, _): Input<Asked>) -> Result<Json<Value>> {
    let (mut room, mut bytes) = (limits::LISTED_FILES, limits::LISTED_FILES * BYTES_PER_ENTRY);
    let too_many = || {
        let most = limits::LISTED_FILES;
        Error::TooLarge(format!("a listing may hold {most} entries; lower its depth"))
    };
    let (mut entries, mut waiting) = (Vec::new(), Vec::<(FileInfo, usize)>::new());
    let mut directory = Some((place(&asked.path), 1));
    loop {
        if let Some((path, depth)) = directory.take() {
            let (mut cursor, start) = (None, waiting.len());
            loop {
                let target = crate::sandbox::FileTarget { path: path.clone(), ..call.target("") };
                let page = match call.api.service.list_files(target, limits::PAGE, cursor).await {
                    Err(error) if depth > 1 && is_missing(&error) => break,
                    page => page?,
                };
                room = room.checked_sub(page.items.len().max(1)).ok_or_else(too_many)?;
                for info in page.items {
                    bytes = bytes
                        .checked_sub(json!(info).to_string().len() / 2)
                        .ok_or_else(too_many)?;
                    waiting.push((info, depth));
                }
                cursor = page.next_cursor;
                if cursor.is_none() {
                    break;
                }
            }
            waiting[start..].reverse();
        }
        let Some((info, depth)) = waiting.pop() else { break };
        entries.push(show(&info));
        let descends = info.kind == FileType::Directory && depth < asked.depth;
        directory = descends.then(|| (info.encoded_path.into(), depth + 1));
    }
    Ok(Json(json!({"entries": entries})))
}

pub(super) async fn make_directory(
    call: Call,
    Input(asked, _): Input<Asked>,
) -> Result<Json<Value>> {
    match call.stat(&asked.path).await {
        Ok(info)
            if info.resolved.as_ref().map_or(info.kind, |to| to.kind) == FileType::Directory =>
        {
            return Err(Problem::new(
                StatusCode::CONFLICT,
                "already_exists",
                "the directory exists",
            ));
        }
        Ok(_) => return Err(Problem::invalid("the path exists, and is not a directory")),
        Err(error) if is_missing(&error) => {}
        Err(error) => return Err(error.into()),
    }
    let op = FileOp::MakeDir { mode: None };
    Ok(entry(&call.api.service.file_entry(call.target(&asked.path), op).await?))
}

pub(super) async fn rename(call: Call, Input(asked, _): Input<Asked>) -> Result<Json<Value>> {
    for (field, path) in [("source", &asked.path), ("destination", &asked.destination)] {
        check::not_empty(field, path.as_bytes(), limits::PATH_BYTES)?;
    }
    let to = place(&asked.destination);
    Ok(entry(&call.api.service.move_file(call.target(&asked.path), to).await?))
}

pub(super) async fn remove(call: Call, Input(asked, _): Input<Asked>) -> Result<Json<Value>> {
    // It would otherwise mean the home.
    check::not_empty("path", asked.path.as_bytes(), limits::PATH_BYTES)?;
    match call.api.service.remove_file(call.target(&asked.path), true).await {
        Err(error) if !is_missing(&error) => Err(error.into()),
        _ => Ok(Json(json!({}))),
    }
}
