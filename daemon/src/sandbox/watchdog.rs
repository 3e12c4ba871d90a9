//! Watches a running guest for silence and for idleness.

use std::sync::Arc;
use std::time::Duration;

use blastwall_protocol::guest::{Client, Reply, Request};
use tokio::time::{Instant, sleep, timeout};

use super::handle::Sandbox;
use super::violation;

const USUAL_INTERVAL: Duration = Duration::from_secs(10);
/// For a quiet guest that is not to be paused for it. The question is much of what it costs the host.
const RESTING_INTERVAL: Duration = Duration::from_secs(30);
/// A workload that uses less than one part in this many of a CPU is not busy.
const IDLE_CPU_RATIO: u32 = 50;

pub enum Alarm {
    Unresponsive,
    Idle,
}

pub async fn watch(sandbox: Arc<Sandbox>, agent: Client, patience: Duration) -> Alarm {
    let idle_limit = sandbox.record.borrow().settings.idle_pause_seconds.map(Duration::from_secs);
    let (mut last, mut quiet) = (None, false);
    loop {
        let Ok(cpu_micros) = timeout(patience, async {
            sleep(interval(patience, idle_limit, quiet)).await;
            workload_cpu_micros(&sandbox, &agent).await
        })
        .await
        else {
            return Alarm::Unresponsive;
        };
        let now = (Instant::now(), cpu_micros, sandbox.egress.bytes_moved());
        quiet =
            last.replace(now).is_some_and(|(then, cpu_then, bytes_then): (Instant, u64, u64)| {
                let used = Duration::from_micros(cpu_micros.saturating_sub(cpu_then));
                used < then.elapsed() / IDLE_CPU_RATIO && bytes_then == now.2
            });
        if !quiet {
            sandbox.activity.touch();
            // In case its VMM goes with the host, or while no daemon runs.
            sandbox.measure().await;
        } else if idle_limit.is_some_and(|limit| sandbox.activity.idle_for() >= limit) {
            return Alarm::Idle;
        }
    }
}

fn interval(patience: Duration, idle_limit: Option<Duration>, was_quiet: bool) -> Duration {
    let longest = match idle_limit {
        Some(limit) => USUAL_INTERVAL.min(limit / 2),
        None if was_quiet => RESTING_INTERVAL,
        None => USUAL_INTERVAL,
    };
    longest.min(patience / 2)
}

async fn workload_cpu_micros(sandbox: &Sandbox, agent: &Client) -> u64 {
    loop {
        match agent.call(&Request::Usage).await {
            Ok(Reply::Usage(usage)) => return usage.workload_cpu_micros,
            // Clients hold every channel. That is no fault of the guest's.
            Err(error) if error.kind() == std::io::ErrorKind::QuotaExceeded => return u64::MAX,
            Err(error) if error.kind() != std::io::ErrorKind::InvalidData => {}
            Ok(Reply::Failed(_)) => {}
            _ => violation::misspoke(&sandbox.journal, "a request for its usage"),
        }
        sleep(Duration::from_secs(1)).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_quiet_guest_with_no_idle_limit_is_asked_less_often() {
        for (patience, idle_limit, was_quiet, expected) in [
            (120, None, false, 10),
            (120, None, true, 30),
            (120, Some(600), true, 10),
            (120, Some(4), true, 2),
            (6, None, true, 3),
        ] {
            let seconds = Duration::from_secs;
            let found = interval(seconds(patience), idle_limit.map(seconds), was_quiet);
            assert_eq!(found, seconds(expected), "{patience} {idle_limit:?} {was_quiet}");
        }
    }
}
