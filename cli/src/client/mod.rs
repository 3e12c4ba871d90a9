//! The REST client. Only requests that are safe to repeat are retried, and only for a bounded time.

mod lines;
mod output;
mod policies;
mod processes;
mod sandboxes;
mod socket;
mod trust;
mod uploads;

pub use lines::{Lines, unless_silent};
pub use output::Output;
pub use policies::{Verdict, named};
pub use processes::process_route;
pub use socket::{Socket, text_message};

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use blastwall_protocol::rest::{NODE_HEADER, Page, Problem, TENANT_HEADER};
use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderValue};
use reqwest::{Method, RequestBuilder, Response, StatusCode, Url};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::Instant;

use crate::failure::hinted;

/// Long enough for a daemon to restart.
const PATIENCE: Duration = Duration::from_secs(60);
/// Refusals that need nothing but time.
const PASSING: [&str; 5] =
    ["rate_limited", "database_unavailable", "storage_unavailable", "node_unavailable", "moved"];
const ANSWER_LIMIT: Duration = Duration::from_secs(120);
/// For a change that may wait for a snapshot to be built or written.
const CHANGE_LIMIT: Duration = Duration::from_secs(1800);

#[derive(Debug, thiserror::Error)]
pub enum ApiError {
    #[error("{}", if .0.detail.is_empty() { &.0.title } else { &.0.detail })]
    Refused(Box<Problem>),
    /// Nothing was sent.
    #[error("cannot reach the daemon at {url}: {cause}")]
    Unreachable { url: String, cause: String },
    /// The request may or may not have taken effect.
    #[error("lost the connection to the daemon: {0}")]
    Cut(String),
    #[error("the answer (HTTP {0}) is not one that a Blastwall daemon gives")]
    Foreign(u16),
}

impl ApiError {
    pub fn hint(&self) -> Option<&str> {
        match self {
            Self::Refused(problem) => problem.hint.as_deref(),
            Self::Unreachable { cause, .. } if cause.contains("certificate") => {
                Some("the URL's host must be in it, and BLASTWALL_CA_FILE can name a private CA")
            }
            Self::Unreachable { .. } => {
                Some("check BLASTWALL_URL, or start this host's daemon with `blastwall setup`")
            }
            Self::Foreign(_) => Some("check BLASTWALL_URL, and any proxy in between"),
            Self::Cut(_) => None,
        }
    }

    pub fn is(&self, code: &str) -> bool {
        matches!(self, Self::Refused(problem) if problem.code == code)
    }

    pub fn status(&self) -> Option<u16> {
        match self {
            Self::Refused(problem) => Some(problem.status),
            _ => None,
        }
    }

    /// The place in a policy that was refused.
    pub fn field(&self) -> Option<&str> {
        match self {
            Self::Refused(problem) => problem.field.as_deref(),
            _ => None,
        }
    }

    pub fn cut(error: reqwest::Error) -> Self {
        Self::Cut(root_cause(error))
    }
}

fn root_cause(error: reqwest::Error) -> String {
    anyhow::Error::from(error).root_cause().to_string()
}

#[derive(Clone)]
pub struct Client {
    http: reqwest::Client,
    url: String,
    /// A daemon that has been there may be restarting. One that never was is not waited for.
    reached: Arc<AtomicBool>,
}

