//! The routes that start and find processes.

use std::time::Duration;

use anyhow::Result;
use blastwall_protocol::rest::{Exec, Process};
use reqwest::{Method, RequestBuilder, Response};
use tokio::time::{sleep, timeout};

use super::lines::SILENCE_LIMIT;
use super::sandboxes::{ID_LENGTH, PAGE_SIZE, SEARCH_DEPTH};
use super::{ApiError, Client, decode, encode, random_token, unless_silent};
use crate::failure::hinted;

/// How many probes in a row a daemon must miss to count as gone.
const PROBES: u32 = 3;
const HOLD_LIMIT: Duration = Duration::from_secs(7 * 24 * 3600);

pub fn process_route(sandbox: &str, process: &str, action: &str) -> String {
    format!("sandboxes/{sandbox}/processes/{}/{action}", encode(process))
}

impl Client {
    pub async fn spawn(&self, sandbox: &str, exec: &Exec) -> Result<Process> {
        let (route, key) = (format!("sandboxes/{sandbox}/processes"), random_token()?);
        let attempt = async || {
            let request = self.request(Method::POST, &route).header("Idempotency-Key", &key);
            unless_silent(decode(self.submit(request.json(exec)).await?)).await?
        };
        Ok(self.retrying(attempt).await?)
    }

    /// Sends a command. One that is held gets no answer until it is decided or its approval
    /// expires, and hanging up would withdraw it, so this waits for as long as the daemon is there.
    pub(super) async fn submit(&self, request: RequestBuilder) -> Result<Response, ApiError> {
        let gone = async {
            let mut missed = 0;
            while missed < PROBES {
                sleep(SILENCE_LIMIT / PROBES).await;
                missed = if self.probe("healthz").await { 0 } else { missed + 1 };
            }
        };
        tokio::select! {
            answer = self.send(request) => answer,
            _ = timeout(HOLD_LIMIT, gone) => Err(ApiError::Cut("it stopped answering".into())),
        }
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
