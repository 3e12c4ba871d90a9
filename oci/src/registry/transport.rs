//! Single requests. Every one passes through [`Access::get`], which vets each address on the way,
//! bounds each wait, and keeps credentials from following a redirect to another origin.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::future::BoxFuture;
use reqwest::Response;
use reqwest::header::{ACCEPT_ENCODING, AUTHORIZATION, HeaderMap, LOCATION};
use tokio::time::{sleep, timeout};
use url::Url;

use super::Credentials;
use crate::error::printable;
use crate::{Error, Result};

const REDIRECTS: usize = 10;

/// Asked about every URL before it is requested. An error is the reason for refusing it.
pub type Vet = Arc<dyn Fn(Url) -> BoxFuture<'static, Result<(), String>> + Send + Sync>;

#[derive(Clone)]
pub struct Access {
    /// Must not follow redirects. If its resolver fails with [`Error::RefusedAddress`], so does the pull.
    pub client: reqwest::Client,
    pub vet: Vet,
    /// Speak HTTP to the registry, and allow it for token services and redirects.
    pub plain_http: bool,
    pub credentials: Option<Credentials>,
    /// The longest wait for an answer, or for its next bytes.
    pub silence: Duration,
}

impl Access {
    pub(super) async fn get(&self, mut url: Url, mut headers: HeaderMap) -> Result<Response> {
        let first = url.clone();
        for _ in 0..=REDIRECTS {
            self.admit(&url).await?;
            if url.origin() != first.origin() {
                headers.remove(AUTHORIZATION);
            }
            let request = self.client.get(url.clone()).headers(headers.clone());
            let response =
                self.wait(&url, request.header(ACCEPT_ENCODING, "identity").send()).await?;
            if !matches!(response.status().as_u16(), 301..=303 | 307 | 308) {
                return Ok(response);
            }
            let location = response.headers().get(LOCATION).and_then(|value| value.to_str().ok());
            url = location.and_then(|location| url.join(location).ok()).ok_or_else(|| {
                Error::Registry(format!("{} redirects without a valid address", host(&url)))
            })?;
        }
        Err(Error::Registry(format!("{} redirects more than {REDIRECTS} times", host(&first))))
    }

    async fn admit(&self, url: &Url) -> Result<()> {
        let verdict = match (url.scheme(), self.plain_http) {
            ("https", _) | ("http", true) => timeout(self.silence, (self.vet)(url.clone()))
                .await
                .map_err(|_| self.silent(url))?,
            ("http", false) => Err("plain HTTP is not allowed for this registry".into()),
            (scheme, _) => Err(format!("the scheme {} is not allowed", printable(scheme))),
        };
        verdict.map_err(|why| {
            Error::RefusedAddress(format!("refused to contact {}: {why}", host(url)))
        })
    }

    pub(super) async fn chunk(&self, response: &mut Response) -> Result<Option<Bytes>> {
        let url = response.url().clone();
        self.wait(&url, response.chunk()).await
    }

    pub(super) async fn body(
        &self,
        mut response: Response,
        most: u64,
        what: &str,
    ) -> Result<Vec<u8>> {
        let mut body = Vec::new();
        let stated = response.content_length().unwrap_or(0);
        while stated.max(body.len() as u64) <= most {
            match self.chunk(&mut response).await? {
                Some(chunk) => body.extend_from_slice(&chunk),
                None => return Ok(body),
            }
        }
        Err(Error::TooLarge(format!("{what} is over the limit of {most} bytes")))
    }

    async fn wait<T>(
        &self,
        url: &Url,
        step: impl Future<Output = reqwest::Result<T>>,
    ) -> Result<T> {
        let outcome = timeout(self.silence, step).await.map_err(|_| self.silent(url))?;
        // A redirect's query may be a signed grant, so the URL stays out of the message.
        outcome.map_err(|error| broken(url, &error.without_url()))
    }

    fn silent(&self, url: &Url) -> Error {
        Error::Interrupted(format!("{} was silent for {:?}", host(url), self.silence))
    }
}

fn broken(url: &Url, error: &reqwest::Error) -> Error {
    let mut cause: &(dyn std::error::Error + 'static) = error;
    while let Some(deeper) = cause.source() {
        cause = deeper;
    }
    if let Some(Error::RefusedAddress(why)) = cause.downcast_ref() {
        return Error::RefusedAddress(why.clone());
    }
    let (host, cause) = (host(url), printable(cause.to_string()));
    Error::Interrupted(if error.is_connect() {
        format!("cannot connect to {host}: {cause}")
    } else {
        format!("the transfer from {host} was interrupted: {cause}")
    })
}

pub(super) fn host(url: &Url) -> String {
    printable(&url[url::Position::BeforeHost..url::Position::AfterPort])
}

/// Decides whether a failed attempt gets another.
#[derive(Default)]
pub(super) struct Retries {
    in_a_row: u32,
    in_all: u32,
}

impl Retries {
    const IN_A_ROW: u32 = 3;
    const IN_ALL: u32 = 20;
    const FIRST_PAUSE: Duration = Duration::from_millis(250);

    /// Gives the error back if it is final.
    pub(super) async fn pause_after(&mut self, error: Error) -> Result<()> {
        let exhausted = self.in_a_row == Self::IN_A_ROW || self.in_all == Self::IN_ALL;
        if exhausted || !matches!(error, Error::Interrupted(_)) {
            return Err(error);
        }
        sleep(Self::FIRST_PAUSE * (1 << self.in_a_row)).await;
        self.in_a_row += 1;
        self.in_all += 1;
        Ok(())
    }

    pub(super) fn note_progress(&mut self) {
        self.in_a_row = 0;
    }
}
