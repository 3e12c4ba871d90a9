//! Builds the guest agent, which travels inside the `blastwall` binary.
//!
//! The agent needs its own target, profile and static linking, so it takes a second cargo. That one
//! has a target directory of its own, since the outer cargo holds the lock on the usual one.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

const PACKAGE: &str = "blastwall-guest-agent";
const PROFILE: &str = "guest";
const TARGET: &str = "x86_64-unknown-linux-gnu";

const SOURCES: [&str; 6] = [
    "guest-agent",
    "protocol/src/guest",
    "protocol/src/lib.rs",
    "protocol/Cargo.toml",
    "Cargo.toml",
    "Cargo.lock",
];

/// How clippy, coverage tools and the outer build would reach into the inner one.
const OUTER_SETTINGS: [&str; 6] = [
    "RUSTC_WRAPPER",
    "RUSTC_WORKSPACE_WRAPPER",
    "RUSTFLAGS",
    "CLIPPY_ARGS",
    "CLIPPY_CONF_DIR",
    "CARGO_INCREMENTAL",
];

fn main() -> Result<(), Box<dyn Error>> {
    if env::var_os("CARGO_FEATURE_DAEMON").is_none() {
        return Ok(());
    }
    let workspace = Path::new(&env::var("CARGO_MANIFEST_DIR")?).join("..");
    for source in SOURCES {
        println!("cargo:rerun-if-changed={}", workspace.join(source).display());
    }
    let out_dir = PathBuf::from(env::var("OUT_DIR")?);
    let target_dir = outer_target_dir(&out_dir).unwrap_or(&out_dir).join(PROFILE);

    let mut cargo = Command::new(env::var("CARGO")?);
    for name in OUTER_SETTINGS {
        cargo.env_remove(name);
    }
    let status = cargo
        .current_dir(&workspace)
        .args(["build", "--locked", "-p", PACKAGE, "--profile", PROFILE, "--target", TARGET])
        .arg("--target-dir")
        .arg(&target_dir)
        .env("CARGO_BUILD_BUILD_DIR", &target_dir)
        .env("CARGO_ENCODED_RUSTFLAGS", "-C\x1ftarget-feature=+crt-static")
        .stdout(io::stderr())
        .status()?;
    if !status.success() {
        return Err(format!("building the guest agent failed ({status})").into());
    }

    let agent = out_dir.join(PACKAGE);
    fs::copy(target_dir.join(TARGET).join(PROFILE).join(PACKAGE), &agent)?;
    println!("cargo:rustc-env=BLASTWALL_AGENT={}", agent.display());
    Ok(())
}

/// `OUT_DIR` is `<target directory>/<profile>/build/…`.
fn outer_target_dir(out_dir: &Path) -> Option<&Path> {
    out_dir.ancestors().find(|path| path.ends_with("build"))?.parent()?.parent()
}
