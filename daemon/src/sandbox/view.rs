//! Records and the guest's answers, as clients see them.

use blastwall_protocol::guest::{self, Change, ChangeKind, Ending, Entry, EntryKind};
use blastwall_protocol::rest::{self, ExitReason, FileType, Page, WatchEvent};
use chrono::{DateTime, Utc};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};

use crate::id::Id;
use crate::store::{Deadline, Paging, ProcessRecord, SandboxRecord, SnapshotRecord};

const ESCAPED_IN_QUERY: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_');

pub fn sandbox(record: &SandboxRecord) -> rest::Sandbox {
    let settings = &record.settings;
    rest::Sandbox {
        id: record.id.into(),
        state: record.state,
        template: record.template.clone(),
        snapshot_id: record.snapshot_id.map(String::from),
        isolation: record.isolation,
        started_from: record.started_from,
        boot_reason: record.boot_reason.clone(),
        vcpus: record.shape.vcpus,
        memory_mib: record.shape.memory_mib,
        disk_mib: record.disk_mib,
        rates: settings.rates,
        created_at: record.created_at,
        expires_at: match record.deadline {
            Deadline::At(time) => Some(time),
            Deadline::Never | Deadline::Stopped { .. } => None,
        },
        on_expiry: settings.on_expiry,
        idle_pause_seconds: settings.idle_pause_seconds,
        labels: settings.labels.clone(),
        policy: settings.policy.clone(),
        ceilings: settings.ceilings.clone(),
        ended: record.ended.clone(),
        paused_for: record.paused_for,
    }
}

pub fn snapshot(
    record: SnapshotRecord,
    size_bytes: u64,
    boot_reason: Option<String>,
) -> rest::Snapshot {
    rest::Snapshot {
        id: record.id.into(),
        name: record.name,
        sandbox_id: record.sandbox_id.into(),
        vcpus: record.manifest.shape.vcpus,
        memory_mib: record.manifest.shape.memory_mib,
        disk_mib: record.manifest.disk_mib(),
        template: record.manifest.template.name,
        size_bytes,
        protected: record.protected,
        labels: record.labels,
        created_at: record.created_at,
        boot_reason,
    }
}

pub fn change(Change { kind, path }: Change) -> WatchEvent {
    let path = path.to_string();
    match kind {
        ChangeKind::Created => WatchEvent::Created { path },
        ChangeKind::Modified => WatchEvent::Modified { path },
        ChangeKind::Removed => WatchEvent::Removed { path },
        ChangeKind::MovedFrom => WatchEvent::MovedFrom { path },
        ChangeKind::MovedTo => WatchEvent::MovedTo { path },
        ChangeKind::Attributes => WatchEvent::Attributes { path },
        ChangeKind::Overflow => WatchEvent::Gap,
    }
}

pub fn process(record: ProcessRecord) -> rest::Process {
    let ProcessRecord { id, pid, command, argv, user, pty, started_at, output_bytes, exit, .. } =
        record;
    let [stdout_bytes, stderr_bytes] = output_bytes;
    rest::Process {
        id: id.into(),
        pid,
        command,
        argv,
        user,
        pty,
        started_at,
        stdout_bytes,
        stderr_bytes,
        exit,
    }
}

/// Without `blocked`, which the host knows and the guest does not.
pub fn exit(guest::Exit { ending, duration_ms }: guest::Exit) -> rest::Exit {
    let (reason, exit_code, signal, error) = match ending {
        Ending::Exited { code } => (ExitReason::Exited, Some(code & 0xff), None, None),
        Ending::Signaled { signal } => {
            (ExitReason::Signaled, None, Some(signal.clamp(1, 64)), None)
        }
        Ending::Timeout => (ExitReason::Timeout, None, Some(libc::SIGKILL), None),
        Ending::OutOfMemory => (ExitReason::OutOfMemory, None, Some(libc::SIGKILL), None),
        Ending::FailedToStart { not_found, message } => {
            let message = message.chars().take(1000).collect();
            (
                ExitReason::FailedToStart,
                Some(if not_found { 127 } else { 126 }),
                None,
                Some(message),
            )
        }
    };
    rest::Exit { reason, exit_code, signal, error, duration_ms, blocked: Vec::new() }
}

pub fn usage(usage: guest::Usage) -> rest::SandboxMetrics {
    rest::SandboxMetrics {
        at: Utc::now(),
        cpu_ms: usage.workload_cpu_micros / 1000,
        memory_used_bytes: usage.memory_used_bytes,
        memory_total_bytes: usage.memory_total_bytes,
        memory_cached_bytes: usage.memory_cached_bytes,
        disk_used_bytes: usage.disk_used_bytes,
        disk_total_bytes: usage.disk_total_bytes,
    }
}

pub fn file(entry: Entry) -> rest::FileInfo {
    // RFC 3339 has four digits for the year.
    let modified = entry.modified_unix_millis.clamp(0, 253_402_300_799_000);
    rest::FileInfo {
        name: entry.path.as_path().file_name().unwrap_or_default().to_string_lossy().into_owned(),
        path: entry.path.to_string(),
        encoded_path: percent_encode(&entry.path.0, ESCAPED_IN_QUERY).to_string(),
        kind: file_type(entry.kind),
        size_bytes: entry.size,
        mode: octal(entry.mode),
        owner: entry.owner,
        group: entry.group,
        modified_at: DateTime::from_timestamp_millis(modified).unwrap_or_default(),
        link_target: entry.link_target.map(|target| target.to_string()),
        resolved: entry.resolved.map(|end| rest::ResolvedLink {
            path: end.path.to_string(),
            kind: file_type(end.kind),
            mode: octal(end.mode),
        }),
        attributes: entry.attributes,
    }
}

fn file_type(kind: EntryKind) -> FileType {
    match kind {
        EntryKind::File => FileType::File,
        EntryKind::Directory => FileType::Directory,
        EntryKind::Symlink => FileType::Symlink,
        EntryKind::Other => FileType::Other,
    }
}

fn octal(mode: u32) -> String {
    format!("{:04o}", mode & 0o7777)
}

/// One row more than the page shows whether there is another page.
pub fn one_more(paging: Paging) -> Paging {
    Paging { limit: paging.limit + 1, ..paging }
}

pub fn page<R, T>(
    mut rows: Vec<R>,
    paging: Paging,
    id: impl Fn(&R) -> Id,
    show: impl FnMut(R) -> T,
) -> Page<T> {
    let more = rows.len() > paging.limit as usize;
    rows.truncate(paging.limit as usize);
    let next_cursor = rows.last().filter(|_| more).map(|row| id(row).to_string());
    Page { items: rows.into_iter().map(show).collect(), next_cursor }
}
