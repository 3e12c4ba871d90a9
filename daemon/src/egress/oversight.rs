//! How a sandbox's traffic is reported, and how it is held for an answer.

use std::time::Duration;

use blastwall_protocol::rest::{EventKind, Subject};
use futures::future::BoxFuture;

pub trait Overseer: Send + Sync {
    /// Never waits.
    fn report(&self, event: EventKind);

    /// Always ends in bounded time. Dropping the future withdraws the question.
    fn ask(&self, subject: Subject, grounds: Grounds) -> BoxFuture<'static, Ruling>;
}

/// What an approver is told beside the subject.
#[derive(Default)]
pub struct Grounds {
    pub rule: Option<String>,
    pub reason: Option<String>,
    pub excerpt: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Ruling {
    /// What was approved for a period is cut when that has passed.
    Approved { remaining: Option<Duration> },
    /// `why` is for the guest to read.
    Denied { why: String },
}
