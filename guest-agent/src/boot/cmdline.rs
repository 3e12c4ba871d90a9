//! What the host tells the agent on the kernel's command line.

use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use blastwall_protocol::guest::Medium;

pub struct Cmdline {
    pub medium: Medium,
    pub root: PathBuf,
    pub modules: PathBuf,
    pub scratch: PathBuf,
}

impl Cmdline {
    pub fn is_ours(text: &str) -> bool {
        value(text, "blastwall.link").is_ok()
    }

    pub fn parse(text: &str) -> anyhow::Result<Self> {
        let medium = match value(text, "blastwall.link")? {
            "vsock" => Medium::Vsock,
            "serial" => Medium::Serial,
            other => bail!("blastwall.link is `{other}`, not `vsock` or `serial`"),
        };
        let disks = value(text, "blastwall.disks")?;
        let names = disks.split(',').filter(|name| !name.is_empty());
        let devices: Vec<_> = names.map(|name| Path::new("/dev").join(name)).collect();
        let Ok([root, modules, scratch]) = <[_; 3]>::try_from(devices) else {
            bail!("blastwall.disks is `{disks}`, not three names such as `vda,vdb,vdc`");
        };
        Ok(Self { medium, root, modules, scratch })
    }
}

fn value<'a>(text: &'a str, key: &str) -> anyhow::Result<&'a str> {
    text.split_whitespace()
        .find_map(|word| word.strip_prefix(key)?.strip_prefix('='))
        .with_context(|| format!("the kernel's command line has no {key}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_the_link_and_the_disks() {
        let parsed = Cmdline::parse("quiet blastwall.link=vsock blastwall.disks=vdc,vdb,vda\n");
        let Cmdline { medium, root, scratch, .. } = parsed.unwrap();
        assert!(matches!(medium, Medium::Vsock));
        assert_eq!((root, scratch), ("/dev/vdc".into(), "/dev/vda".into()));
    }

    #[test]
    fn names_what_is_wrong() {
        for (text, cause) in [
            ("blastwall.link=tcp", "`tcp`"),
            ("blastwall.link=serial", "no blastwall.disks"),
            ("blastwall.link=serial blastwall.disks=vda,,vdc", "three names"),
        ] {
            assert!(Cmdline::parse(text).err().unwrap().to_string().contains(cause), "{text}");
        }
    }

    #[test]
    fn another_machine_is_not_ours() {
        assert!(!Cmdline::is_ours("root=/dev/sda1 not.blastwall.link=serial blastwall.links=1"));
    }
}
