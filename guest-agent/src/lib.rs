//! The agent: `/init` of the initramfs, and PID 1 for as long as the guest lives.
//!
//! One thread serves every request, each in a task of its own, so a panic ends only that request.
//! An idle agent has no timer running.

mod account;
mod boot;
mod confine;
mod dial;
mod disk;
mod dispatch;
mod failure;
mod files;
mod identity;
mod link;
mod modules;
mod process;
mod severed;
mod sys;
mod trust;
mod usage;

use std::fmt;
use std::io::Write;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Context, anyhow};
use rustix::system::{RebootCommand, reboot};

use crate::boot::Cmdline;
use crate::dispatch::Guest;

/// The agent's own files, in memory.
const RUN_DIRECTORY: &str = "/run/blastwall";

/// Returns only as the kernel's module loader, or where it refuses to run and has changed nothing.
pub fn run() -> ExitCode {
    if let Some(name) = modules::requested() {
        return if modules::load(&name).is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE };
    }
    let Some(cmdline) = boot::guest_cmdline() else {
        log(format_args!("fatal: runs only as PID 1 of a kernel started with blastwall.link="));
        return ExitCode::FAILURE;
    };
    let outcome = std::panic::catch_unwind(|| boot_and_serve(&cmdline));
    if let Err(error) = outcome.unwrap_or_else(|_| Err(anyhow!("panicked"))) {
        log(format_args!("fatal: {error:#}"));
    }
    let _ = rustix::termios::tcdrain(rustix::stdio::stderr());
    // A reboot ends the VMM, which a power-off does not under Firecracker.
    let _ = reboot(RebootCommand::Restart);
    ExitCode::FAILURE
}

fn boot_and_serve(cmdline: &str) -> anyhow::Result<()> {
    let cmdline = Cmdline::parse(cmdline)?;
    let (disk, image) = boot::bring_up(&cmdline)?;
    let confiner = confine::Confiner::new(image, disk.path());
    let renewable = identity::Renewable::install()?;
    boot::mounts::share_all()?;
    let changes = Arc::new(files::Changes::new(disk.upper(), disk.is_new));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let _entered = runtime.enter();
    let processes = process::Processes::new()?;
    let guest = Arc::new(Guest { disk, changes, renewable, confiner, processes });
    let mut channels = link::listen(cmdline.medium)?;
    // A task, unlike the future given to `block_on`, is woken without a system call.
    let accepting = tokio::spawn(async move {
        while let Some(channel) = channels.recv().await {
            tokio::spawn(dispatch::serve(guest.clone(), channel));
        }
    });
    runtime.block_on(accepting).context("accept requests")?;
    Err(anyhow!("the link to the host has ended"))
}

/// Writes one line to the console, in one piece so that the kernel's messages do not split it.
fn log(message: fmt::Arguments) {
    let _ = std::io::stderr().write_all(format!("blastwall-agent: {message}\n").as_bytes());
}
