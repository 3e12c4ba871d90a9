//! How a sandbox's files differ from its template's.

use blastwall_protocol::guest::Request;

use super::{Caller, Download, Error, Result, Scope, Service, check};

impl Service {
    /// An OCI layer, as long as the guest cares to make it and no more trustworthy than any other.
    /// It passes over filesystem rules, so only a build gets one, of a sandbox of its own.
    pub async fn export_changes(&self, caller: &Caller, id: &str) -> Result<Download> {
        caller.need(Scope::Use)?;
        let sandbox = self.live(caller, id).await?;
        if caller.work.is_none() || sandbox.record.borrow().settings.work != caller.work {
            return Err(Error::SandboxNotFound(check::excerpt(id)));
        }
        let (agent, hold) = sandbox.reach().await?;
        let channel = agent.open(&Request::Export).await.map_err(Error::on_channel)?;
        Ok(Download::on(channel, sandbox.journal.clone(), hold))
    }
}