impl Client {
    pub fn new(url: &str, key: &str) -> Result<Self> {
        let parsed = Url::parse(url.trim()).ok();
        let parsed =
            parsed.filter(|url| matches!(url.scheme(), "http" | "https")).ok_or_else(|| {
                hinted(format!("`{url}` is not a daemon's URL"), "write it as http://HOST:PORT")
            })?;
        let mut bearer = HeaderValue::try_from(format!("Bearer {}", key.trim()))
            .context("the API key holds a character that no key has")?;
        bearer.set_sensitive(true);
        let mut headers = HeaderMap::from_iter([(AUTHORIZATION, bearer)]);
        for (variable, header) in
            [("BLASTWALL_TENANT", TENANT_HEADER), ("BLASTWALL_NODE", NODE_HEADER)]
        {
            let name = std::env::var_os(variable).unwrap_or_default();
            if let name @ [_, ..] = name.as_encoded_bytes().trim_ascii() {
                let name = HeaderValue::from_bytes(name);
                headers.insert(
                    header,
                    name.with_context(|| format!("{variable} holds a character that no name has"))?,
                );
            }
        }
        let mut builder = reqwest::Client::builder()
            .user_agent(concat!("blastwall/", env!("CARGO_PKG_VERSION")))
            .default_headers(headers)
            .redirect(reqwest::redirect::Policy::none())
            .tcp_nodelay(true)
            .tcp_keepalive(Duration::from_secs(15))
            .connect_timeout(Duration::from_secs(10))
            // Loading the roots takes longer than a warm sandbox does.
            .tls_built_in_root_certs(parsed.scheme() == "https");
        if parsed.scheme() == "https" {
            builder = trust::authorities()?
                .into_iter()
                .fold(builder, |builder, authority| builder.add_root_certificate(authority));
        }
        if is_this_host(&parsed) {
            builder = builder.no_proxy();
        }
        Ok(Self {
            http: builder.build().context("cannot set up the HTTP client")?,
            url: parsed.as_str().trim_end_matches('/').to_owned(),
            reached: Arc::default(),
        })
    }

    pub fn url(&self) -> &str {
        &self.url
    }

    /// Whether `healthz` or `readyz` says yes. A daemon that drains is not worth waiting for, and
    /// says why when it refuses work.
    pub async fn probe(&self, route: &str) -> bool {
        let request = self.http.get(format!("{}/{route}", self.url));
        let answer = request.timeout(Duration::from_secs(5)).send().await;
        match answer {
            Ok(answer) if answer.status().is_success() => true,
            Ok(answer) => decode::<Problem>(answer).await.is_ok_and(|why| why.code == "draining"),
            Err(_) => false,
        }
    }

    /// `route` follows `/v1/`, and is already percent-encoded.
    pub fn request(&self, method: Method, route: &str) -> RequestBuilder {
        self.http.request(method, format!("{}/v1/{route}", self.url))
    }

    /// For a request that has a prompt answer.
    pub fn bounded(&self, method: Method, route: &str) -> RequestBuilder {
        self.request(method, route).timeout(ANSWER_LIMIT)
    }

    /// Sends once. Any answer but a success is an error.
    pub async fn send(&self, request: RequestBuilder) -> Result<Response, ApiError> {
        let answer = match request.send().await {
            Err(error) if error.is_connect() => {
                return Err(ApiError::Unreachable {
                    url: self.url.clone(),
                    cause: root_cause(error),
                });
            }
            answer => answer,
        };
        self.reached.store(true, Ordering::Relaxed);
        let answer = answer.map_err(ApiError::cut)?;
        if answer.status().is_success() || answer.status() == StatusCode::SWITCHING_PROTOCOLS {
            return Ok(answer);
        }
        Err(ApiError::Refused(decode(answer).await?))
    }

    /// Sends a request that is safe to repeat until it is answered.
    pub async fn call(&self, request: impl Fn() -> RequestBuilder) -> Result<Response, ApiError> {
        self.retrying(async || self.send(request()).await).await
    }

    pub async fn get<T: DeserializeOwned>(&self, route: &str) -> Result<T, ApiError> {
        let request = || self.bounded(Method::GET, route);
        self.retrying(async || decode(self.send(request()).await?).await).await
    }

    /// Up to `limit` of the wanted items of a list. `first` already has a query.
    pub async fn collect<T: DeserializeOwned>(
        &self,
        first: &str,
        limit: usize,
        wanted: impl Fn(&T) -> bool,
    ) -> Result<Vec<T>> {
        let (mut found, mut route) = (Vec::new(), first.to_owned());
        loop {
            let page: Page<T> = self.get(&route).await?;
            found.extend(page.items.into_iter().filter(&wanted));
            let Some(cursor) = page.next_cursor.filter(|_| found.len() < limit) else {
                found.truncate(limit);
                return Ok(found);
            };
            let next = format!("{first}&cursor={}", encode(cursor));
            ensure!(next != route, "the daemon sent the same page twice");
            route = next;
        }
    }

