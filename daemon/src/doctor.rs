//! What this host can do. Only a guest that really boots and is restored proves that it can.

use std::io::{Read, Write};
use std::net::Ipv4Addr;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use blastwall_protocol::rest::{CreateSandbox, Exec};
use rustix::process::{WaitOptions, waitpid};

use crate::config::{Config, VmmKind};
pub use crate::host::checks::{Check, QEMU_POINTER, Status};
use crate::host::{checks, hardening, images, layout};
use crate::sandbox::Caller;
use crate::store::DEFAULT_TENANT;
use crate::{serve, sys};

const TRIAL_PATIENCE: Duration = Duration::from_secs(300);

/// The checks that take no time and need no root.
pub fn quick(config: &Config) -> Vec<Check> {
    let mut checks = checks::all(config);
    checks.push(
        match [images::KERNEL, images::BASE]
            .iter()
            .find_map(|recipe| recipe.lacks(&config.image_dir()))
        {
            None => Check::ok("images", "the guest images are cached, or can be built"),
            Some((detail, fix)) => Check::failed("images", detail, fix),
        },
    );
    // The files may be root's alone.
    if let Some(tls) = config.tls.as_ref().filter(|_| rustix::process::geteuid().is_root())
        && let Err(error) = serve::tls::Pems::read(tls).and_then(|pems| pems.servers())
    {
        checks.push(Check::failed("certs", format!("{error:#}"), "Correct that file, or `[tls]`"));
    }
    checks
}

/// What would make the host safer. None of it keeps the daemon from starting.
pub fn advice(config: &Config, config_file: Option<&Path>) -> Vec<Check> {
    hardening::all(config, config_file)
}

/// Boots a guest, snapshots it, restores it and runs a command, in a state directory of its own.
/// Needs a process without threads.
pub fn trial(config: &Config, agent: &[u8]) -> Check {
    if !rustix::process::geteuid().is_root() {
        return Check::failed(
            "boot",
            "only root can start a guest",
            "Run `sudo blastwall doctor`, or add `--quick`",
        );
    }
    match in_child(config, agent) {
        Ok(detail) => Check::ok("boot", detail),
        Err(error) if config.vmm == VmmKind::Firecracker => {
            Check::failed("boot", format!("{error:#}"), QEMU_POINTER)
        }
        Err(error) => Check::failed(
            "boot",
            format!("{error:#}"),
            "Correct that cause, and run `doctor` again",
        ),
    }
}

/// The trial gives up root, so this process stays behind to clean up.
fn in_child(config: &Config, agent: &[u8]) -> anyhow::Result<String> {
    std::fs::create_dir_all(&config.state_dir)?;
    let open = std::fs::Permissions::from_mode(0o755);
    let dir = tempfile::Builder::new()
        .prefix("doctor-")
        .permissions(open)
        .tempdir_in(&config.state_dir)?;
    let config = apart(config, dir.path());
    let (mut reader, mut writer) = std::io::pipe()?;
    let Some(child) = sys::fork()? else {
        let outcome = run(config, agent).map_err(|error| format!("{error:#}"));
        let reported = writer.write_all(&serde_json::to_vec(&outcome).unwrap_or_default());
        std::process::exit(reported.is_err().into());
    };
    drop(writer);
    // The trial's helper holds the pipe too, so its end means that both are gone.
    let mut report = Vec::new();
    reader.read_to_end(&mut report)?;
    waitpid(Some(child), WaitOptions::empty())?;
    layout::release_uid_range(dir.path());
    let outcome: Result<String, String> =
        serde_json::from_slice(&report).context("the trial crashed")?;
    outcome.map_err(anyhow::Error::msg)
}

/// The trial takes none of the daemon's ports, and tells no receiver or database of its sandbox.
fn apart(config: &Config, state_dir: &Path) -> Config {
    Config {
        image_dir: Some(config.image_dir()),
        state_dir: state_dir.into(),
        listen: (Ipv4Addr::LOCALHOST, 0).into(),
        metrics_listen: None,
        preview_listen: None,
        tls: None,
        webhooks: Vec::new(),
        database_url: None,
        cluster: None,
        storage: None,
        pool: Default::default(),
        ..config.clone()
    }
}

fn run(config: Config, agent: &[u8]) -> anyhow::Result<String> {
    let unprivileged = serve::split(config, agent)?;
    Box::leak(Box::new(tokio::runtime::Runtime::new()?)).block_on(async {
        let (service, _, _locks) = serve::assemble(unprivileged).await?;
        let caller = Caller::admin(DEFAULT_TENANT);
        let started = Instant::now();
        let work = async {
            let smallest =
                CreateSandbox { vcpus: Some(1), memory_mib: Some(1), ..Default::default() };
            let sandbox = service.create(&caller, smallest, None).await?;
            let command = Exec { command: Some("echo alive".into()), ..Default::default() };
            let result = service.exec(&caller, &sandbox.id, command, None).await?.gather().await?;
            ensure!(
                result.stdout == "alive\n",
                "a command in the restored guest gave {:?}",
                result.exit
            );
            Ok(format!(
                "a guest booted, was restored and ran a command in {} s",
                started.elapsed().as_secs()
            ))
        };
        let outcome = tokio::time::timeout(TRIAL_PATIENCE, work)
            .await
            .context("the guest did not start in time");
        service.shut_down(true).await;
        outcome?
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_trial_shares_the_images_but_no_webhook() {
        let hook = "[[webhooks]]\nurl = 'https://example.com'\nsecret = '0123456789abcdef'";
        let config: Config = toml::from_str(hook).unwrap();
        let trial = apart(&config, Path::new("/elsewhere"));
        assert_eq!((trial.image_dir(), trial.webhooks.len()), (config.image_dir(), 0));
    }
}
