//! Credentials, and the challenges with which a registry asks for them.

use std::fmt;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use reqwest::header::{HeaderMap, HeaderValue, WWW_AUTHENTICATE};
use serde::Deserialize;

use crate::{Error, Result};

#[derive(Clone)]
pub struct Credentials {
    pub username: String,
    pub password: String,
}

impl Credentials {
    pub(super) fn basic(&self) -> Result<HeaderValue> {
        secret_header("Basic", &STANDARD.encode(format!("{}:{}", self.username, self.password)))
    }
}

impl fmt::Debug for Credentials {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("Credentials")
            .field("username", &self.username)
            .finish_non_exhaustive()
    }
}

pub(super) enum Challenge {
    Basic,
    Bearer { realm: String, service: Option<String> },
}

impl Challenge {
    /// Prefers a token, which keeps the password out of later requests.
    pub(super) fn find(headers: &HeaderMap) -> Option<Self> {
        let mut offers: Vec<(String, Vec<(String, String)>)> = Vec::new();
        let values =
            headers.get_all(WWW_AUTHENTICATE).iter().filter_map(|value| value.to_str().ok());
        for item in values.flat_map(list_items) {
            // An item is `scheme`, `scheme name=value` or `name=value`.
            let (before, value) = item.split_once('=').unzip();
            let mut words = before.unwrap_or(&item).split_whitespace().map(str::to_ascii_lowercase);
            let parameter = value.and_then(|value| Some((words.next_back()?, value.trim().into())));
            offers.extend(words.next().map(|scheme| (scheme, Vec::new())));
            if let Some((_, parameters)) = offers.last_mut() {
                parameters.extend(parameter);
            }
        }
        let bearer = offers.iter().find_map(|(scheme, parameters)| {
            let get = |key| {
                parameters.iter().find(|(name, _)| name == key).map(|(_, value)| value.clone())
            };
            (scheme == "bearer")
                .then_some(Self::Bearer { realm: get("realm")?, service: get("service") })
        });
        bearer.or_else(|| offers.iter().any(|(scheme, _)| scheme == "basic").then_some(Self::Basic))
    }
}

/// Splits at commas outside quotes, and removes the quoting.
fn list_items(header: &str) -> Vec<String> {
    let (mut items, mut item, mut quoted) = (Vec::new(), String::new(), false);
    let mut characters = header.chars();
    while let Some(character) = characters.next() {
        match character {
            '"' => quoted = !quoted,
            '\\' if quoted => item.extend(characters.next()),
            ',' if !quoted => items.push(std::mem::take(&mut item)),
            _ => item.push(character),
        }
    }
    items.push(item);
    items
}

/// The header that carries the token in a token service's answer.
pub(super) fn bearer(answer: &[u8]) -> Result<HeaderValue> {
    #[derive(Default, Deserialize)]
    struct Grant {
        token: Option<String>,
        access_token: Option<String>,
    }
    // The parser's own message could quote the token.
    let grant: Grant = serde_json::from_slice(answer).unwrap_or_default();
    let token =
        [grant.token, grant.access_token].into_iter().flatten().find(|token| !token.is_empty());
    secret_header("Bearer", &token.ok_or_else(no_token)?)
}

fn secret_header(scheme: &str, secret: &str) -> Result<HeaderValue> {
    let mut value = HeaderValue::try_from(format!("{scheme} {secret}")).map_err(|_| no_token())?;
    value.set_sensitive(true);
    Ok(value)
}

fn no_token() -> Error {
    Error::Registry("the registry's token service gave no usable token".into())
}
