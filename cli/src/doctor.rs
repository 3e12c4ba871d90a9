//! `blastwall doctor`.

use anyhow::Result;
use blastwall_daemon::config::VmmKind;
use blastwall_daemon::doctor::{self, Check, QEMU_POINTER, Status};

use crate::console;
use crate::serve::{AGENT, HostArgs};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    host: HostArgs,
    /// Do not boot and restore a guest
    #[arg(long)]
    quick: bool,
    /// Print the checks as JSON
    #[arg(long)]
    json: bool,
}

pub fn main(args: Args) -> Result<u8> {
    let (config, file) = match args.host.load().and_then(|both| both.0.check().map(|()| both)) {
        Ok(both) => both,
        Err(error) => return Ok(crate::serve::report(&error)),
    };
    let passed = |checks: &[Check]| checks.iter().all(|check| check.status != Status::Failed);
    let mut checks = doctor::quick(&config);
    if !args.quick && passed(&checks) {
        console::say("Booting and restoring a guest");
        checks.push(doctor::trial(&config, AGENT));
    }
    checks.extend(doctor::advice(&config, file.path.as_deref()));
    let ok = passed(&checks);
    let stuck =
        |check: &Check| check.status == Status::Failed && matches!(check.name, "kvm" | "cgroups");
    let hint =
        (config.vmm == VmmKind::Firecracker && checks.iter().any(stuck)).then_some(QEMU_POINTER);
    if args.json {
        console::print_json(
            &serde_json::json!({"ok": ok, "vmm": config.vmm, "checks": checks, "hint": hint}),
        )?;
    } else {
        let lines: Vec<_> =
            checks.iter().map(describe).chain(hint.map(|hint| format!("\n{hint}"))).collect();
        lines.join("\n").lines().try_for_each(console::print)?;
    }
    Ok((!ok).into())
}

fn describe(check: &Check) -> String {
    let status = match check.status {
        Status::Ok => "ok",
        Status::Warning => "warning",
        Status::Failed => "FAILED",
    };
    let fix = check.fix.as_ref().map(|fix| format!("\n{:17}fix: {fix}", "")).unwrap_or_default();
    format!("{status:8} {:7} {}{fix}", check.name, check.detail)
}
