//! Named steps at which a test can fail or kill the daemon.
//!
//! Off unless `BLASTWALL_FAULT_DIR` names a directory that the daemon's user can write. Then each
//! step's name is appended to `trace` there, and a file `kill.STEP` or `fail.STEP` fires once.

use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::LazyLock;

static DIR: LazyLock<Option<PathBuf>> =
    LazyLock::new(|| std::env::var_os("BLASTWALL_FAULT_DIR").map(PathBuf::from));

pub fn step(name: &str) -> io::Result<()> {
    let Some(dir) = &*DIR else { return Ok(()) };
    let mut trace = std::fs::File::options().create(true).append(true).open(dir.join("trace"))?;
    trace.write_all(format!("{name}\n").as_bytes())?;
    let armed = |action: &str| std::fs::remove_file(dir.join(format!("{action}.{name}"))).is_ok();
    if armed("kill") {
        rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL)?;
    }
    if armed("fail") {
        return Err(io::Error::other(format!("injected fault at {name}")));
    }
    Ok(())
}
