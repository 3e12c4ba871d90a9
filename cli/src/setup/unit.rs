//! The systemd unit: the package's own, or a copy of it that names this binary and configuration.

use std::path::Path;

use anyhow::{Context, Result};
use blastwall_daemon::config::DEFAULT_FILE;

const TEXT: &str = include_str!("../../../deploy/systemd/blastwall.service");
const PACKAGED_BINARY: &str = "/usr/bin/blastwall";
const PACKAGED_UNIT: &str = "/usr/lib/systemd/system/blastwall.service";
const OWN_BINARY: &str = "/usr/local/bin/blastwall";
const OWN_UNIT: &str = "/etc/systemd/system/blastwall.service";

pub fn exists() -> bool {
    [PACKAGED_UNIT, OWN_UNIT].iter().any(|unit| Path::new(unit).exists())
}

pub fn install(config: &Path) -> Result<()> {
    let own = std::env::current_exe()?;
    // A copy of the package's binary would not be upgraded with it.
    let is_packaged = own == Path::new(PACKAGED_BINARY) && Path::new(PACKAGED_UNIT).exists();
    if !is_packaged {
        super::install(Path::new(OWN_BINARY), &std::fs::read(own)?, 0o755)?;
    } else if config == Path::new(DEFAULT_FILE) && !Path::new(OWN_UNIT).exists() {
        return Ok(());
    }
    let binary = if is_packaged { PACKAGED_BINARY } else { OWN_BINARY };
    super::install(Path::new(OWN_UNIT), text(binary, config)?.as_bytes(), 0o644)
}

fn text(binary: &str, config: &Path) -> Result<String> {
    let config = config.to_str().filter(|path| !path.contains(char::is_control));
    let config = config.context("systemd cannot take the configuration file's path")?;
    let quoted =
        config.replace('\\', r"\\").replace('"', "\\\"").replace('%', "%%").replace('$', "$$");
    Ok(TEXT.replacen(
        &format!("ExecStart={PACKAGED_BINARY} serve\n"),
        &format!("ExecStart={binary} serve --config \"{quoted}\"\n"),
        1,
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_unit_names_the_binary_and_any_path_as_text() {
        let unit = text("/opt/b", Path::new("/a \"%n\" $x")).unwrap();
        assert!(unit.contains(r#"ExecStart=/opt/b serve --config "/a \"%%n\" $$x""#), "{unit}");
    }
}
