//! The messages of the agent's protocol.
//!
//! The host opens one channel per [`Request`]. The agent answers with [`Reply`] messages, and may
//! answer [`Reply::Failed`] at any point. After the request the host sends only [`Control`]
//! messages and data. A channel that closes before its last message was aborted.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::GuestPath;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    /// Sent after a boot, and safe to repeat: adds these PEM certificates to the guest's trust
    /// stores. → `Done`
    Trust { certificates_pem: String },
    /// Sent after every boot and restore, before any user code. Sets the clock, reseeds the
    /// kernel's generator, for a clone takes the new identity, and aborts TCP connections to the
    /// outside. → `Done`
    Prepare { unix_nanos: u64, entropy: [u8; 32], identity: Option<Identity> },
    /// Corrects the clock, when `Prepare` took too long to arrive. → `Done`
    SetClock { unix_nanos: u64 },
    /// Waits for the writable disk to reach this size, then grows its filesystem. → `Done`
    GrowDisk { bytes: u64 },
    /// Writes dirty pages to the disk. → `Done`
    Sync,
    /// Also the liveness check, so it never waits for the disk. → `Usage`
    Usage,

    /// Starts a process unless one with this id exists, then acts as `Attach` from offset 0.
    Spawn(Box<Spawn>),
    /// → `Started`, output frames from these offsets (or from the oldest byte still held), then
    /// `Exited`. The host sends `Ack` for what it has stored and `Release` once it has stored the
    /// exit. A new attachment replaces the previous one, and its offsets count as an `Ack`.
    Attach { process: String, stdout_offset: u64, stderr_offset: u64 },
    /// The processes that have not been released. → `Processes`
    ListProcesses,
    /// Followed by data frames of at most [`MAX_STDIN_WRITE`] bytes in all, and `End`. The write
    /// is queued whole or not at all, and a repeated `token` is not queued again. Closing a
    /// terminal's input types its end-of-file character. → `Done`
    Stdin { process: String, token: String, close: bool },
    /// Signals the process and all its descendants. → `Done`
    Signal { process: String, signal: i32 },
    /// → `Done`
    Resize { process: String, size: TerminalSize },
    /// From now on the process's output is dropped, and it is forgotten when it exits. → `Done`
    Disown { process: String },

    /// Acts on `path` with the rights of `user`. A relative path starts in `cwd`, or without one
    /// in the user's home.
    File {
        user: String,
        cwd: Option<GuestPath>,
        path: GuestPath,
        op: FileOp,
        rules: Vec<PathRules>,
        /// Files' owners and modes do not stand in the way, as for root. `rules` still do.
        #[serde(default)]
        unhindered: bool,
    },
    /// How the root differs from its image, as an uncompressed OCI layer. What the agent itself
    /// added is left out. → data frames, `End`
    Export,
    /// Connects to a TCP port in the guest. → `Done`, then data frames both ways. Each side sends
    /// `End` when it has no more to send.
    Dial { port: u16 },
}

pub const MAX_STDIN_WRITE: usize = 256 * 1024;

/// What makes a clone differ from its siblings.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Identity {
    pub hostname: String,
    /// 32 hex digits.
    pub machine_id: String,
    /// A hyphenated UUID.
    pub boot_id: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Spawn {
    pub id: String,
    pub program: Program,
    /// Laid over the agent's defaults: `PATH`, `HOME`, `USER`, `LOGNAME`, `SHELL`, `HOSTNAME`,
    /// the variables that point to the trust store and, on a terminal, `TERM`.
    pub env: BTreeMap<String, String>,
    /// Relative to the user's home, which is also the default.
    pub cwd: Option<GuestPath>,
    /// A name or uid, optionally followed by `:` and a group's name or gid.
    pub user: String,
    /// Without it, and without a terminal, standard input is empty.
    pub open_stdin: bool,
    /// On a terminal all output is `stdout`.
    pub terminal: Option<TerminalSize>,
    /// Counts only while the guest runs.
    pub timeout_ms: Option<u64>,
    /// Kills the descendants that outlive it, and reports its exit only once they are gone.
    #[serde(default)]
    pub kill_leftovers: bool,
    /// How long `Started` may wait for the first output or the exit, to be sent along with it.
    #[serde(default)]
    pub linger_ms: u64,
    pub rules: Vec<PathRules>,
}

/// Limits on the guest's files. Where several are given, all of them hold. A relative path starts
/// in `base`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PathRules {
    /// `None` limits nothing.
    pub writable: Option<Vec<GuestPath>>,
    pub hidden: Vec<GuestPath>,
    /// The template's directory. Without one, the home of `base_user`, whoever runs the command.
    pub base: Option<GuestPath>,
    pub base_user: String,
}

