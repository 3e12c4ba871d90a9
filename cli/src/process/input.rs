//! Forwards standard input. A piece is sent again only when none of it can have arrived, so a
//! command never reads a byte twice, nor an end of input after a hole.

use std::io::IsTerminal;
use std::pin::pin;

use anyhow::{Context, Result};
use bytes::Bytes;
use futures::StreamExt;
use reqwest::{Method, RequestBuilder};
use rustix::fs::{fstat, stat};

use super::Process;
use crate::client::{ApiError, Backoff, Client};
use crate::console;

const CLOSED: &str = "stdin_closed";

pub fn is_wanted(interactive: bool) -> bool {
    if std::io::stdin().is_terminal() {
        return interactive;
    }
    match (fstat(std::io::stdin()), stat("/dev/null")) {
        (Ok(stdin), Ok(null)) => (stdin.st_dev, stdin.st_ino) != (null.st_dev, null.st_ino),
        _ => true,
    }
}

pub(super) async fn forward(process: &Process<'_>) -> Result<()> {
    let (client, route) = (process.client, process.route("stdin").await);
    if feed(client, &route).await? { close(client, &route).await } else { Ok(()) }
}

fn write(client: &Client, route: &str, bytes: Bytes, close: bool) -> RequestBuilder {
    client.request(Method::POST, route).query(&[("close", close)]).body(bytes)
}

/// Sends all of standard input, and says whether the process took it all.
pub async fn feed(client: &Client, route: &str) -> Result<bool> {
    let request = |bytes| write(client, route, bytes, false);
    let mut pieces = pin!(console::read_stdin().ready_chunks(16));
    while let Some(chunks) = pieces.next().await {
        let chunks: Result<Vec<_>, _> = chunks.into_iter().collect();
        let piece = Bytes::from(chunks.context("cannot read standard input")?.concat());
        let mut backoff = Backoff::default();
        while let Err(error) = client.send(request(piece.clone())).await {
            match error {
                ApiError::Unreachable { .. } => backoff.wait(error).await?,
                error if error.is(CLOSED) => return Ok(false),
                // A refusal that comes while the piece is being sent can look like a cut.
                error => match client.call(|| request(Bytes::new())).await {
                    Err(refusal) if refusal.is(CLOSED) => return Ok(false),
                    _ => return Err(error).context("part of standard input may not have arrived"),
                },
            }
        }
    }
    Ok(true)
}

pub async fn close(client: &Client, route: &str) -> Result<()> {
    match client.call(|| write(client, route, Bytes::new(), true)).await {
        Err(error) if !error.is(CLOSED) => Err(error).context("cannot close the command's input"),
        _ => Ok(()),
    }
}
