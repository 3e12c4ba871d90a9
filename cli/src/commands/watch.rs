//! `blastwall files watch`. Changes that a lost connection may have hidden are reported as a gap.

use std::path::Path;

use anyhow::{Result, bail};
use blastwall_protocol::rest::WatchEvent;
use reqwest::Method;

use crate::client::{ApiError, Backoff, Lines};
use crate::console::{self, note};
use crate::transfer::Files;

pub async fn watch(files: &Files<'_>, path: &Path, recursive: bool, json: bool) -> Result<()> {
    let client = files.client;
    let route = format!("{}&recursive={recursive}", files.route("files/watch", path));
    let (mut started, mut backoff) = (false, Backoff::default());
    loop {
        let error = match Lines::open(client, client.request(Method::GET, &route)).await {
            Ok(mut lines) => loop {
                match lines.next().await {
                    Ok(Some(WatchEvent::Start)) if started => show(WatchEvent::Gap, json)?,
                    Ok(Some(event)) => {
                        (started, backoff) = (true, Backoff::default());
                        show(event, json)?;
                    }
                    Ok(None) => break ApiError::Cut("the watch stopped".into()),
                    Err(error) => break error,
                }
            },
            Err(error) => error,
        };
        if !client.may_resume(&error) {
            return Err(error.into());
        }
        backoff.wait(error).await?;
    }
}

fn show(event: WatchEvent, json: bool) -> Result<()> {
    if json && !matches!(event, WatchEvent::Keepalive | WatchEvent::Unknown) {
        console::print_json_line(&event)?;
    }
    let (change, path) = match event {
        WatchEvent::End { reason } => bail!("the watch is over: {reason}"),
        _ if json => return Ok(()),
        WatchEvent::Created { path } => ("created", path),
        WatchEvent::Modified { path } => ("modified", path),
        WatchEvent::Removed { path } => ("removed", path),
        WatchEvent::MovedFrom { path } => ("moved_from", path),
        WatchEvent::MovedTo { path } => ("moved_to", path),
        WatchEvent::Attributes { path } => ("attributes", path),
        WatchEvent::Start => {
            note("note", "watching for changes");
            return Ok(());
        }
        WatchEvent::Gap => {
            note("warning", "changes may have been missed; list the directory again");
            return Ok(());
        }
        WatchEvent::Keepalive | WatchEvent::Unknown => return Ok(()),
    };
    console::print(&format!("{change} {path}"))
}
