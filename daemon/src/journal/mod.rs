//! What happened in each sandbox.

use blastwall_protocol::rest::EventKind;

#[derive(Default)]
pub struct Journal {}

impl Journal {
    /// Never waits.
    pub fn record(&self, _kind: EventKind) {}
}
