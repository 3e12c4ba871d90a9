use std::collections::BTreeMap;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Blocked, FilesystemPolicy};

/// Takes `command` or `argv`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Exec {
    /// A shell line.
    pub command: Option<String>,
    pub argv: Option<Vec<String>>,
    pub env: BTreeMap<String, String>,
    pub cwd: Option<String>,
    pub user: Option<String>,
    /// Text for standard input, which is otherwise empty.
    pub stdin: Option<String>,
    /// Then the process and all its descendants are killed. Fractions count.
    pub timeout_seconds: Option<f64>,
    /// When it exits, kill the descendants that it leaves running.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub kill_leftovers: bool,
    /// Keep standard input open for the `stdin` route.
    pub open_stdin: bool,
    /// Run on a terminal of this size. All output is then `stdout`, and input stays open.
    pub pty: Option<TerminalSize>,
    /// Rules for this command alone, which hold on top of the sandbox's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub filesystem: Option<FilesystemPolicy>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct TerminalSize {
    pub cols: u16,
    pub rows: u16,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Exit {
    pub reason: ExitReason,
    /// With `failed_to_start`, 127 for a missing program and 126 for any other cause.
    pub exit_code: Option<i32>,
    pub signal: Option<i32>,
    /// Says more about `failed_to_start` and `sandbox_ended`.
    pub error: Option<String>,
    pub duration_ms: u64,
    /// What the sandbox was refused while the process ran.
    pub blocked: Vec<Blocked>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum ExitReason {
    Exited,
    Signaled,
    Timeout,
    OutOfMemory,
    FailedToStart,
    /// The sandbox ended, was rolled back or was booted from its disk.
    SandboxEnded,
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct ExecResult {
    pub process_id: String,
    #[serde(flatten)]
    pub exit: Exit,
    /// Bytes that are not UTF-8 become U+FFFD.
    pub stdout: String,
    pub stderr: String,
    /// A stream passed 1 MiB, so only its head and tail are here.
    pub truncated: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Process {
    pub id: String,
    /// In the guest. `null` if it never started.
    pub pid: Option<u32>,
    pub command: Option<String>,
    pub argv: Option<Vec<String>>,
    pub user: String,
    pub pty: bool,
    pub started_at: DateTime<Utc>,
    /// How much each stream has carried: the offset of its next byte.
    pub stdout_bytes: u64,
    pub stderr_bytes: u64,
    /// `null` while it runs.
    pub exit: Option<Exit>,
}

/// One line of an `application/x-ndjson` output stream.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum OutputEvent {
    Start {
        process_id: String,
    },
    Stdout(Chunk),
    Stderr(Chunk),
    /// The bytes from `from` up to `to` are not held by the host.
    Gap {
        stream: StreamName,
        from: u64,
        to: u64,
    },
    /// Sent after 15 seconds of silence, so that proxies keep the connection.
    Keepalive,
    /// Always the last. A stream that stops without it was cut, and can be read on by offset.
    Exit(Exit),
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum StreamName {
    Stdout,
    Stderr,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Chunk {
    pub offset: u64,
    #[serde(with = "base64_text")]
    #[schema(value_type = String, format = Byte)]
    pub data: Vec<u8>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SendSignal {
    pub signal: Signal,
}

/// A number, or a name such as `SIGTERM` or `term`.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(untagged)]
pub enum Signal {
    Number(i32),
    Name(String),
}

/// A text message from the client on an `attach` or `tunnel` WebSocket, where binary messages
/// carry the bytes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case", deny_unknown_fields)]
pub enum SocketControl {
    Resize {
        cols: u16,
        rows: u16,
    },
    /// No more bytes follow. A tunnel's server sends it too.
    Eof,
}

mod base64_text {
    use base64::prelude::{BASE64_STANDARD, Engine};
    use serde::{Deserialize, Deserializer, Serializer, de::Error};

    pub fn serialize<S: Serializer>(data: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&BASE64_STANDARD.encode(data))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<u8>, D::Error> {
        BASE64_STANDARD.decode(String::deserialize(deserializer)?).map_err(D::Error::custom)
    }
}