    /// For a route that is safe to repeat, in itself or through its idempotency key.
    pub async fn post<T: DeserializeOwned>(&self, route: &str, body: &impl Serialize) -> Result<T> {
        let key = random_token()?;
        let attempt = async || {
            let request = self.request(Method::POST, route).header("Idempotency-Key", &key);
            decode(self.send(request.json(body).timeout(CHANGE_LIMIT)).await?).await
        };
        Ok(self.retrying(attempt).await?)
    }

    pub async fn patch<T: DeserializeOwned>(
        &self,
        route: &str,
        body: &impl Serialize,
    ) -> Result<T> {
        Ok(decode(self.call(|| self.bounded(Method::PATCH, route).json(body)).await?).await?)
    }

    /// For a change that is not safe to repeat.
    pub async fn once(&self, request: RequestBuilder) -> Result<Response> {
        match self.send(request.timeout(CHANGE_LIMIT)).await {
            Err(error @ ApiError::Cut(_)) => Err(error).context("it may or may not have been done"),
            answer => Ok(answer?),
        }
    }

    pub async fn retrying<T>(
        &self,
        attempt: impl AsyncFn() -> Result<T, ApiError>,
    ) -> Result<T, ApiError> {
        let mut backoff = Backoff::default();
        loop {
            match attempt().await {
                Err(error) if self.may_pass(&error) => backoff.wait(error).await?,
                result => return result,
            }
        }
    }

    /// Whether a stream that failed so is worth opening again.
    pub fn may_resume(&self, error: &ApiError) -> bool {
        error.is("shutting_down") || self.may_pass(error)
    }

    fn may_pass(&self, error: &ApiError) -> bool {
        match error {
            ApiError::Unreachable { .. } => self.reached.load(Ordering::Relaxed),
            ApiError::Cut(_) | ApiError::Foreign(502..=504) => true,
            ApiError::Refused(_) => PASSING.iter().any(|code| error.is(code)),
            ApiError::Foreign(_) => false,
        }
    }
}

pub async fn decode<T: DeserializeOwned>(answer: Response) -> Result<T, ApiError> {
    let status = answer.status().as_u16();
    let body = answer.bytes().await.map_err(ApiError::cut)?;
    serde_json::from_slice(&body).map_err(|_| ApiError::Foreign(status))
}

fn is_this_host(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    match host.parse::<IpAddr>() {
        Ok(address) => address.to_canonical().is_loopback() || address.is_unspecified(),
        Err(_) => host == "localhost" || host.ends_with(".localhost"),
    }
}

/// Growing pauses between attempts, for `PATIENCE` after the first failure.
#[derive(Default)]
pub struct Backoff(Option<Instant>);

impl Backoff {
    /// Gives the error back once the time is up.
    pub async fn wait(&mut self, error: ApiError) -> Result<(), ApiError> {
        let waited = self.0.get_or_insert_with(Instant::now).elapsed();
        if waited >= PATIENCE {
            return Err(error);
        }
        tokio::time::sleep(waited.clamp(Duration::from_millis(20), Duration::from_secs(1))).await;
        Ok(())
    }
}

/// For a path segment or a query value.
pub fn encode(bytes: impl AsRef<[u8]>) -> String {
    percent_encode(bytes.as_ref(), NON_ALPHANUMERIC).to_string()
}

pub fn random_token() -> std::io::Result<String> {
    let mut bytes = [0; 16];
    rustix::rand::getrandom(&mut bytes[..], rustix::rand::GetRandomFlags::empty())?;
    Ok(format!("{:032x}", u128::from_ne_bytes(bytes)))
}
