//! Tells the operator's webhook about pending approvals, signed as Standard Webhooks lays down.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use blastwall_protocol::rest::{Approval, Decide};
use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::{Request, header};
use hyper_util::rt::TokioIo;
use ring::hmac;
use rustls::pki_types::{CertificateDer, ServerName};
use serde_json::{Map, Value, json};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_util::task::AbortOnDropHandle;
use url::{Host, Position, Url};

use crate::config::Approvals;

const ANSWER_BYTES: usize = 64 * 1024;
const CONNECT_PATIENCE: Duration = Duration::from_secs(10);
/// For a webhook that does not decide.
const ANSWER_PATIENCE: Duration = Duration::from_secs(30);
/// Before each further attempt.
const PAUSES_SECONDS: [u64; 4] = [1, 5, 30, 120];
const LEAST_KEY_BYTES: usize = 16;

pub struct Webhook {
    url: Url,
    key: hmac::Key,
    decides: bool,
    tls: TlsConnector,
}

impl Webhook {
    pub fn new(
        settings: &Approvals,
        roots: &[CertificateDer<'static>],
    ) -> anyhow::Result<Option<Self>> {
        let Some(url) = &settings.webhook_url else {
            ensure!(
                !settings.webhook_decides,
                "[approvals]: `webhook_decides` needs `webhook_url`"
            );
            return Ok(None);
        };
        let url =
            Url::parse(url.trim()).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let url = url.context("[approvals]: `webhook_url` is not an http or https URL")?;
        ensure!(
            url.username().is_empty() && url.password().is_none(),
            "[approvals]: `webhook_url` takes no user or password; the receiver checks the signature"
        );
        ensure!(
            !settings.webhook_decides || url.scheme() == "https" || is_local(&url),
            "[approvals]: a webhook that decides needs https, unless it is on this host"
        );
        let secret = settings.webhook_secret.as_ref();
        let secret = secret.context("[approvals]: `webhook_url` needs `webhook_secret`")?.0.trim();
        let key = match secret.strip_prefix("whsec_") {
            None => secret.into(),
            Some(encoded) => BASE64_STANDARD.decode(encoded).map_err(|_| {
                anyhow!("[approvals]: what follows `whsec_` in `webhook_secret` is not base64")
            })?,
        };
        ensure!(
            key.len() >= LEAST_KEY_BYTES,
            "[approvals]: `webhook_secret` needs at least {LEAST_KEY_BYTES} bytes"
        );
        let mut trusted = rustls::RootCertStore::empty();
        trusted.add_parsable_certificates(roots.iter().cloned());
        #[allow(deprecated, reason = "it lacks post-quantum key exchange, which no peer requires")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let tls = rustls::ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .with_root_certificates(trusted);
        Ok(Some(Self {
            url,
            key: hmac::Key::new(hmac::HMAC_SHA256, &key),
            decides: settings.webhook_decides,
            tls: Arc::new(tls.with_no_client_auth()).into(),
        }))
    }

    /// Gives the webhook's decision, if it may make one and does. It has no deadline of its own: the
    /// caller drops it when the approval is no longer pending.
    pub async fn announce(&self, approval: &Approval) -> Option<(bool, Decide)> {
        let body = json!({"type": "approval.pending", "approval": approval}).to_string();
        let mut pauses = PAUSES_SECONDS.into_iter();
        let answer = loop {
            let patience = if self.decides { Duration::MAX } else { ANSWER_PATIENCE };
            let posted = tokio::time::timeout(patience, self.post(&approval.id, &body)).await;
            match posted.context("it did not answer in time").flatten() {
                Ok(answer) => break answer,
                Err(error) => {
                    tracing::warn!(approval = approval.id, "the webhook failed: {error:#}")
                }
            }
            tokio::time::sleep(Duration::from_secs(pauses.next()?)).await;
        };
        let unusable = |error: &anyhow::Error| {
            tracing::warn!(approval = approval.id, "the webhook's answer is not used: {error:#}");
        };
        self.decides.then(|| decision(&answer).inspect_err(unusable).ok().flatten())?
    }

    async fn post(&self, id: &str, body: &str) -> anyhow::Result<Bytes> {
        let timestamp = chrono::Utc::now().timestamp();
        let request = Request::post(&self.url[Position::BeforePath..Position::AfterQuery])
            .header(header::HOST, &self.url[Position::BeforeHost..Position::AfterPort])
            .header(header::CONTENT_TYPE, "application/json")
            .header(header::USER_AGENT, concat!("blastwall/", env!("CARGO_PKG_VERSION")))
            .header("webhook-id", id)
            .header("webhook-timestamp", timestamp)
            .header("webhook-signature", self.signature(id, timestamp, body))
            .body(Full::from(body.to_owned()))?;
        let host = self.url.host_str().unwrap_or_default().trim_matches(['[', ']']);
        let port = self.url.port_or_known_default().unwrap_or_default();
        let connect = tokio::time::timeout(CONNECT_PATIENCE, TcpStream::connect((host, port)));
        let socket = connect.await.context("cannot connect")?.context("cannot connect")?;
        if self.url.scheme() == "http" {
            return exchange(socket, request).await;
        }
        let handshake = self.tls.connect(ServerName::try_from(host.to_owned())?, socket);
        exchange(tokio::time::timeout(CONNECT_PATIENCE, handshake).await??, request).await
    }

    fn signature(&self, id: &str, timestamp: i64, body: &str) -> String {
        let tag = hmac::sign(&self.key, format!("{id}.{timestamp}.{body}").as_bytes());
        format!("v1,{}", BASE64_STANDARD.encode(tag))
    }
}

async fn exchange(
    socket: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    request: Request<Full<Bytes>>,
) -> anyhow::Result<Bytes> {
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(socket)).await?;
    let _driver = AbortOnDropHandle::new(tokio::spawn(connection));
    let response = sender.send_request(request).await?;
    ensure!(response.status().is_success(), "it answered {}", response.status());
    let body = Limited::new(response.into_body(), ANSWER_BYTES).collect().await;
    Ok(body.map_err(|error| anyhow!("cannot read its answer: {error}"))?.to_bytes())
}

