//! Posts to one URL, signed as Standard Webhooks lays down. It follows no redirect.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use blastwall_protocol::rest::SecretValue;
use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper::{Request, header};
use hyper_util::rt::TokioIo;
use ring::hmac;
use rustls::pki_types::{CertificateDer, ServerName};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_util::task::AbortOnDropHandle;
use url::{Position, Url};

use crate::config::webhook_key;

const ANSWER_BYTES: usize = 64 * 1024;
const CONNECT_PATIENCE: Duration = Duration::from_secs(10);

pub struct Endpoint {
    url: Url,
    key: hmac::Key,
    tls: TlsConnector,
}

/// The body of a successful answer, and the task that brings it in.
type Answer = (Incoming, AbortOnDropHandle<hyper::Result<()>>);

impl Endpoint {
    pub fn new(url: Url, secret: &SecretValue, roots: &[CertificateDer<'static>]) -> Result<Self> {
        let key = hmac::Key::new(hmac::HMAC_SHA256, &webhook_key(secret)?);
        let mut trusted = rustls::RootCertStore::empty();
        trusted.add_parsable_certificates(roots.iter().cloned());
        #[allow(deprecated, reason = "it lacks post-quantum key exchange, which no peer requires")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let tls = rustls::ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .with_root_certificates(trusted);
        Ok(Self { url, key, tls: Arc::new(tls.with_no_client_auth()).into() })
    }

    /// Looks at the answer's status alone.
    pub async fn tell(&self, id: &str, body: &str) -> Result<()> {
        self.post(id, body).await.map(drop)
    }

    pub async fn ask(&self, id: &str, body: &str) -> Result<Bytes> {
        let (answer, _driver) = self.post(id, body).await?;
        let answer = Limited::new(answer, ANSWER_BYTES).collect().await;
        Ok(answer.map_err(|error| anyhow!("cannot read its answer: {error}"))?.to_bytes())
    }

    async fn post(&self, id: &str, body: &str) -> Result<Answer> {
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
) -> Result<Answer> {
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(socket)).await?;
    let driver = AbortOnDropHandle::new(tokio::spawn(connection));
    let response = sender.send_request(request).await?;
    ensure!(response.status().is_success(), "it answered {}", response.status());
    Ok((response.into_body(), driver))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_forms_of_a_secret_sign_alike() {
        let sign = |secret: &str| {
            let url = "http://example.com".parse().unwrap();
            Endpoint::new(url, &SecretValue(secret.into()), &[]).unwrap().signature("id", 1, "{}")
        };
        // printf 'id.1.{}' | openssl dgst -sha256 -hmac 0123456789abcdef -binary | base64
        assert_eq!(sign("0123456789abcdef"), "v1,yeZaAZsMj+p9HYOuD1F+F/7d48vEptDLSKbEg9Q37pk=");
        assert_eq!(sign("whsec_MDEyMzQ1Njc4OWFiY2RlZg=="), sign("0123456789abcdef"));
    }
}
