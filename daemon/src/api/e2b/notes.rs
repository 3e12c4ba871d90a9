//! What E2B knows of a sandbox and the service does not, kept as notes in its record.

use blastwall_protocol::rest::{self, OnExpiry, State};
use serde::{Deserialize, Serialize};

use crate::limits;
use crate::sandbox::{Caller, Notes, Result, Service};

/// Its name holds the format's version.
pub const NOTE: &str = "e2b.1";
/// The network's settings as the client wrote them, less the headers. They can be long, so they are
/// apart from what every request reads.
pub const NETWORK: &str = "e2b.network.1";

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Note {
    /// Those that were given a token, the latest last. A signed URL names no key.
    pub keys: Vec<String>,
    /// The key by which anyone may reach its ports.
    pub public_by: Option<String>,
    pub masked_host: Option<String>,
    pub auto_resume: bool,
    /// How it resumes after it was paused at its deadline.
    pub boots_after_expiry: bool,
    /// Set while a client of this API has it paused: whether it must then boot.
    pub boots_after_pause: Option<bool>,
}

impl Note {
    pub fn parse(text: Option<&str>) -> Self {
        text.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default()
    }

    /// Only for a sandbox that the caller has been shown.
    pub fn of(service: &Service, id: &str) -> Self {
        Self::parse(id.parse().ok().and_then(|id| service.note(id, NOTE)).as_deref())
    }

    pub fn into_notes(self) -> Notes {
        [(NOTE.into(), serde_json::json!(self).to_string())].into()
    }

    pub async fn edit(
        service: &Service,
        caller: &Caller,
        id: &str,
        edit: impl FnOnce(&mut Self) + Send + 'static,
    ) -> Result<rest::Sandbox> {
        let edit = move |notes: &mut Notes| {
            let mut note = Self::parse(notes.get(NOTE).map(String::as_str));
            edit(&mut note);
            notes.extend(note.into_notes());
        };
        service.annotate(caller, id, edit).await
    }

    pub fn add_key(&mut self, key: String) {
        if !self.keys.contains(&key) {
            self.keys.push(key);
            self.keys.drain(..self.keys.len().saturating_sub(limits::SIGNING_KEYS));
        }
    }

    pub fn boots(&self) -> bool {
        self.boots_after_pause.unwrap_or(self.boots_after_expiry)
    }

    /// Whether only a `connect` may wake it. A pause that its client did not ask for, as when the
    /// host is short of memory, is none of the client's business.
    pub fn sleeps(&self, sandbox: &rest::Sandbox) -> bool {
        let asked_for = self.boots_after_pause.is_some() || sandbox.on_expiry == OnExpiry::Pause;
        is_paused(sandbox) && asked_for && (!self.auto_resume || self.boots())
    }
}

pub fn is_paused(sandbox: &rest::Sandbox) -> bool {
    matches!(sandbox.state, State::Pausing | State::Paused)
}