impl PathRules {
    pub fn limits(&self) -> bool {
        self.writable.is_some() || !self.hidden.is_empty()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Program {
    /// Run by `bash -c`, or by `sh -c` in an image without bash.
    Shell(String),
    Argv(Vec<String>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TerminalSize {
    pub cols: u16,
    pub rows: u16,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FileOp {
    /// → `Entry` of the file opened, data frames up to its real end, `End`.
    Read,
    /// Followed by data frames and `End`. Makes parents, and replaces the file only at `End`.
    /// Without a mode, a replaced file keeps its own and a new one gets 0644. → `Done`
    Write {
        mode: Option<u32>,
        /// Extended attributes in the `user.` namespace, by the rest of their names.
        #[serde(default)]
        attributes: BTreeMap<String, String>,
    },
    /// Does not follow a final link. → `Entry`
    Stat,
    /// The directory's entries whose names sort after `after`, in byte order.
    /// → up to `limit` of `Entry`, then `End`
    List { after: Option<GuestPath>, limit: u32 },
    /// Makes parents too; an existing directory is no error. → `Entry`
    MakeDir { mode: Option<u32> },
    /// Makes the parents of `to`. → `Entry`
    Move { to: GuestPath },
    /// → `Done`
    Remove { recursive: bool },
    /// → `Done` once watching, then a `Change` for each event until the channel closes. Each
    /// `CatchUp` gets a `Done`, after all the changes that were made before it.
    Watch { recursive: bool },
    /// A directory's contents, or one file under its own name, as a tar stream.
    /// → `Entry`, data frames, `End`.
    Pack,
    /// Followed by a tar stream in data frames and `End`. Makes the directory. → `Done`
    Unpack,
    /// As `Pack`, for `Place`: with the directory's own entry, extended attributes and special
    /// files, and without `/proc` and the like. → `Entry`, data frames, `End`.
    Collect,
    /// As `Unpack`, but keeps owners and all that `Collect` sends, as a Dockerfile's `COPY` does.
    /// Only root can. → `Done`
    Place(Placement),
}

impl FileOp {
    pub const fn write(mode: Option<u32>) -> Self {
        Self::Write { mode, attributes: BTreeMap::new() }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Placement {
    /// The stream holds one file. It takes the path as its name, unless that is a directory or
    /// ends in a slash.
    pub lone_file: bool,
    /// A user, optionally followed by `:` and a group, for all entries and the parents made for
    /// them. A uid alone is also the gid.
    pub owner: Option<String>,
    /// For all entries but links.
    pub mode: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Control {
    /// The host has stored all output before these offsets.
    Ack { stdout_offset: u64, stderr_offset: u64 },
    /// The host has stored the exit, so the agent can forget the process.
    Release,
    /// Asks a watch for all that has happened so far.
    CatchUp,
    /// No more data follows.
    End,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply {
    Done,
    Failed(Failure),
    /// No more data or entries follow.
    End,
    Usage(Usage),
    Started {
        pid: u32,
    },
    /// Follows the last byte that the process wrote before it exited. What its children write
    /// later is read and dropped. A process that failed to start gets no `Started`.
    Exited(Exit),
    Processes(Vec<ProcessSummary>),
    Entry(Entry),
    Change(Change),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stream {
    Stdout,
    Stderr,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    pub kind: FailureKind,
    /// Names the operation, its object and the cause.
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FailureKind {
    NotFound,
    PermissionDenied,
    AlreadyExists,
    IsDirectory,
    NotDirectory,
    NotEmpty,
    NoSpace,
    UnknownUser,
    InvalidInput,
    /// The process has exited, or its input is closed.
    Closed,
    ConnectionRefused,
    /// The agent is older than the request.
    Unsupported,
    #[serde(other)]
    Other,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Exit {
    pub ending: Ending,
    pub duration_ms: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ending {
    Exited {
        code: i32,
    },
    Signaled {
        signal: i32,
    },
    /// The whole tree was killed, and is gone.
    Timeout,
    /// The process failed after the kernel killed it, or a descendant, for lack of memory.
    OutOfMemory,
    /// `not_found` tells a missing program from every other cause.
    FailedToStart {
        not_found: bool,
        message: String,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProcessSummary {
    pub id: String,
    pub pid: Option<u32>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    /// CPU time of everything but the agent and the kernel's own threads.
    pub workload_cpu_micros: u64,
    pub memory_used_bytes: u64,
    pub memory_total_bytes: u64,
    #[serde(default)]
    pub memory_cached_bytes: u64,
    pub disk_used_bytes: u64,
    pub disk_total_bytes: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    /// Absolute.
    pub path: GuestPath,
    pub kind: EntryKind,
    pub size: u64,
    /// Permission bits, with setuid, setgid and sticky.
    pub mode: u32,
    /// A name, or the number where there is none.
    pub owner: String,
    pub group: String,
    pub modified_unix_millis: i64,
    pub link_target: Option<GuestPath>,
    /// What a link leads to in the end, if that exists.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resolved: Option<Box<Resolved>>,
    /// As for `Write`. Only text, and at most [`MAX_ATTRIBUTE_BYTES`] of names and values.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub attributes: BTreeMap<String, String>,
}

pub const MAX_ATTRIBUTE_BYTES: usize = 4096;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Resolved {
    pub path: GuestPath,
    pub kind: EntryKind,
    pub mode: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EntryKind {
    File,
    Directory,
    Symlink,
    #[serde(other)]
    Other,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Change {
    pub kind: ChangeKind,
    /// Relative to the watched directory.
    pub path: GuestPath,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ChangeKind {
    Created,
    Modified,
    Removed,
    MovedFrom,
    MovedTo,
    Attributes,
    /// The kernel's queue overflowed, so events are missing.
    Overflow,
}
