//! Tells the user of what a sandbox's policy holds while their command runs, and asks them about it.
//! It polls, because the list of approvals is whole where a sandbox's events can be dropped.

mod prompt;
pub mod subject;

use std::cell::Cell;
use std::collections::HashSet;
use std::convert::Infallible;
use std::time::Duration;

use blastwall_protocol::rest::{Approval, ApprovalState, Exec, Page, Subject};
use reqwest::Method;
use serde::de::DeserializeOwned;
use tokio::time::sleep;

use crate::client::{ApiError, Client, decode};
use crate::console::{note, roughly, wire_name};
use crate::failure;
pub use prompt::Prompt;

const POLL: Duration = Duration::from_millis(500);
/// Characters of a subject that a notice or a prompt shows.
const SHOWN: usize = 1000;

pub struct Watch<'a> {
    client: &'a Client,
    sandbox: &'a str,
    exec: Exec,
    /// Whether to prompt, where there is a terminal.
    asks: Cell<bool>,
    holds_command: Cell<bool>,
}

impl<'a> Watch<'a> {
    pub fn new(client: &'a Client, sandbox: &'a str, exec: &Exec, asks: bool) -> Self {
        let exec = exec.clone();
        Self { client, sandbox, exec, asks: asks.into(), holds_command: false.into() }
    }

    /// Whether the command itself was waiting for an answer, at the last look.
    pub fn holds_command(&self) -> bool {
        self.holds_command.get()
    }

    pub async fn during<T>(&self, work: impl Future<Output = T>) -> T {
        tokio::select! {
            result = work => result,
            never = self.watch() => match never {},
        }
    }

    async fn watch(&self) -> Infallible {
        let route = format!("approvals?state=pending&sandbox_id={}&limit=100", self.sandbox);
        let mut met = HashSet::new();
        loop {
            sleep(POLL).await;
            let pending = match self.look::<Page<Approval>>(&route).await {
                Ok(page) => page.items,
                // This key may not read approvals.
                Err(error) if matches!(error.status(), Some(401..=404)) => {
                    return std::future::pending().await;
                }
                // A lasting failure shows in the command's output stream, which reports it.
                Err(_) => continue,
            };
            self.holds_command.set(pending.iter().any(|approval| self.is_own(&approval.subject)));
            met.retain(|id| pending.iter().any(|approval| approval.id == *id));
            for approval in pending.iter().rev().filter(|approval| self.concerns(approval)) {
                // An answer takes time and can cover others, so the list is then read again.
                if met.insert(approval.id.clone()) && self.meet(approval).await {
                    break;
                }
            }
        }
    }

    async fn look<T: DeserializeOwned>(&self, route: &str) -> Result<T, ApiError> {
        decode(self.client.send(self.client.bounded(Method::GET, route)).await?).await
    }

    fn is_own(&self, subject: &Subject) -> bool {
        matches!(subject, Subject::Command { command, argv, .. }
            if *command == self.exec.command && *argv == self.exec.argv)
    }

    /// Other clients' commands and proposals are theirs to report.
    fn concerns(&self, Approval { subject, .. }: &Approval) -> bool {
        matches!(subject, Subject::Connection { .. } | Subject::Request(_)) || self.is_own(subject)
    }

    /// Says whether there was a prompt.
    async fn meet(&self, approval: &Approval) -> bool {
        let Some(prompt) = self.asks.get().then(Prompt::open).flatten() else {
            announce(approval);
            return false;
        };
        let choice = tokio::select! {
            choice = prompt.ask(approval) => choice,
            state = self.closed(approval) => {
                prompt.say(&format!("\nno longer waiting: {}\n", wire_name(state))).await;
                return true;
            }
        };
        let Some((verb, answer)) = choice else {
            self.asks.set(false);
            announce(approval);
            return true;
        };
        match self.client.decide(&approval.id, verb, &answer).await {
            Ok(_) => self.holds_command.set(false),
            Err(error) => {
                failure::report(&error);
                let refusal = error.downcast_ref::<ApiError>();
                if refusal.is_some_and(|refusal| refusal.is("scope_missing")) {
                    self.asks.set(false);
                }
                if !refusal.is_some_and(|refusal| refusal.is("approval_closed")) {
                    announce(approval);
                }
            }
        }
        true
    }

    /// Waits until it is answered elsewhere, expires or is withdrawn.
    async fn closed(&self, approval: &Approval) -> ApprovalState {
        loop {
            sleep(POLL).await;
            match self.look::<Approval>(&format!("approvals/{}", approval.id)).await {
                Ok(now) if now.state != ApprovalState::Pending => return now.state,
                Err(error) if error.status() == Some(404) => return ApprovalState::Withdrawn,
                _ => {}
            }
        }
    }
}

fn announce(Approval { id, subject, expires_at, .. }: &Approval) {
    let left = roughly(*expires_at - chrono::Utc::now());
    note("held", subject::shorten(&subject::subject(subject), SHOWN));
    note("hint", format!("to let it through, within {left}: blastwall approval approve {id}"));
}
