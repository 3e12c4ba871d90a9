//! Flags that several commands share, and the parsers of their values.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use blastwall_protocol::rest::{CreateSandbox, CreateTemplate, Exec, FilesystemPolicy};

use crate::console::note;
use crate::failure::hinted;
use crate::image::RegistryOptions;
use crate::process::{self, DetachKey, Streams};
use crate::rates::RateOptions;
use crate::text_file;

/// In the `base` template.
const GUEST_HOME: &str = "/home/user";

pub type Pair = (String, String);

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Vmm {
    /// Hardware isolation; needs KVM
    Firecracker,
    /// Software emulation, which is not a security boundary
    Qemu,
}

impl Vmm {
    pub fn name(self) -> &'static str {
        match self {
            Self::Firecracker => "firecracker",
            Self::Qemu => "qemu",
        }
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Sandbox")]
pub struct SandboxOptions {
    /// Template to start from [default: base]
    #[arg(long, value_name = "NAME")]
    pub template: Option<String>,
    /// Start from this snapshot, by name or id, with its size, files and processes
    #[arg(long, conflicts_with_all = ["template", "vcpus", "memory"])]
    snapshot: Option<String>,
    /// Boot from the snapshot's disk: files are kept, and processes are not
    #[arg(long, requires = "snapshot")]
    boot: bool,
    /// Virtual CPUs [default: 1]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    vcpus: Option<u32>,
    /// Memory, in MiB or with a unit such as 2G [default: 1G]
    #[arg(short, long, value_name = "SIZE", value_parser = mebibytes)]
    memory: Option<u32>,
    /// Disk space, in MiB or with a unit [default: 10G]
    #[arg(long, value_name = "SIZE", value_parser = mebibytes)]
    disk: Option<u32>,
    /// Label the sandbox (repeatable)
    #[arg(short, long, value_name = "KEY=VALUE", value_parser = label)]
    label: Vec<Pair>,
    #[command(flatten)]
    rates: RateOptions,
}

impl SandboxOptions {
    pub fn request(self) -> CreateSandbox {
        CreateSandbox {
            template: self.template,
            snapshot_id: self.snapshot,
            boot: self.boot,
            vcpus: self.vcpus,
            memory_mib: self.memory,
            disk_mib: self.disk,
            rates: self.rates.into(),
            labels: self.label.into_iter().collect(),
            ..CreateSandbox::default()
        }
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Image")]
pub struct ImageOptions {
    /// Start from an image: a registry's reference, oci:DIR[:TAG] or docker-archive:FILE[:TAG]
    #[arg(long, value_name = "REF", conflicts_with_all = ["template", "snapshot"])]
    image: Option<String>,
    #[command(flatten)]
    registry: RegistryOptions,
}

impl ImageOptions {
    /// The reference, and the request for its template. It may read a password.
    pub async fn request(&self) -> Result<Option<(&str, CreateTemplate)>> {
        let Some(reference) = self.image.as_deref() else { return Ok(None) };
        Ok(Some((reference, self.registry.request([reference]).await?)))
    }
}

#[derive(clap::Args)]
pub struct FilesystemOptions {
    /// Let nothing in the sandbox be changed but this path (repeatable)
    #[arg(long, value_name = "PATH")]
    writable: Vec<String>,
    /// Let this path in the sandbox be neither read nor changed (repeatable)
    #[arg(long, value_name = "PATH")]
    hidden: Vec<String>,
}

impl FilesystemOptions {
    pub fn rules(self) -> Option<FilesystemPolicy> {
        // A shell turns `--hidden ~/.ssh` into a path that hides nothing in the sandbox.
        let home = std::env::home_dir().filter(|home| !Path::new(GUEST_HOME).starts_with(home));
        for path in self.writable.iter().chain(&self.hidden) {
            if home.as_ref().is_some_and(|home| Path::new(path).starts_with(home)) {
                let fix = "for the sandbox's own home, write a relative path";
                note("warning", format!("{path} is in your home on this host; {fix}"));
            }
        }
        let writable = (!self.writable.is_empty()).then_some(self.writable);
        let rules = FilesystemPolicy { writable, hidden: self.hidden };
        (rules != FilesystemPolicy::default()).then_some(rules)
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Command")]
pub struct CommandOptions {
    /// Run a shell line in place of COMMAND
    #[arg(short = 'c', long, value_name = "LINE", conflicts_with = "command")]
    shell: Option<String>,
    /// Set a variable; NAME alone passes on your own value (repeatable)
    #[arg(short, long, value_name = "NAME[=VALUE]", value_parser = variable)]
    env: Vec<Pair>,
    /// Read variables from a file of NAME=VALUE lines (repeatable)
    #[arg(long, value_name = "FILE")]
    env_file: Vec<PathBuf>,
    /// User to run as [default: the template's]
    #[arg(short, long, value_name = "NAME")]
    pub user: Option<String>,
    /// Working directory in the sandbox
    #[arg(short = 'w', long, value_name = "PATH")]
    cwd: Option<String>,
    /// Kill the command after this long, such as 90s or 10m, and exit with 124
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    pub timeout: Option<Duration>,
    /// Forward standard input even when it is a terminal
    #[arg(short, long)]
    pub interactive: bool,
    /// Run on a terminal, and join yours to it if standard input is one
    #[arg(short, long)]
    tty: bool,
    #[command(flatten)]
    terminal: TerminalOptions,
    /// Print the result and the output as one JSON object at the end
    #[arg(long)]
    pub json: bool,
    /// The program and its arguments, which no shell interprets
    #[arg(trailing_var_arg = true, help_heading = None)]
    command: Vec<String>,
}

impl CommandOptions {
    pub fn request(&self) -> Result<Exec> {
        if self.is_missing() { Err(no_command()) } else { self.partial_request() }
    }

    pub fn is_missing(&self) -> bool {
        self.shell.is_none() && self.command.is_empty()
    }

    /// Its `argv` may be empty, for an image to fill.
    pub fn partial_request(&self) -> Result<Exec> {
        let mut exec = Exec {
            command: self.shell.clone(),
            argv: self.shell.is_none().then(|| self.command.clone()),
            env: text_file::env::merged(&self.env_file, &self.env)?,
            cwd: self.cwd.clone(),
            user: self.user.clone(),
            timeout_seconds: self.timeout.map(|timeout| timeout.as_secs_f64()),
            ..Exec::default()
        };
        if self.tty {
            process::give_terminal(&mut exec);
        }
        Ok(exec)
    }

    pub fn streams(&self) -> Streams {
        let detach_key = self.terminal.detach_key;
        Streams { interactive: self.interactive, json: self.json, detach_key }
    }
}

pub fn no_command() -> anyhow::Error {
    hinted("no command was given", "put a program after `--`, or give a shell line with `-c`")
}

#[derive(clap::Args)]
pub struct TerminalOptions {
    /// The key that leaves a terminal with its process running, or `none`
    #[arg(long, value_name = "KEY", default_value = "ctrl-]")]
    pub detach_key: DetachKey,
}

/// Seconds, or no deadline.
#[derive(Clone)]
pub struct Ttl(pub Option<u64>);

pub fn ttl(text: &str) -> Result<Ttl, String> {
    if text.trim().eq_ignore_ascii_case("none") {
        return Ok(Ttl(None));
    }
    duration(text).map(|ttl| Ttl(Some(whole_seconds(ttl))))
}

pub fn whole_seconds(span: Duration) -> u64 {
    span.as_secs_f64().ceil() as u64
}

pub fn label(text: &str) -> Result<Pair, String> {
    match text.split_once('=') {
        Some((key, value)) if !key.is_empty() => Ok((key.to_owned(), value.to_owned())),
        _ => Err("write a label as KEY=VALUE".to_owned()),
    }
}

pub fn show_labels(labels: &BTreeMap<String, String>) -> String {
    labels.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(", ")
}

pub fn variable(text: &str) -> Result<Pair, String> {
    match text.split_once('=') {
        Some(("", _)) => Err("the variable has no name".to_owned()),
        Some((name, value)) => Ok((name.to_owned(), value.to_owned())),
        None => match std::env::var(text) {
            Ok(value) => Ok((text.to_owned(), value)),
            Err(std::env::VarError::NotPresent) => {
                Err("it is not set here; export it, or write NAME=VALUE".to_owned())
            }
            Err(_) => Err("its value is not UTF-8".to_owned()),
        },
    }
}

/// A bare number counts seconds.
pub fn duration(text: &str) -> Result<Duration, String> {
    let parsed = match text.trim().parse::<f64>() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(&text.trim().to_lowercase()).ok(),
    };
    parsed
        .filter(|duration| !duration.is_zero())
        .ok_or_else(|| "expected a time above zero, such as 90s, 10m or 1h30m".to_owned())
}

/// Every unit is binary, as it is for Docker and QEMU.
pub fn mebibytes(text: &str) -> Result<u32, String> {
    let text = text.trim().to_lowercase();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let scale = match unit {
        "" | "m" | "mb" | "mi" | "mib" => 1.0,
        "g" | "gb" | "gi" | "gib" => 1024.0,
        "t" | "tb" | "ti" | "tib" => 1024.0 * 1024.0,
        _ => return Err("the unit must be M, G or T, as in 512M or 2G".to_owned()),
    };
    match number.trim().parse::<f64>().map(|number| number * scale) {
        Ok(size) if size > f64::from(u32::MAX) => Err("the size is too large".to_owned()),
        Ok(size) if size >= 1.0 => Ok(size.ceil() as u32),
        _ => Err("expected a size of at least 1 MiB, such as 512M or 2G".to_owned()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes() {
        for (text, size) in [("512", 512), ("2G", 2048), (" 1.5 GiB", 1536), ("1t", 1 << 20)] {
            assert_eq!(mebibytes(text), Ok(size));
        }
        for text in ["", "0", "-1", "G", "1K", "nan", "99999T"] {
            assert!(mebibytes(text).is_err(), "{text}");
        }
    }

    #[test]
    fn durations() {
        for (text, millis) in [("0.5", 500), ("10M", 600_000), ("1m30s", 90_000)] {
            assert_eq!(duration(text), Ok(Duration::from_millis(millis)));
        }
        for text in ["", "0", "-1", "inf", "soon"] {
            assert!(duration(text).is_err(), "{text}");
        }
    }
}
