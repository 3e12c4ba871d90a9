//! Says why the rules refuse something, before the kernel refuses it half way and without a reason.
//!
//! Nothing is enforced here: a path may change after it has been judged.

use std::fs::Metadata;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::plan::{Plan, is_within};
use super::resolve::resolve;

const PATHS_NAMED: usize = 8;

pub struct View {
    pub(super) plan: Plan,
    pub(super) cover_device: u64,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Use {
    /// Of the entry itself, even a link.
    Inspect,
    Read,
    Write,
    /// Removing, renaming or replacing the entry itself.
    Unlink,
}

impl View {
    pub fn allow(&self, path: &Path, wanted: Use) -> io::Result<()> {
        let follow_last = matches!(wanted, Use::Read | Use::Write);
        // The operation will meet the same error, and report it.
        let Ok(resolved) = resolve(path, follow_last) else { return Ok(()) };
        self.objection(&resolved.path, wanted).map_or(Ok(()), |objection| {
            let message = format!("the filesystem rules {objection}");
            Err(io::Error::new(io::ErrorKind::PermissionDenied, message))
        })
    }

    pub fn is_cover(&self, metadata: &Metadata) -> bool {
        metadata.dev() == self.cover_device
    }

    /// Whether `path` leads to a file that is writable in a directory that is not.
    pub fn is_lone_file(&self, path: &Path) -> bool {
        resolve(path, true).is_ok_and(|resolved| self.plan.writable.contains(&resolved.path))
    }

    fn objection(&self, path: &Path, wanted: Use) -> Option<String> {
        let Plan { writable, hidden, pinned } = &self.plan;
        if let Some(top) = hidden.iter().find(|top| path.starts_with(top)) {
            return Some(format!("hide {}", top.display()));
        }
        match wanted {
            Use::Inspect | Use::Read => None,
            _ if writable.is_empty() => Some("allow no changes".to_owned()),
            _ if !is_within(path, writable) => {
                let named = writable.iter().take(PATHS_NAMED).map(|top| top.to_string_lossy());
                let more = if writable.len() > PATHS_NAMED { " and more" } else { "" };
                Some(format!("allow changes only in {}{more}", Vec::from_iter(named).join(", ")))
            }
            Use::Write => None,
            Use::Unlink if pinned.contains(path) => {
                Some(format!("keep {} in place, since it leads to a hidden path", path.display()))
            }
            Use::Unlink => writable.iter().any(|top| top == path).then(|| {
                format!("keep {} in place, since its directory is not writable", path.display())
            }),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_refusal_has_its_reason() {
        let plan = Plan {
            writable: vec!["/tmp".into(), "/w".into()],
            hidden: vec!["/w/a/key".into()],
            pinned: ["/w/a".into()].into(),
        };
        let view = View { plan, cover_device: 0 };
        for (path, wanted, reason) in [
            ("/w/a/key/x", Use::Inspect, "hide /w/a/key"),
            ("/w/a/keys", Use::Unlink, ""),
            ("/etc", Use::Read, ""),
            ("/etc", Use::Write, "allow changes only in /tmp, /w"),
            ("/w/a", Use::Write, ""),
            ("/w/a", Use::Unlink, "keep /w/a in place, since it leads to a hidden path"),
            ("/tmp", Use::Unlink, "keep /tmp in place, since its directory is not writable"),
        ] {
            assert_eq!(view.objection(path.as_ref(), wanted).unwrap_or_default(), reason, "{path}");
        }
    }
}
