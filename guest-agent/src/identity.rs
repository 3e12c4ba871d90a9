//! What a restore must renew: the clock, the kernel's generator and the guest's names.
//!
//! The files are in memory, bound over the image's and kept open, so renewing writes to no disk.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::Context;
use blastwall_protocol::guest::{Identity, addresses};
use rustix::time::{ClockId, Timespec, clock_settime};

use crate::boot::mounts;
use crate::sys;

const FIRST_HOSTNAME: &str = "sandbox";
const LOCALHOST: &str = "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n";
const OWN_ADDRESS: &str = "127.0.1.1";
const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";
const MAX_HOSTS_BYTES: u64 = 16 << 20;
const NANOS_PER_SECOND: u64 = 1_000_000_000;

pub struct Renewable {
    random: File,
    hosts: File,
    hostname: File,
    machine_id: File,
    boot_id: File,
}

impl Renewable {
    pub fn install() -> anyhow::Result<Self> {
        let boot_id = std::fs::read_to_string(BOOT_ID).context("read the boot id")?;
        cover("/etc/resolv.conf", &format!("nameserver {}\n", addresses::GATEWAY))?;
        let renewable = Self {
            random: File::open("/dev/urandom").context("open /dev/urandom")?,
            hosts: cover("/etc/hosts", LOCALHOST)?,
            hostname: cover("/etc/hostname", "")?,
            machine_id: cover("/etc/machine-id", "")?,
            boot_id: cover(BOOT_ID, "")?,
        };
        let first = Identity {
            hostname: FIRST_HOSTNAME.to_owned(),
            machine_id: boot_id.trim().replace('-', ""),
            boot_id: boot_id.trim().to_owned(),
        };
        renewable.assume(&first).context("name the guest")?;
        Ok(renewable)
    }

    pub fn reseed(&self, entropy: &[u8; 32]) -> io::Result<()> {
        sys::reseed(&self.random, entropy)
    }

    pub fn assume(&self, identity: &Identity) -> io::Result<()> {
        rustix::system::sethostname(identity.hostname.as_bytes())?;
        let mut hosts = vec![0; self.hosts.metadata()?.len().min(MAX_HOSTS_BYTES) as usize];
        let length = self.hosts.read_at(&mut hosts, 0)?;
        let hosts = String::from_utf8_lossy(&hosts[..length]);
        replace(&self.hosts, &with_hostname(&hosts, &identity.hostname))?;
        replace(&self.hostname, &format!("{}\n", identity.hostname))?;
        replace(&self.machine_id, &format!("{}\n", identity.machine_id))?;
        replace(&self.boot_id, &format!("{}\n", identity.boot_id))
    }
}

pub fn set_clock(unix_nanos: u64) -> io::Result<()> {
    let now = Timespec {
        tv_sec: (unix_nanos / NANOS_PER_SECOND) as _,
        tv_nsec: (unix_nanos % NANOS_PER_SECOND) as _,
    };
    Ok(clock_settime(ClockId::Realtime, now)?)
}

fn cover(target: &str, contents: &str) -> anyhow::Result<File> {
    let name = Path::new(target).file_name().unwrap_or_default();
    let source = Path::new(crate::RUN_DIRECTORY).join(name);
    let file = File::create_new(&source)
        .and_then(|file| replace(&file, contents).map(|()| file))
        .with_context(|| format!("write {}", source.display()))?;
    mounts::bind_file(&source, target)?;
    Ok(file)
}

/// Truncating last keeps the file's page, so this works when `/run` is full.
fn replace(file: &File, contents: &str) -> io::Result<()> {
    file.write_all_at(contents.as_bytes(), 0)?;
    file.set_len(contents.len() as u64)
}

/// Replaces only the agent's own line, so that a clone keeps the names that its source added.
fn with_hostname(hosts: &str, hostname: &str) -> String {
    let mut lines: Vec<_> = hosts.lines().collect();
    let own = format!("{OWN_ADDRESS}\t{hostname}");
    match lines.iter_mut().find(|line| line.split('\t').next() == Some(OWN_ADDRESS)) {
        Some(line) => *line = &own,
        None => lines.push(&own),
    }
    lines.join("\n") + "\n"
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_hostname_keeps_added_names() {
        let edited = with_hostname(LOCALHOST, "old") + "127.0.1.1 db";
        let expected = format!("{LOCALHOST}127.0.1.1\tnew\n127.0.1.1 db\n");
        assert_eq!(with_hostname(&edited, "new"), expected);
    }
}
