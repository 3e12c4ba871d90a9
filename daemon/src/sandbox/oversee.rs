//! Connects a sandbox's traffic to its journal and its approvals.

use std::sync::{Arc, OnceLock, Weak};

use blastwall_protocol::rest::{EventKind, Subject};
use futures::future::BoxFuture;

use super::approval;
use super::handle::Sandbox;
use crate::egress::{Grounds, Overseer, Ruling};
use crate::journal::Journal;

pub struct Oversight {
    pub journal: Arc<Journal>,
    /// Weak, since the sandbox holds the session that holds this.
    pub sandbox: OnceLock<Weak<Sandbox>>,
}

impl Overseer for Oversight {
    fn report(&self, event: EventKind) {
        self.journal.record(event);
    }

    fn ask(&self, subject: Subject, grounds: Grounds) -> BoxFuture<'static, Ruling> {
        let sandbox = self.sandbox.get().and_then(Weak::upgrade);
        Box::pin(async {
            match sandbox {
                Some(sandbox) => approval::ask(&sandbox, subject, grounds).await,
                None => Ruling::Denied { why: "the sandbox has ended".into() },
            }
        })
    }
}
