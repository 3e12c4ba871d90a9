//! Connects a sandbox's traffic to its journal and its approvals.

use std::sync::Arc;

use blastwall_protocol::rest::{EventKind, Subject};
use futures::future::BoxFuture;

use crate::egress::{Overseer, Ruling};
use crate::journal::Journal;

pub struct Oversight {
    pub journal: Arc<Journal>,
}

impl Overseer for Oversight {
    fn report(&self, event: EventKind) {
        self.journal.record(event);
    }

    fn ask(&self, _: Subject, _: Option<String>) -> BoxFuture<'static, Ruling> {
        Box::pin(async { Ruling::Denied { why: "nobody can be asked".into() } })
    }
}
