//! Reads an answer that holds one JSON object a line.

use std::time::Duration;

use bytes::BytesMut;
use reqwest::header::ACCEPT;
use reqwest::{RequestBuilder, Response};
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use super::{ApiError, Client};

/// Four missed keepalives.
pub(super) const SILENCE_LIMIT: Duration = Duration::from_secs(60);
const NDJSON: &str = "application/x-ndjson";
const MAX_LINE: usize = 16 << 20;

/// For the next thing from a stream on which the daemon sends keepalives.
pub async fn unless_silent<T>(next: impl Future<Output = T>) -> Result<T, ApiError> {
    timeout(SILENCE_LIMIT, next).await.map_err(|_| ApiError::Cut("it stopped answering".into()))
}

pub struct Lines {
    answer: Response,
    buffer: BytesMut,
}

impl Lines {
    pub async fn open(client: &Client, request: RequestBuilder) -> Result<Self, ApiError> {
        let answer = unless_silent(client.send(request.header(ACCEPT, NDJSON))).await??;
        Ok(Self { answer, buffer: BytesMut::new() })
    }

    /// For a request that starts a command.
    pub async fn submit(client: &Client, request: RequestBuilder) -> Result<Self, ApiError> {
        let answer = client.submit(request.header(ACCEPT, NDJSON)).await?;
        Ok(Self { answer, buffer: BytesMut::new() })
    }

    /// `None` when the answer has ended whole.
    pub async fn next<T: DeserializeOwned>(&mut self) -> Result<Option<T>, ApiError> {
        let foreign = ApiError::Foreign(self.answer.status().as_u16());
        loop {
            if let Some(end) = self.buffer.iter().position(|&byte| byte == b'\n') {
                let line = self.buffer.split_to(end + 1);
                if line.trim_ascii().is_empty() {
                    continue;
                }
                return serde_json::from_slice(&line).map(Some).map_err(|_| foreign);
            }
            if self.buffer.len() >= MAX_LINE {
                return Err(foreign);
            }
            match unless_silent(self.answer.chunk()).await?.map_err(ApiError::cut)? {
                Some(chunk) => self.buffer.extend_from_slice(&chunk),
                None if self.buffer.is_empty() => return Ok(None),
                None => return Err(ApiError::Cut("the answer stopped within a line".into())),
            }
        }
    }
}