/// An empty answer, or one without `decision`, leaves the approval to others.
fn decision(answer: &[u8]) -> anyhow::Result<Option<(bool, Decide)>> {
    if answer.trim_ascii().is_empty() {
        return Ok(None);
    }
    let mut fields: Map<String, Value> = serde_json::from_slice(answer)?;
    let approve = match fields.remove("decision") {
        None | Some(Value::Null) => return Ok(None),
        Some(word) if word == "approve" || word == "deny" => word == "approve",
        Some(_) => anyhow::bail!("`decision` must be \"approve\" or \"deny\""),
    };
    Ok(Some((approve, serde_json::from_value(fields.into())?)))
}

fn is_local(url: &Url) -> bool {
    match url.host() {
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        host => host == Some(Host::Domain("localhost")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn webhook(settings: &str) -> anyhow::Result<Option<Webhook>> {
        Webhook::new(&toml::from_str(settings).unwrap(), &[])
    }

    #[test]
    fn both_forms_of_a_secret_sign_alike() {
        let sign = |secret: &str| {
            let settings =
                format!("webhook_url = 'http://example.com'\nwebhook_secret = '{secret}'");
            webhook(&settings).unwrap().unwrap().signature("id", 1, "{}")
        };
        // printf 'id.1.{}' | openssl dgst -sha256 -hmac 0123456789abcdef -binary | base64
        assert_eq!(sign("0123456789abcdef"), "v1,yeZaAZsMj+p9HYOuD1F+F/7d48vEptDLSKbEg9Q37pk=");
        assert_eq!(sign("whsec_MDEyMzQ1Njc4OWFiY2RlZg=="), sign("0123456789abcdef"));
    }

    #[test]
    fn unsafe_settings_are_refused_by_name() {
        let secret = "webhook_secret = '0123456789abcdef'\n";
        for (settings, words) in [
            ("webhook_decides = true".into(), "needs `webhook_url`"),
            ("webhook_url = 'https://example.com'".into(), "needs `webhook_secret`"),
            ("webhook_url = 'https://example.com'\nwebhook_secret = 'a'".into(), "at least 16"),
            (format!("{secret}webhook_url = 'example.com'"), "not an http"),
            (
                format!("{secret}webhook_url = 'http://example.com'\nwebhook_decides = true"),
                "https",
            ),
        ] {
            let error = webhook(&settings).err().unwrap().to_string();
            assert!(error.contains(words), "{settings}: {error}");
        }
    }

    #[test]
    fn only_a_clear_answer_decides() {
        let read = |text: &str| decision(text.as_bytes()).map(|made| made.map(|made| made.0));
        assert_eq!(read(r#"{"decision": "approve", "lasts": "life"}"#).unwrap(), Some(true));
        assert_eq!(read(r#"{"decision": "deny"}"#).unwrap(), Some(false));
        assert_eq!((read("\n").unwrap(), read(r#"{"ok": true}"#).unwrap()), (None, None));
        for unclear in ["ok", r#"{"decision": true}"#, r#"{"decision": "approve", "last": 1}"#] {
            assert!(read(unclear).is_err(), "{unclear}");
        }
    }
}
