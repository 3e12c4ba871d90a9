//! `blastwall pause`, `resume`, `rollback` and `update`. Each changes one sandbox and prints it.

use anyhow::Result;
use blastwall_protocol::rest::{self, ResumeSandbox, Sandbox, UpdateSandbox};
use reqwest::Method;

use crate::client::{Client, decode};
use crate::connection::Connection;
use crate::console;
use crate::options::{self, Ttl};

#[derive(clap::Args)]
pub struct Target {
    /// The sandbox's id, or a unique start or end of it
    id: String,
    /// Print the whole sandbox as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connection: Connection,
}

#[derive(clap::Args)]
pub struct Resume {
    /// Boot from the disk: files are kept, and processes are not
    #[arg(long)]
    boot: bool,
    #[command(flatten)]
    target: Target,
}

#[derive(clap::Args)]
pub struct Rollback {
    #[command(flatten)]
    target: Target,
    /// The snapshot's name or id
    #[arg(help_heading = None)]
    snapshot: String,
}

#[derive(clap::Args)]
pub struct Update {
    /// The new deadline, counted from now, such as 1h, or `none`
    #[arg(long, value_name = "DURATION", value_parser = options::ttl)]
    ttl: Ttl,
    #[command(flatten)]
    target: Target,
}

impl Target {
    /// Also returns the sandbox's route.
    async fn find(&self) -> Result<(Client, String)> {
        let client = self.connection.client().await?;
        let route = format!("sandboxes/{}", client.resolve(&self.id).await?);
        Ok((client, route))
    }

    fn print(&self, sandbox: &Sandbox) -> Result<u8> {
        if self.json { console::print_json(sandbox) } else { console::print(&sandbox.id) }?;
        Ok(0)
    }
}

/// A sandbox that was booted from its disk looks whole, so the loss of its processes is said aloud.
pub fn mention_boot(Sandbox { id, boot_reason, .. }: &Sandbox) {
    if let Some(reason) = boot_reason {
        let text = format!("sandbox {id} was booted from its disk, without its processes");
        console::note("note", format!("{text}: {reason}"));
    }
}

pub async fn pause(target: Target) -> Result<u8> {
    let (client, route) = target.find().await?;
    target.print(&client.post(&format!("{route}/pause"), &serde_json::json!({})).await?)
}

pub async fn resume(Resume { boot, target }: Resume) -> Result<u8> {
    let (client, route) = target.find().await?;
    let request = ResumeSandbox { boot, wait_seconds: None };
    let sandbox: Sandbox = client.post(&format!("{route}/resume"), &request).await?;
    mention_boot(&sandbox);
    if boot && sandbox.boot_reason.is_none() {
        console::note("warning", "--boot had no effect: the sandbox was not paused");
    }
    target.print(&sandbox)
}

pub async fn roll_back(Rollback { target, snapshot }: Rollback) -> Result<u8> {
    let (client, route) = target.find().await?;
    let request = client.request(Method::POST, &format!("{route}/rollback"));
    // A second one would undo whatever others have done since the first.
    let answer = client.once(request.json(&rest::Rollback { snapshot_id: snapshot })).await?;
    let sandbox = decode(answer).await?;
    mention_boot(&sandbox);
    target.print(&sandbox)
}

pub async fn update(Update { ttl, target }: Update) -> Result<u8> {
    let (client, route) = target.find().await?;
    let change = UpdateSandbox { ttl_seconds: Some(ttl.0), labels: None };
    target.print(&client.patch(&route, &change).await?)
}
