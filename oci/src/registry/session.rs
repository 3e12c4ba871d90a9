//! Authenticated requests to one repository, and what its refusals mean.

use parking_lot::Mutex;
use reqwest::header::{ACCEPT, AUTHORIZATION, HeaderMap, HeaderValue};
use reqwest::{Response, StatusCode};
use url::Url;

use super::Access;
use super::auth::{self, Challenge};
use super::transport::{Retries, host};
use crate::error::{printable, quote};
use crate::limits::DOCUMENT_BYTES;
use crate::{Digest, Error, Reference, Result};

/// A token service's answer, or the explanation of a refusal.
const ANSWER_BYTES: u64 = 128 << 10;
const DOCUMENT_TYPES: &str = "application/vnd.oci.image.index.v1+json, \
    application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.docker.distribution.manifest.v2+json, */*";

pub(super) struct Session {
    pub access: Access,
    pub reference: Reference,
    base: Url,
    authorization: Mutex<Option<HeaderValue>>,
}

impl Session {
    pub(super) fn new(access: Access, reference: &Reference) -> Result<Self> {
        let scheme = if access.plain_http { "http" } else { "https" };
        let base = format!("{scheme}://{}/v2/{}/", reference.endpoint(), reference.repository());
        let base = Url::parse(&base).map_err(|error| {
            Error::BadReference(format!("`{reference}` has no valid registry address: {error}"))
        })?;
        Ok(Self { access, reference: reference.clone(), base, authorization: Mutex::default() })
    }

    /// A manifest or a configuration, unverified, and the digest that the registry states for it.
    pub(super) async fn document(
        &self,
        path: &str,
        what: &str,
    ) -> Result<(Vec<u8>, Option<Digest>)> {
        let mut retries = Retries::default();
        loop {
            match self.try_document(path, what).await {
                Ok(document) => return Ok(document),
                Err(error) => retries.pause_after(error).await?,
            }
        }
    }

    async fn try_document(&self, path: &str, what: &str) -> Result<(Vec<u8>, Option<Digest>)> {
        let headers = HeaderMap::from_iter([(ACCEPT, HeaderValue::from_static(DOCUMENT_TYPES))]);
        let response = self.get(path, headers, what).await?;
        let stated = response.headers().get("docker-content-digest");
        let stated = stated.and_then(|value| value.to_str().ok()?.parse().ok());
        Ok((self.access.body(response, DOCUMENT_BYTES, what).await?, stated))
    }

    /// A successful response. One challenge is answered, which also renews an expired token.
    pub(super) async fn get(
        &self,
        path: &str,
        mut headers: HeaderMap,
        what: &str,
    ) -> Result<Response> {
        let mut url = self.base.clone();
        url.set_path(&format!("{}{path}", self.base.path()));
        let known = self.authorization.lock().clone();
        headers.extend(known.map(|value| (AUTHORIZATION, value)));
        let mut response = self.access.get(url.clone(), headers.clone()).await?;
        // The host behind a redirect has no claim to the credentials, nor may it name who has.
        if response.status() == StatusCode::UNAUTHORIZED
            && response.url().origin() == url.origin()
            && let Some(value) = self.answer(response.headers()).await?
        {
            *self.authorization.lock() = Some(value.clone());
            headers.insert(AUTHORIZATION, value);
            response = self.access.get(url, headers).await?;
        }
        self.successful(response, what).await
    }

    async fn answer(&self, challenge: &HeaderMap) -> Result<Option<HeaderValue>> {
        let basic = self.access.credentials.as_ref().map(auth::Credentials::basic).transpose()?;
        let (realm, service) = match Challenge::find(challenge) {
            Some(Challenge::Bearer { realm, service }) => (realm, service),
            Some(Challenge::Basic) => return Ok(basic),
            None => return Ok(None),
        };
        let mut url = self.base.join(&realm).map_err(|_| {
            Error::Registry(format!("the registry names {} as its token service", quote(&realm)))
        })?;
        // The scope is ours and not the challenge's, so the token can do nothing but this pull.
        let scope = format!("repository:{}:pull", self.reference.repository());
        url.query_pairs_mut()
            .extend_pairs(service.map(|service| ("service", service)))
            .append_pair("scope", &scope);
        let headers = HeaderMap::from_iter(basic.map(|value| (AUTHORIZATION, value)));
        let response = self.successful(self.access.get(url, headers).await?, "a token").await?;
        auth::bearer(&self.access.body(response, ANSWER_BYTES, "the token").await?).map(Some)
    }

    async fn successful(&self, response: Response, what: &str) -> Result<Response> {
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let (host, image) = (host(response.url()), &self.reference);
        let body = self.access.body(response, ANSWER_BYTES, what).await.unwrap_or_default();
        let answer = match explanation(&body) {
            Some(why) => format!("{host} answered {status}: {why}"),
            None => format!("{host} answered {status}"),
        };
        Err(match status.as_u16() {
            401 | 403 if self.access.credentials.is_some() => Error::Unauthorized(format!(
                "the credentials for `{image}` are wrong or give no access to it ({answer})"
            )),
            401 | 403 => Error::Unauthorized(format!(
                "`{image}` needs credentials or does not exist ({answer})"
            )),
            404 => Error::NotFound(format!("`{image}`: {what} was not found ({answer})")),
            408 | 429 | 500.. => Error::Interrupted(format!("cannot get {what} now ({answer})")),
            _ => Error::Registry(format!("cannot get {what} ({answer})")),
        })
    }
}

/// Only the protocol's own error format is shown, and never another server's page.
fn explanation(body: &[u8]) -> Option<String> {
    let body: serde_json::Value = serde_json::from_slice(body).ok()?;
    body.pointer("/errors/0/message")?.as_str().map(printable)
}
