//! The secrets of one sandbox, and the swap in a request's headers.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::{Arc, OnceLock};

use base64::Engine;
use hyper::HeaderMap;
use hyper::header::{CONNECTION, HeaderName, HeaderValue};

use super::mask::Finder;
use super::redact::Redactor;
use super::{Added, credential, placeholder};
use crate::egress::policy::{Host, Path, Scope};

/// Bounds how much a request can grow.
const MAX_SWAPS: usize = 32;
/// These route or frame a message, or end at the next hop.
pub(super) const CLOSED_HEADERS: [&str; 11] = [
    "connection",
    "content-length",
    "expect",
    "host",
    "keep-alive",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
];

pub struct Granted {
    pub name: String,
    pub placeholder: String,
    pub value: String,
    pub scope: Scope,
}

impl fmt::Debug for Granted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Granted").field("name", &self.name).finish_non_exhaustive()
    }
}

#[derive(Default)]
pub struct Keyring {
    entries: Vec<Entry>,
    /// Placeholders that the sandbox was given, and that no longer have a secret.
    revoked: Vec<String>,
    added: Vec<Added>,
}

struct Entry {
    granted: Granted,
    /// Built on first use, so that attaching a secret costs a sandbox's start nothing.
    finder: OnceLock<Arc<Finder>>,
}

pub struct Used {
    /// The secrets that went into the request, sorted.
    pub names: Vec<String>,
    /// For the answer to this request. There is one whenever a secret is bound to the host, since
    /// a server can keep a value and show it later.
    pub redactor: Option<Redactor>,
}

/// A placeholder where its secret may not go. The request must not be sent.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{why}")]
pub struct Misplaced {
    /// `None` for a placeholder that is not, or no longer, this sandbox's.
    pub secret: Option<String>,
    /// The sandbox is not to blame.
    pub revoked: bool,
    pub why: String,
}

impl fmt::Debug for Keyring {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.entries.iter().map(|entry| &entry.granted)).finish()
    }
}

impl Keyring {
    pub fn new(granted: Vec<Granted>) -> Keyring {
        let entry = |granted| Entry { granted, finder: OnceLock::new() };
        Keyring { entries: granted.into_iter().map(entry).collect(), ..Keyring::default() }
    }

    pub fn with_revoked(self, revoked: Vec<String>) -> Keyring {
        Keyring { revoked, ..self }
    }

    pub fn with_added(self, added: Vec<Added>) -> Keyring {
        Keyring { added, ..self }
    }

    pub fn covers_host(&self, host: &Host, port: u16) -> bool {
        self.entries.iter().any(|entry| entry.granted.scope.covers_host(host, port))
            || self.added.iter().any(|added| added.scope.covers_host(host, port))
    }

    /// Whether a header that usually holds a credential holds anything but our placeholders.
    /// Ask before `apply`.
    pub fn has_foreign_credential(&self, headers: &HeaderMap) -> bool {
        credential::has_foreign(headers, |text| self.granted(text).is_some())
    }

