//! Gets a run's changes out of its sandbox, or else keeps the sandbox, which then has the only copy.

use std::path::Path;
use std::time::Duration;

use anyhow::{Result, anyhow};
use blastwall_protocol::rest::{Sandbox, SendSignal, Signal, State};
use reqwest::Method;

use crate::client::{Client, process_route};
use crate::console::{note, shell_quote};
use crate::signals::{self, Signals};
use crate::transfer::Files;
use crate::worktree::{Fetched, Worktree};

/// What a kept sandbox has each time it is woken, before it pauses again.
const AWAKE: Duration = Duration::from_secs(15 * 60);
const MAX_PROCESSES: usize = 100;

pub async fn fetch(
    client: &Client,
    sandbox: &str,
    (worktree, root): (&Worktree, &Path),
    signals: &mut Signals,
) -> Result<Fetched> {
    let fetching = async {
        stop_processes(client, sandbox).await?;
        // Root can read what the command made through sudo.
        worktree.fetch(&Files { client, sandbox, user: Some("root") }, root).await
    };
    signals.race(fetching).await.unwrap_or(Err(anyhow!("interrupted")))
}

/// A command that outlasted its signal would go on writing.
async fn stop_processes(client: &Client, sandbox: &str) -> Result<()> {
    for process in client.processes(sandbox, MAX_PROCESSES).await? {
        if process.exit.is_none() {
            let route = process_route(sandbox, &process.id, "signal");
            let kill = SendSignal { signal: Signal::Number(signals::KILL) };
            // It may have just ended. Any other failure shows in the reading that follows.
            let _ = client.send(client.bounded(Method::POST, &route).json(&kill)).await;
        }
    }
    Ok(())
}

/// Its deadline would pause it too, so a failure here loses nothing. Says whether it has ended.
pub async fn keep(client: &Client, id: &str, root: &Path, private_daemon: bool) -> bool {
    let route = format!("sandboxes/{id}");
    if let Ok(Sandbox { state: State::Ended, .. }) = client.get(&route).await {
        note("note", format!("the sandbox has ended; `blastwall inspect {id}` says why"));
        return true;
    }
    let _ = client.extend(id, AWAKE).await;
    match client.post::<Sandbox>(&format!("{route}/pause"), &serde_json::json!({})).await {
        Ok(_) => note("note", format!("sandbox {id} is kept, paused, with the changes in it")),
        Err(error) => note("warning", format!("sandbox {id} is left to pause later: {error:#}")),
    }
    let source = shell_quote(&format!("{id}:{}", root.display()));
    let first = if private_daemon { "after `blastwall setup`, " } else { "" };
    let copy = format!("`blastwall cp {source} NEW_DIR` copies them out, unchecked");
    note("hint", format!("{first}{copy}; `blastwall rm {id}` then destroys it"));
    false
}
