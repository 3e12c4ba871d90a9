//! `blastwall drain`. The daemon holds the state, so ending this command does not end the drain.

use std::time::Duration;

use anyhow::Result;
use blastwall_protocol::rest::{Drain, StartDrain};
use reqwest::Method;

use crate::client::{Client, decode};
use crate::connection::Connection;
use crate::{console, options};

const POLL: Duration = Duration::from_secs(1);
const TIMED_OUT: u8 = 124;
const HELP: &str = "\
Needs an operator's key. Exits with 0 once nothing runs, and with 124 if the time runs out.
The daemon refuses new work until --undo or its next start.

Example:
  blastwall drain --pause --timeout 10m && sudo reboot";

#[derive(clap::Args)]
#[command(after_help = HELP)]
pub struct Args {
    /// Pause running sandboxes, in place of waiting for them to end
    #[arg(long)]
    pause: bool,
    /// Stop waiting after this long [default: no limit]
    #[arg(long, value_name = "TIME", value_parser = options::duration)]
    timeout: Option<Duration>,
    /// Do not wait for what still runs
    #[arg(long, conflicts_with = "timeout")]
    no_wait: bool,
    /// Take new work again
    #[arg(long, conflicts_with_all = ["pause", "timeout", "no_wait"])]
    undo: bool,
    /// Only show whether the daemon drains, and what runs
    #[arg(long, conflicts_with_all = ["pause", "timeout", "no_wait", "undo"])]
    status: bool,
    /// Print the last state as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connection: Connection,
}

pub async fn main(args: Args) -> Result<u8> {
    let client = args.connection.client().await?;
    let (state, code) = if args.undo {
        (decode(client.call(|| client.bounded(Method::DELETE, "drain")).await?).await?, 0)
    } else if args.status {
        (client.get("drain").await?, 0)
    } else {
        // Outside the time limit, so that even a short one leaves the daemon draining.
        client.post::<Drain>("drain", &StartDrain { pause: false }).await?;
        let limit = args.timeout.unwrap_or(Duration::MAX);
        match tokio::time::timeout(limit, follow(&client, &args)).await {
            Ok(outcome) => outcome?,
            Err(_) => {
                console::note("error", "the time ran out; `blastwall drain --undo` ends the drain");
                (client.get("drain").await?, TIMED_OUT)
            }
        }
    };
    match args.json {
        true => console::print_json(&state)?,
        false => console::print(&describe(&state))?,
    }
    Ok(code)
}

async fn follow(client: &Client, args: &Args) -> Result<(Drain, u8)> {
    let mut shown = String::new();
    loop {
        let mut state: Drain = client.get("drain").await?;
        if !state.draining {
            console::note("error", "the drain was undone, or the daemon has restarted");
            return Ok((state, 1));
        }
        // Each time, since a create that was under way may have finished since.
        if args.pause && !state.running_sandboxes.is_empty() {
            state = client.post("drain", &StartDrain { pause: true }).await?;
        }
        for (id, reason) in &state.not_paused {
            console::note("error", format!("cannot pause {id}: {reason}"));
        }
        let failed = !state.not_paused.is_empty();
        if state.idle || args.no_wait || failed {
            return Ok((state, failed.into()));
        }
        let line = describe(&state);
        if line != shown {
            console::say(&line);
            shown = line;
        }
        tokio::time::sleep(POLL).await;
    }
}

fn describe(state: &Drain) -> String {
    let count = |(tenant, count): (&String, &u64)| format!("sandboxes of {tenant} ({count})");
    let mut running: Vec<_> = state.running_sandboxes.iter().map(count).collect();
    running.extend(state.runs_busy.then(|| "runs".to_owned()));
    running.extend(state.builds_busy.then(|| "builds".to_owned()));
    let running = match (state.idle, running.is_empty()) {
        (true, _) => "nothing".to_owned(),
        (false, true) => "a request".to_owned(),
        (false, false) => running.join(", "),
    };
    let mode = if state.draining { "Draining" } else { "Taking new work" };
    format!("{mode}. Running: {running}. Paused sandboxes: {}.", state.paused_sandboxes)
}
