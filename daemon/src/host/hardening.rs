//! Advice for a host that keeps strangers' code apart. It reads, changes nothing, and stops no start.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::checks::Check;
use crate::config::Config;

pub fn all(config: &Config, config_file: Option<&Path>) -> Vec<Check> {
    let root = Path::new("/");
    let mut checks = vec![smt(root), ksm(root), swap(root), vulnerabilities(root)];
    checks.extend([state(&config.state_dir), secrets(config, config_file), exposure(config)]);
    checks
}

fn advise(name: &'static str, detail: impl Into<String>, fix: impl Into<String>) -> Check {
    Check::failed(name, detail, fix).only_warn()
}

/// Empty where the kernel lacks the feature.
fn read(root: &Path, file: &str) -> String {
    fs::read_to_string(root.join(file)).unwrap_or_default().trim().to_owned()
}

fn smt(root: &Path) -> Check {
    if read(root, "sys/devices/system/cpu/smt/active") != "1" {
        return Check::ok("smt", "no two threads share a core");
    }
    let detail = "SMT is on, so guests that share a core may learn each other's data";
    advise("smt", detail, "Boot with `nosmt`, or turn SMT off in the firmware")
}

fn ksm(root: &Path) -> Check {
    if read(root, "sys/kernel/mm/ksm/run") != "1" {
        return Check::ok("ksm", "the kernel merges no equal pages");
    }
    let detail = "the kernel merges equal pages, which can show a guest what others hold";
    advise("ksm", detail, "Write 2 to /sys/kernel/mm/ksm/run, and disable ksmtuned")
}

fn swap(root: &Path) -> Check {
    let table = read(root, "proc/swaps");
    let areas = table.lines().skip(1).filter_map(|line| line.split_whitespace().next());
    let on_disk: Vec<_> = areas.filter(|area| !area.starts_with("/dev/zram")).collect();
    if on_disk.is_empty() {
        return Check::ok("swap", "nothing is swapped to disk");
    }
    let detail = format!("guests' memory and secrets may be swapped to {}", on_disk.join(", "));
    advise("swap", detail, "Run `swapoff -a` and remove it from /etc/fstab, unless it is encrypted")
}

fn vulnerabilities(root: &Path) -> Check {
    let fix = "Install the latest microcode and kernel, and boot without `mitigations=off`";
    let Ok(entries) = fs::read_dir(root.join("sys/devices/system/cpu/vulnerabilities")) else {
        return advise("cpu", "the kernel does not report on the CPU's vulnerabilities", fix);
    };
    // Also finds a part that is left open, as in `Mitigation: …; SMT vulnerable`.
    let is_open = |entry: &fs::DirEntry| {
        fs::read_to_string(entry.path())
            .is_ok_and(|text| text.to_lowercase().contains("vulnerable"))
    };
    let open = entries.flatten().filter(is_open);
    let mut names: Vec<_> = open.map(|entry| entry.file_name().display().to_string()).collect();
    if names.is_empty() {
        return Check::ok("cpu", "the kernel reports no open vulnerability of the CPU");
    }
    names.sort();
    advise("cpu", format!("not fully mitigated: {}", names.join(", ")), fix)
}

fn has_mode(path: &Path, bits: u32) -> bool {
    path.metadata().is_ok_and(|found| found.mode() & bits != 0)
}

fn state(dir: &Path) -> Check {
    if dir.exists()
        && let Err(error) = super::require_trusted(dir)
    {
        return advise(
            "state",
            format!("{error:#}"),
            "Give it to root, and run `chmod go-w` on it",
        );
    }
    let private = [("admin.key", 0o077), ("master.key", 0o077), ("jails", 0o077), ("data", 0o007)];
    match private.iter().find(|(name, bits)| has_mode(&dir.join(name), *bits)) {
        None => Check::ok("state", "the state directory is closed to other users"),
        Some((name, bits)) => {
            let (path, whom) = (dir.join(name), if bits & 0o070 == 0 { "o" } else { "go" });
            let path = path.display();
            advise(
                "state",
                format!("{path} is open to other users"),
                format!("Run `chmod {whom}= {path}`"),
            )
        }
    }
}

fn secrets(config: &Config, file: Option<&Path>) -> Check {
    let is_exposed =
        |file: &&Path| file.metadata().is_ok_and(|found| found.uid() != 0) || has_mode(file, 0o022);
    if let Some(file) = file.filter(is_exposed).map(Path::display) {
        let detail = format!("{file} tells root what to run, and another user can change it");
        return advise("config", detail, format!("Run `chown root {file}; chmod go-w {file}`"));
    }
    let holds_secret = config.approvals.webhook_secret.is_some()
        || config.egress.proxy.is_some()
        || config.database_url().is_ok_and(|url| url.is_some_and(|url| url.password().is_some()))
        || config.storage.as_ref().is_some_and(|storage| storage.secret_access_key.is_some())
        || !config.traces.headers.is_empty()
        || !config.webhooks.is_empty();
    let keys =
        config.tls.iter().flat_map(|tls| [Some(&tls.key_file), tls.preview_key_file.as_ref()]);
    let mut private = keys.flatten().map(|key| key.as_path()).chain(file.filter(|_| holds_secret));
    match private.find(|file| has_mode(file, 0o004)).map(Path::display) {
        None => Check::ok("config", "other users can neither change it nor read its secrets"),
        Some(file) => {
            let detail = format!("{file} may hold a secret, and every user can read it");
            advise("config", detail, format!("Run `chmod o= {file}`"))
        }
    }
}

pub fn exposure(config: &Config) -> Check {
    let listeners = [Some(config.listen), config.preview_listen];
    let open = listeners.into_iter().flatten().find(|at| !at.ip().to_canonical().is_loopback());
    match (open, &config.tls) {
        (_, Some(_)) => Check::ok("tls", "the API and previews take only HTTPS from other hosts"),
        (None, None) => Check::ok("tls", "the API and previews listen on loopback only"),
        (Some(address), None) => advise(
            "tls",
            format!("{address} has no TLS, so keys and data cross the network in the clear"),
            "Set `tls.certificate_file` and `tls.key_file`, or listen on loopback behind a proxy",
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::checks::Status;

    #[test]
    fn each_kernel_setting_is_told_from_its_safe_form() {
        let cpu = "sys/devices/system/cpu/vulnerabilities/mds";
        let swaps = "Filename Type\n/dev/zram0 partition\n";
        for (check, file, safe, risky) in [
            (smt as fn(&Path) -> Check, "sys/devices/system/cpu/smt/active", "0\n", "1\n"),
            (ksm, "sys/kernel/mm/ksm/run", "2\n", "1\n"),
            (swap, "proc/swaps", swaps, "Filename Type\n/swapfile file\n"),
            (vulnerabilities, cpu, "Not affected\n", "Mitigation: Clear; SMT vulnerable\n"),
        ] {
            let root = tempfile::tempdir().unwrap();
            let path = root.path().join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            for (text, status) in [(safe, Status::Ok), (risky, Status::Warning)] {
                fs::write(&path, text).unwrap();
                assert_eq!(check(root.path()).status, status, "{file}: {text}");
            }
        }
    }
}
