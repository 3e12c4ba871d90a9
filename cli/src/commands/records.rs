//! The files that `run` leaves behind: a learned policy and a receipt.
//! Each place is checked before the command starts, and nothing of the user's is lost to either:
//! a file of another kind is refused, and an earlier policy is kept under another name.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, ensure};
use blastwall_protocol::rest::{FilesystemPolicy, Receipt};
use serde_json::Value;

use crate::client::Client;
use crate::console::{self, note, shell_quote};
use crate::failure::{self, hinted};
use crate::output_file::{check_place, save};
use crate::policy_file::{self, PolicyFile};

const HEADER: &str = "# Learned from what one command did. Read it before you trust it.\n\n";
/// How often, and how far apart, a receipt is read while the sandbox's ending is being recorded.
const RECEIPT_LOOKS: u32 = 50;
const RECEIPT_PAUSE: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
#[command(next_help_heading = "Records")]
pub struct Records {
    /// Let through what no rule names, then write the narrowest policy that allows it, as TOML or
    /// as .json [default: blastwall-policy.toml]
    #[arg(long, value_name = "FILE", num_args = 0..=1)]
    #[arg(default_missing_value = "blastwall-policy.toml")]
    learn: Option<PathBuf>,
    /// Write the sandbox's receipt, as JSON
    #[arg(long, value_name = "FILE")]
    receipt: Option<PathBuf>,
}

impl Records {
    pub fn learns(&self) -> bool {
        self.learn.is_some()
    }

    pub fn check(&self) -> Result<()> {
        if let Some(path) = &self.learn {
            // In `--learn make test`, the file would be `make`.
            if policy_file::is_bare(path) {
                return Err(hinted(
                    format!("--learn took `{}` for its file", path.display()),
                    "give the file an extension such as .toml, and put `--` before the command",
                ));
            }
            ensure!(self.learn != self.receipt, "--learn and --receipt name the same file");
            check_place(path, "a policy", |path| PolicyFile::read(path).is_ok())?;
        }
        self.receipt.iter().try_for_each(|path| check_place(path, "a receipt", is_receipt))
    }

    /// Says whether all was written. `filesystem` is what the command had in the sandbox's stead.
    pub async fn write(
        &self,
        client: &Client,
        id: &str,
        filesystem: Option<FilesystemPolicy>,
        has_ended: bool,
    ) -> bool {
        let mut results = Vec::new();
        if let Some(path) = &self.learn {
            results.push((path, "policy suggest", learn(client, id, filesystem, path).await));
        }
        if let Some(path) = &self.receipt {
            results.push((path, "receipt", receipt(client, id, has_ended, path).await));
        }
        let mut written = true;
        for (path, verb, result) in results {
            if let Err(error) = result {
                let message = format!("cannot write {}: {error:#}", path.display());
                failure::report(&hinted(message, format!("`blastwall {verb} {id}` prints it")));
                written = false;
            }
        }
        written
    }
}

async fn learn(
    client: &Client,
    id: &str,
    filesystem: Option<FilesystemPolicy>,
    path: &Path,
) -> Result<()> {
    let mut policy = super::policy::suggested(client, id).await?;
    if let Some(filesystem) = filesystem {
        policy.filesystem = filesystem;
    }
    let text = if path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json")) {
        console::json(&serde_json::to_string_pretty(&policy)?)
    } else {
        HEADER.to_owned() + &policy_file::to_toml(&policy)?
    };
    save(path, text.as_bytes(), |path| fs::read(path).is_ok_and(|old| old == text.as_bytes()))?;
    let path = shell_quote(&path.to_string_lossy());
    note(
        "note",
        format!("wrote the learned policy; read it, then enforce it with --policy {path}"),
    );
    Ok(())
}

async fn receipt(client: &Client, id: &str, has_ended: bool, path: &Path) -> Result<()> {
    let route = format!("sandboxes/{id}/receipt");
    let mut receipt: Value = client.get(&route).await?;
    for _ in 0..RECEIPT_LOOKS {
        if !(has_ended && receipt["ended"].is_null()) {
            break;
        }
        tokio::time::sleep(RECEIPT_PAUSE).await;
        receipt = client.get(&route).await?;
    }
    save(path, console::json(&serde_json::to_string_pretty(&receipt)?).as_bytes(), is_receipt)
}

fn is_receipt(path: &Path) -> bool {
    let file = fs::File::open(path).map(std::io::BufReader::new);
    file.is_ok_and(|file| serde_json::from_reader::<_, Receipt>(file).is_ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_of_the_users_is_lost() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("policy.toml");
        let records = Records { learn: Some(path.clone()), receipt: None };
        records.check().unwrap();
        fs::write(&path, "[package]").unwrap();
        assert!(records.check().unwrap_err().to_string().contains("is not a policy"));

        fs::write(&path, "[egress]").unwrap();
        records.check().unwrap();
        save(&path, b"second", |_| false).unwrap();
        save(&path, b"third", |_| false).unwrap();
        let read = |name| fs::read_to_string(directory.path().join(name)).unwrap();
        let kept = ["policy.toml.~1~", "policy.toml.~2~", "policy.toml"].map(read);
        assert_eq!(kept, ["[egress]", "second", "third"]);
    }
}
