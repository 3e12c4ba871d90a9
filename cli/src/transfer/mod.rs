//! Moves files between this host and a sandbox, in flat memory.

mod download;
mod pack;
mod read;
mod unpack;
mod upload;

pub use pack::{append_link, pack};
pub use unpack::save_below;

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use blastwall_protocol::rest::{FileInfo, FileType};
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};

use crate::client::{ApiError, Client, encode};

const CHUNK: usize = 256 << 10;
const MAX_LINKS: usize = 16;
/// Leaves out setuid, setgid and sticky.
const PERMISSIONS: u32 = 0o777;

/// One sandbox's files, as one of its users sees them.
pub struct Files<'a> {
    pub client: &'a Client,
    pub sandbox: &'a str,
    pub user: Option<&'a str>,
}

impl Files<'_> {
    pub fn route(&self, resource: &str, path: &Path) -> String {
        let user = self.user.map(|user| format!("&user={}", encode(user))).unwrap_or_default();
        let path = encode(path.as_os_str().as_bytes());
        format!("sandboxes/{}/{resource}?path={path}{user}", self.sandbox)
    }

    /// Does not follow a symbolic link.
    pub async fn entry(&self, path: &Path) -> Result<FileInfo, ApiError> {
        self.client.get(&self.route("files/stat", path)).await
    }

    /// Follows symbolic links, and also returns the path that they lead to.
    pub async fn stat(&self, path: &Path) -> Result<(PathBuf, FileInfo), ApiError> {
        let (mut path, mut links) = (path.to_owned(), 0);
        loop {
            let info = self.entry(&path).await?;
            match &info.link_target {
                Some(target) if info.kind == FileType::Symlink && links < MAX_LINKS => {
                    path.pop();
                    path.push(target);
                    links += 1;
                }
                _ => return Ok((path, info)),
            }
        }
    }
}

/// Drawn only when stderr is a terminal, and cleared when dropped.
fn progress(total: Option<u64>) -> ProgressBar {
    let template = match total {
        Some(_) => "{wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}",
        None => "{spinner} {bytes} {bytes_per_sec}",
    };
    ProgressBar::with_draw_target(total, ProgressDrawTarget::stderr())
        .with_style(ProgressStyle::with_template(template).unwrap_or(ProgressStyle::default_bar()))
        .with_finish(ProgressFinish::AndClear)
}
