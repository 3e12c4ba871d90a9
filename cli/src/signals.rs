//! The signals that ask a client to stop: SIGINT, SIGTERM and SIGHUP.

use anyhow::{Context, Result};
use rustix::process::Signal as Number;
use tokio::signal::unix::{Signal, SignalKind, signal};

pub const HUP: i32 = Number::HUP.as_raw();
const INT: i32 = Number::INT.as_raw();
const TERM: i32 = Number::TERM.as_raw();
pub const CONT: i32 = Number::CONT.as_raw();
pub const QUIT: i32 = Number::QUIT.as_raw();
pub const KILL: i32 = Number::KILL.as_raw();
pub const PIPE: i32 = Number::PIPE.as_raw();

/// What a shell reports for a process that the signal ended.
pub fn exit_code(signal: i32) -> u8 {
    u8::try_from(signal.saturating_add(128)).unwrap_or(u8::MAX)
}

/// Once this exists, the signals no longer end the process.
pub struct Signals(Vec<(i32, Signal)>);

impl Signals {
    pub fn catch() -> Result<Self> {
        let numbers: &[i32] = if under_nohup() { &[INT, TERM] } else { &[INT, TERM, HUP] };
        let streams = numbers.iter().map(|&n| Ok((n, signal(SignalKind::from_raw(n))?)));
        streams.collect::<Result<_>>().map(Self).context("cannot catch signals")
    }

    pub async fn next(&mut self) -> i32 {
        std::future::poll_fn(|context| {
            let mut streams = self.0.iter_mut();
            streams
                .find_map(|(number, stream)| {
                    stream.poll_recv(context).is_ready().then_some(*number)
                })
                .map_or(std::task::Poll::Pending, std::task::Poll::Ready)
        })
        .await
    }

    /// The work's result, or the signal that came first.
    pub async fn race<T>(&mut self, work: impl Future<Output = T>) -> Result<T, i32> {
        tokio::select! {
            result = work => Ok(result),
            signal = self.next() => Err(signal),
        }
    }
}

fn under_nohup() -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let ignored = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    let mask = ignored.and_then(|hex| u64::from_str_radix(hex.trim(), 16).ok());
    mask.is_some_and(|mask| mask & (1 << (HUP - 1)) != 0)
}