    /// Swaps the values in, and asks for an answer that can be searched for them. `tls` says that
    /// the request will go over TLS that is verified for `host`. An error leaves `headers` as it was.
    pub fn apply(
        &self,
        host: &Host,
        port: u16,
        method: &str,
        path: &Path,
        tls: bool,
        headers: &mut HeaderMap,
    ) -> Result<Used, Misplaced> {
        let echoes = ["TRACE", "TRACK"].iter().any(|echo| method.eq_ignore_ascii_case(echo));
        let mut used = Vec::new();
        let mut swapped = Vec::new();
        for (index, (name, value)) in headers.iter().enumerate() {
            let new = self.swap_value(value.as_bytes(), &mut |secret| {
                let fault = if !secret.scope.covers_host(host, port) {
                    format!("is not bound to {host}:{port}")
                } else if !tls {
                    "is sent only over TLS".to_owned()
                } else if echoes {
                    format!("is not sent with {method}, which echoes it")
                } else if !secret.scope.covers(host, port, method, path) {
                    "is not bound to this method and path".to_owned()
                } else if is_closed(name, headers) {
                    format!("cannot go in the header {:.64}", name.as_str())
                } else if used.len() == MAX_SWAPS {
                    format!("is in a request with more than {MAX_SWAPS} placeholders")
                } else {
                    used.push(secret.name.clone());
                    return Ok(());
                };
                let why = format!("the secret `{}` {fault}", secret.name);
                Err(Misplaced { secret: Some(secret.name.clone()), revoked: false, why })
            })?;
            swapped.extend(new.map(|new| (index, new)));
        }
        let mut swapped = swapped.into_iter().peekable();
        for (index, (_, value)) in headers.iter_mut().enumerate() {
            if let Some((_, new)) = swapped.next_if(|(at, _)| *at == index) {
                *value = new;
            }
        }
        let bound = self.entries.iter().filter(|entry| entry.granted.scope.covers_host(host, port));
        let mut finders: Vec<_> = bound.map(Entry::finder).collect();
        for added in self.added.iter().filter(|added| added.scope.covers_host(host, port)) {
            finders.extend(added.finder());
            if tls && !echoes {
                headers.insert(added.name.clone(), added.value.clone());
            }
        }
        Ok(Used {
            names: BTreeSet::from_iter(used).into_iter().collect(),
            redactor: (!finders.is_empty()).then(|| Redactor::prepare(finders, method, headers)),
        })
    }

    fn granted(&self, placeholder: &[u8]) -> Option<&Granted> {
        let mut all = self.entries.iter().map(|entry| &entry.granted);
        all.find(|granted| granted.placeholder.as_bytes() == placeholder)
    }

    fn unknown(&self, placeholder: &[u8]) -> Misplaced {
        let revoked = self.revoked.iter().any(|other| other.as_bytes() == placeholder);
        let why = if revoked { "was revoked" } else { "is not this sandbox's" };
        Misplaced { secret: None, revoked, why: format!("a placeholder's secret {why}") }
    }

    /// `None` for a value without a placeholder.
    fn swap_value(&self, value: &[u8], admit: Admit) -> Result<Option<HeaderValue>, Misplaced> {
        let swapped = match placeholder::basic_pair(value) {
            Some(pair) => self
                .swap(&pair, admit)?
                .map(|pair| format!("Basic {}", placeholder::BASE64.encode(pair)).into_bytes()),
            None => self.swap(value, admit)?,
        };
        let Some(swapped) = swapped else { return Ok(None) };
        let mut value = HeaderValue::from_bytes(&swapped).map_err(|_| Misplaced {
            secret: None,
            revoked: false,
            why: "a secret's value does not fit in a header".to_owned(),
        })?;
        // Keeps it out of `Debug` output and of HTTP/2's compression table.
        value.set_sensitive(true);
        Ok(Some(value))
    }

    fn swap(&self, mut text: &[u8], admit: Admit) -> Result<Option<Vec<u8>>, Misplaced> {
        let mut swapped: Option<Vec<u8>> = None;
        while let Some(found) = placeholder::find(text) {
            let placeholder = &text[found.clone()];
            let secret = self.granted(placeholder).ok_or_else(|| self.unknown(placeholder))?;
            admit(secret)?;
            swapped
                .get_or_insert_default()
                .extend([&text[..found.start], secret.value.as_bytes()].concat());
            text = &text[found.end..];
        }
        Ok(swapped.map(|swapped| [&swapped, text].concat()))
    }
}

/// Is asked about each placeholder.
type Admit<'a> = &'a mut dyn FnMut(&Granted) -> Result<(), Misplaced>;

impl Entry {
    fn finder(&self) -> Arc<Finder> {
        self.finder.get_or_init(|| Arc::new(Finder::new(&self.granted.value))).clone()
    }
}

fn is_closed(name: &HeaderName, headers: &HeaderMap) -> bool {
    let lists = headers.get_all(CONNECTION).iter();
    let mut listed = lists.flat_map(|list| list.as_bytes().split(|byte| *byte == b','));
    CLOSED_HEADERS.contains(&name.as_str())
        || listed.any(|listed| listed.trim_ascii().eq_ignore_ascii_case(name.as_ref()))
}
