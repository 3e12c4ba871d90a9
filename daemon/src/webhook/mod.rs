//! Tells the operator's webhook about pending approvals.

mod endpoint;

pub use endpoint::Endpoint;

use std::time::Duration;

use anyhow::{Context, ensure};
use blastwall_protocol::rest::{Approval, Decide};
use rustls::pki_types::CertificateDer;
use serde_json::{Map, Value, json};
use url::{Host, Url};

use crate::config::{Approvals, web_url};

/// For a webhook that does not decide.
const ANSWER_PATIENCE: Duration = Duration::from_secs(30);
/// Before each further attempt.
const PAUSES_SECONDS: [u64; 4] = [1, 5, 30, 120];

pub struct Webhook {
    endpoint: Endpoint,
    decides: bool,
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
        let url = web_url(url).context("[approvals]: `webhook_url`")?;
        ensure!(
            !settings.webhook_decides || url.scheme() == "https" || is_local(&url),
            "[approvals]: a webhook that decides needs https, unless it is on this host"
        );
        let secret = settings.webhook_secret.as_ref();
        let secret = secret.context("[approvals]: `webhook_url` needs `webhook_secret`")?;
        let endpoint =
            Endpoint::new(url, secret, roots).context("[approvals]: `webhook_secret`")?;
        Ok(Some(Self { endpoint, decides: settings.webhook_decides }))
    }

    /// Gives the webhook's decision, if it may make one and does. It has no deadline of its own: the
    /// caller drops it when the approval is no longer pending.
    pub async fn announce(&self, approval: &Approval) -> Option<(bool, Decide)> {
        let body = json!({"type": "approval.pending", "approval": approval}).to_string();
        let mut pauses = PAUSES_SECONDS.into_iter();
        let answer = loop {
            let patience = if self.decides { Duration::MAX } else { ANSWER_PATIENCE };
            let posted =
                tokio::time::timeout(patience, self.endpoint.ask(&approval.id, &body)).await;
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
            let error = format!("{:#}", webhook(&settings).err().unwrap());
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
