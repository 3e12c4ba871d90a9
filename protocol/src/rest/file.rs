use std::collections::BTreeMap;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct FileInfo {
    pub name: String,
    /// Absolute. Bytes that are not UTF-8 become U+FFFD.
    pub path: String,
    /// The exact path, percent-encoded, ready to follow `?path=`.
    pub encoded_path: String,
    #[serde(rename = "type")]
    pub kind: FileType,
    pub size_bytes: u64,
    /// Octal, such as `0644`.
    pub mode: String,
    pub owner: String,
    pub group: String,
    pub modified_at: DateTime<Utc>,
    pub link_target: Option<String>,
    /// What a link leads to in the end, if that exists.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resolved: Option<ResolvedLink>,
    /// Its extended attributes that are text, without the `user.` before their names.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub attributes: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct ResolvedLink {
    pub path: String,
    #[serde(rename = "type")]
    pub kind: FileType,
    pub mode: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum FileType {
    File,
    Directory,
    Symlink,
    #[serde(other)]
    Other,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct MakeDirectory {
    pub path: String,
    /// Octal. Default: `0755`.
    pub mode: Option<String>,
    pub user: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct MoveFile {
    pub from: String,
    pub to: String,
    pub user: Option<String>,
}

/// One line of an `application/x-ndjson` watch stream. Paths are relative to the watched directory.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum WatchEvent {
    /// Every change from here on is reported.
    Start,
    Created {
        path: String,
    },
    Modified {
        path: String,
    },
    Removed {
        path: String,
    },
    MovedFrom {
        path: String,
    },
    MovedTo {
        path: String,
    },
    Attributes {
        path: String,
    },
    /// Changes were missed: list the directory again.
    Gap,
    Keepalive,
    /// The watch is over, because the sandbox paused or ended.
    End {
        reason: String,
    },
    #[serde(other)]
    Unknown,
}
