//! What a front end keeps with a sandbox, for its own use. Forks inherit it.

use std::collections::BTreeMap;

use blastwall_protocol::rest;

use super::state::Request;
use super::{Caller, Result, Scope, Service};
use crate::id::Id;

pub type Notes = BTreeMap<String, String>;

impl Service {
    /// Asks for no key, since a note may say whose key to ask.
    pub fn note(&self, id: Id, name: &str) -> Option<String> {
        self.live_by_id(id)?.record.borrow().settings.notes.get(name).cloned()
    }

    /// On whichever node it is.
    pub async fn notes(&self, caller: &Caller, id: &str) -> Result<Notes> {
        Ok(self.record_of(caller, id).await?.settings.notes)
    }

    /// Of every tenant's live sandboxes.
    pub fn notes_called(&self, name: &str) -> Vec<(Id, String)> {
        let all = self.select(|record| record.settings.notes.contains_key(name));
        all.iter().filter_map(|sandbox| Some((sandbox.id, self.note(sandbox.id, name)?))).collect()
    }

    /// Writes nothing if `edit` changes nothing.
    pub async fn annotate(
        &self,
        caller: &Caller,
        id: &str,
        edit: impl FnOnce(&mut Notes) + Send + 'static,
    ) -> Result<rest::Sandbox> {
        caller.need_within(Scope::Sandboxes)?;
        self.change(caller, id, move |owner| {
            Box::pin(async move {
                owner.admit(Request::Update)?;
                let mut record = owner.record();
                let before = record.settings.notes.clone();
                edit(&mut record.settings.notes);
                if record.settings.notes == before {
                    Ok(())
                } else {
                    owner.commit(record, &[]).await
                }
            })
        })
        .await
    }
}
