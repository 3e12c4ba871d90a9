//! The way to the REST API, which is over the network for stdio and within the daemon for HTTP.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use blastwall_protocol::rest::{CreateSandbox, Problem};
use bytes::Bytes;
use futures::TryStreamExt;
use futures::future::BoxFuture;
use futures::stream::BoxStream;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// For every request. It makes `exec` stream.
pub const ACCEPT: &str = "application/json, application/x-ndjson";
const ANSWER_BYTES: usize = 32 << 20;
/// One tool makes several requests at once, which a low `requests_per_second` would never admit.
const RATE_RETRIES: u32 = 3;

pub type Result<T, E = Failure> = std::result::Result<T, E>;
pub type Body = BoxStream<'static, Result<Bytes>>;

pub struct Request {
    pub method: &'static str,
    /// It follows `/v1/`, and is already percent-encoded.
    pub route: String,
    pub body: Bytes,
}

pub trait Daemon: Send + Sync {
    /// Sends once. Any answer but a success is a failure.
    fn send(&self, request: Request) -> BoxFuture<'_, Result<Body>>;

    /// What the user wants a new sandbox to be.
    fn recipe(&self) -> BoxFuture<'_, Result<CreateSandbox>>;
}

/// Why a tool did not do its work. The model reads it.
#[derive(Debug)]
pub enum Failure {
    Refused(Box<Problem>),
    Other(String),
}

impl Failure {
    pub fn new(text: impl fmt::Display) -> Self {
        Self::Other(text.to_string())
    }

    pub(crate) fn is(&self, code: &str) -> bool {
        matches!(self, Self::Refused(problem) if problem.code == code)
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let problem = match self {
            Self::Refused(problem) => problem,
            Self::Other(text) => return f.write_str(text),
        };
        write!(f, "{} ({})", problem.detail, problem.code)?;
        match (problem.status, &problem.hint) {
            // These hints say how to get more rights, which is not the model's business.
            (401 | 403, _) if !self.is("permission_denied") => {
                f.write_str("\nOnly the user can change this.")
            }
            (_, Some(hint)) => write!(f, "\nhint: {hint}"),
            (_, None) => Ok(()),
        }
    }
}

#[derive(Clone)]
pub(crate) struct Rest(pub Arc<dyn Daemon>);

impl Rest {
    pub async fn send(&self, method: &'static str, route: &str, body: Bytes) -> Result<Body> {
        let mut retries = 0;
        loop {
            match self.0.send(Request { method, route: route.into(), body: body.clone() }).await {
                Err(failure) if failure.is("rate_limited") && retries < RATE_RETRIES => {}
                answer => return answer,
            }
            retries += 1;
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }

    pub async fn open(&self, route: &str) -> Result<Body> {
        self.send("GET", route, Bytes::new()).await
    }

    pub async fn get<T: DeserializeOwned>(&self, route: &str) -> Result<T> {
        decode(self.open(route).await?).await
    }

    pub async fn submit(
        &self,
        method: &'static str,
        route: &str,
        body: &impl Serialize,
    ) -> Result<Body> {
        let body = serde_json::to_vec(body).map_err(Failure::new)?;
        self.send(method, route, body.into()).await
    }

    pub async fn post<T: DeserializeOwned>(&self, route: &str, body: &impl Serialize) -> Result<T> {
        decode(self.submit("POST", route, body).await?).await
    }

    pub async fn delete(&self, route: &str) -> Result<()> {
        self.send("DELETE", route, Bytes::new()).await.map(drop)
    }
}

/// `None` if there are more than `most` bytes.
pub(crate) async fn gather(mut body: Body, most: usize) -> Result<Option<Vec<u8>>> {
    let mut bytes = Vec::new();
    while let Some(chunk) = body.try_next().await? {
        if bytes.len() + chunk.len() > most {
            return Ok(None);
        }
        bytes.extend_from_slice(&chunk);
    }
    Ok(Some(bytes))
}

async fn decode<T: DeserializeOwned>(body: Body) -> Result<T> {
    let bytes = gather(body, ANSWER_BYTES).await?;
    parse(&bytes.ok_or_else(|| Failure::new("the daemon's answer is too large"))?)
}

pub(crate) fn parse<T: DeserializeOwned>(json: &[u8]) -> Result<T> {
    serde_json::from_slice(json)
        .map_err(|error| Failure::new(format!("cannot read the daemon's answer: {error}")))
}

/// For a query's value.
pub(crate) fn encode(text: &str) -> String {
    utf8_percent_encode(text, NON_ALPHANUMERIC).to_string()
}
