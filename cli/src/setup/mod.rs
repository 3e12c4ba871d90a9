//! `blastwall setup`. Root prepares the host and hands back the URL and key through a pipe; the
//! user's own process writes the user's file. Every step is safe to repeat.

mod packages;
mod service;
mod settings;
mod unit;

use std::io::Write;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use crate::connection::UserConfig;
use crate::console::{self, say};
use crate::failure::hinted;
use crate::options::Vmm;
use settings::Settings;

#[derive(clap::Args)]
#[command(after_help = "Uses sudo once. Safe to repeat: it changes only what is missing.")]
pub struct Args {
    /// What runs the sandboxes [default: firecracker]
    #[arg(long, env = "BLASTWALL_VMM", ignore_case = true)]
    vmm: Option<Vmm>,
    /// Address for the API [default: 127.0.0.1:7420]
    #[arg(long, env = "BLASTWALL_LISTEN", value_name = "ADDRESS")]
    listen: Option<SocketAddr>,
    /// Where the daemon keeps its data [default: /var/lib/blastwall]
    #[arg(long, env = "BLASTWALL_STATE_DIR", value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// The daemon's configuration file, written unless it exists
    #[arg(long, value_name = "FILE", default_value = "/etc/blastwall/config.toml")]
    config: PathBuf,
    /// Do only root's part, and print the URL and key for the process that elevated
    #[arg(long, hide = true)]
    elevated: bool,
}

pub async fn main(mut args: Args) -> Result<u8> {
    args.config = std::path::absolute(&args.config)?;
    args.state_dir = args.state_dir.map(std::path::absolute).transpose()?;
    let is_root = rustix::process::geteuid().is_root();
    if args.elevated {
        ensure!(is_root, "sudo did not give root");
        return console::print_json(&prepare_host(&args).await?).map(|()| 0);
    }
    let path = UserConfig::path().context("this user has no home; set XDG_CONFIG_HOME")?;
    let config = if is_root { prepare_host(&args).await? } else { elevate(&args)? };
    configure_user(&path, &config).with_context(|| format!("cannot write {}", path.display()))?;
    if is_root && std::env::var_os("SUDO_USER").is_some() {
        console::note("note", "that configured root; run it without sudo to configure your user");
    }
    if std::env::var_os("BLASTWALL_URL").is_some() {
        console::note("note", "BLASTWALL_URL is set, and takes precedence over that file");
    }
    say("Ready. Try: blastwall run -- python3 -c 'print(6 * 7)'");
    Ok(0)
}

async fn prepare_host(args: &Args) -> Result<UserConfig> {
    let settings = Settings::establish(args)?;
    packages::install(settings.vmm)?;
    service::start(&args.config, &settings).await
}

fn elevate(args: &Args) -> Result<UserConfig> {
    say("Preparing the host needs root, so this step runs through sudo.");
    let mut sudo = Command::new("sudo");
    sudo.arg("--").arg(std::env::current_exe()?);
    sudo.args(["setup", "--elevated", "--config"]).arg(&args.config);
    sudo.args(args.vmm.map(|vmm| format!("--vmm={}", vmm.name())));
    sudo.args(args.listen.map(|listen| format!("--listen={listen}")));
    if let Some(state_dir) = &args.state_dir {
        sudo.arg("--state-dir").arg(state_dir);
    }
    let output =
        sudo.stdin(Stdio::inherit()).stderr(Stdio::inherit()).output().map_err(|error| {
            hinted(
                format!("cannot run sudo: {error}"),
                "install sudo, or run `blastwall setup` as root",
            )
        })?;
    ensure!(output.status.success(), "the host was not prepared ({})", output.status);
    serde_json::from_slice(&output.stdout).context("cannot read the daemon's URL and key")
}

fn configure_user(path: &Path, config: &UserConfig) -> Result<()> {
    if UserConfig::read(path).is_ok_and(|existing| existing == *config) {
        say(format!("Kept {}", path.display()));
        return Ok(());
    }
    if path.exists() {
        // It may hold the only copy of another daemon's key.
        let backup =
            path.with_extension(format!("toml.{}", chrono::Utc::now().format("%Y%m%dT%H%M%S%3f")));
        std::fs::rename(path, &backup)?;
        say(format!("Moved the previous configuration to {}", backup.display()));
    }
    install(path, toml::to_string(config)?.as_bytes(), 0o600)
}

/// Writes a file whole or not at all, unless it has that content already, and says so.
fn install(path: &Path, content: &[u8], mode: u32) -> Result<()> {
    if std::fs::read(path).is_ok_and(|existing| existing == content) {
        return Ok(());
    }
    let write = || -> Result<()> {
        let directory = path.parent().context("it is not a file's path")?;
        std::fs::create_dir_all(directory)?;
        let mut file = tempfile::NamedTempFile::new_in(directory)?;
        file.write_all(content)?;
        rustix::fs::fchmod(&file, rustix::fs::Mode::from_raw_mode(mode))?;
        file.as_file().sync_all()?;
        Ok(file.persist(path).map(drop)?)
    };
    write().with_context(|| format!("cannot install {}", path.display()))?;
    say(format!("Wrote {}", path.display()));
    Ok(())
}

/// Runs a tool with its output on stderr, since stdout may be the pipe for the key.
fn run_tool(command: &mut Command) -> Result<()> {
    let name = command.get_program().display().to_string();
    let status = command.stdin(Stdio::null()).stdout(std::io::stderr()).status();
    let status = status.with_context(|| format!("cannot run {name}"))?;
    ensure!(status.success(), "{name} failed ({status})");
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    #[test]
    fn the_users_file_is_private_and_an_old_key_is_kept() {
        let home = tempfile::tempdir().unwrap();
        let path = home.path().join("blastwall/config.toml");
        for (key, files) in [("one", 1), ("one", 1), ("two", 2)] {
            let config =
                UserConfig { url: Some("http://a.test".into()), api_key: Some(key.into()) };
            configure_user(&path, &config).unwrap();
            assert!(UserConfig::read(&path).unwrap() == config);
            assert_eq!(path.metadata().unwrap().mode() & 0o777, 0o600);
            assert_eq!(path.parent().unwrap().read_dir().unwrap().count(), files);
        }
    }
}
