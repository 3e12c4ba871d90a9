//! The routes that start and find processes.

use anyhow::Result;
use blastwall_protocol::rest::{Exec, Process};

use super::sandboxes::{ID_LENGTH, PAGE_SIZE, SEARCH_DEPTH};
use super::{Client, encode};
use crate::failure::hinted;

pub fn process_route(sandbox: &str, process: &str, action: &str) -> String {
    format!("sandboxes/{sandbox}/processes/{}/{action}", encode(process))
}

impl Client {
    pub async fn spawn(&self, sandbox: &str, exec: &Exec) -> Result<Process> {
        self.post(&format!("sandboxes/{sandbox}/processes"), exec).await
    }

    /// Newest first.
    pub async fn processes(&self, sandbox: &str, limit: usize) -> Result<Vec<Process>> {
        let route = format!("sandboxes/{sandbox}/processes?limit={}", limit.min(PAGE_SIZE));
        self.collect(&route, limit, |_| true).await
    }

    /// By its id, or a unique start or end of it.
    pub async fn process(&self, sandbox: &str, given: &str) -> Result<Process> {
        let part = given.trim().to_lowercase();
        if part.len() == ID_LENGTH {
            return Ok(self
                .get(&format!("sandboxes/{sandbox}/processes/{}", encode(part)))
                .await?);
        }
        let mut found = self.processes(sandbox, SEARCH_DEPTH).await?;
        found.retain(|Process { id, .. }| {
            !part.is_empty() && (id.starts_with(&part) || id.ends_with(&part))
        });
        let hint = format!("`blastwall ps {sandbox}` shows the ids");
        match found.len() {
            1 => Ok(found.remove(0)),
            0 => Err(hinted(format!("no process's id starts or ends with `{given}`"), hint)),
            count => Err(hinted(format!("`{given}` matches {count} processes"), hint)),
        }
    }
}
