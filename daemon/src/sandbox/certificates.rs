//! The certificates that a sandbox trusts. One from a snapshot has those of its first boot.

use blastwall_protocol::guest::{Frame, Request};

use super::files::done;
use super::{Caller, Result, Scope, Service};

impl Service {
    /// Adds those that the host has gained since, for the programs that start from now on.
    pub async fn renew_certificates(&self, caller: &Caller, id: &str) -> Result<()> {
        caller.need(Scope::Use)?;
        let sandbox = self.live(caller, id).await?;
        let (agent, _hold) = sandbox.reach().await?;
        let request = Request::Trust { certificates_pem: self.templates.trusted_pem.clone() };
        done(agent.call(&request).await.map(Frame::Message))
    }
}
