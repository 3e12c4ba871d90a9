//! The deadline of a `run`'s sandbox, which stays a minute ahead of now, or of its `--timeout`.

use std::cell::Cell;
use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::time::{Instant, sleep};

use crate::client::Client;
use crate::console::note;

const LEASE: Duration = Duration::from_secs(60);
const RENEWAL: Duration = Duration::from_secs(15);
/// What a sandbox gets when its terminal is detached from.
const DETACHED: Duration = Duration::from_secs(15 * 60);

pub struct Lease {
    pub timeout: Option<Duration>,
    pub started: Cell<Option<Instant>>,
}

impl Lease {
    /// From now.
    pub fn length(&self) -> Duration {
        let used = self.started.get().map(|started| started.elapsed()).unwrap_or_default();
        self.timeout.unwrap_or_default().saturating_sub(used).saturating_add(LEASE)
    }

    pub async fn during<T>(&self, client: &Client, id: &str, work: impl Future<Output = T>) -> T {
        tokio::select! {
            result = work => result,
            never = keep_alive(client, id, self) => match never {},
        }
    }
}

pub async fn leave(client: &Client, id: &str, lease: &Lease) -> Result<()> {
    let ttl = Duration::from_secs(lease.length().max(DETACHED).as_secs());
    let extended = client.retrying(async || client.extend(id, ttl).await).await;
    extended.context("cannot put off the sandbox's deadline")?;
    let ttl = humantime::format_duration(ttl);
    note(
        "hint",
        format!("the sandbox expires in {ttl}; `blastwall update {id} --ttl` changes that"),
    );
    Ok(())
}

async fn keep_alive(client: &Client, id: &str, lease: &Lease) -> Infallible {
    let mut pause = RENEWAL;
    loop {
        sleep(pause).await;
        // A lasting failure shows in the command's output stream, which reports it.
        let renewed = client.extend(id, lease.length()).await.is_ok();
        pause = if renewed { RENEWAL } else { RENEWAL / 5 };
    }
}
