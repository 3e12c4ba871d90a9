//! Host names in the one form that is both judged and dialled.

use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

/// Lower-case ASCII with no trailing dot, which no resolver could mistake for an address.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Name(Arc<str>);

#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum NameError {
    #[error("the name is empty, or has an empty part between dots")]
    EmptyLabel,
    #[error("a name has at most 253 characters, and 63 between dots")]
    TooLong,
    #[error("a name cannot contain {0:?}")]
    Character(char),
    #[error("it is not a valid international name")]
    International,
    #[error("it ends in a number, but is not an address of four plain decimal parts")]
    Numeric,
}

impl Name {
    pub fn parse(text: &str) -> Result<Name, NameError> {
        let ascii = if text.is_ascii() {
            text.to_ascii_lowercase()
        } else {
            idna::domain_to_ascii(text).map_err(|_| NameError::International)?
        };
        let name = ascii.strip_suffix('.').unwrap_or(&ascii);
        if let Some(odd) = name.chars().find(|c| !c.is_ascii_alphanumeric() && !"-_.".contains(*c))
        {
            return Err(NameError::Character(odd));
        }
        if name.split('.').any(str::is_empty) {
            return Err(NameError::EmptyLabel);
        }
        if name.len() > 253 || name.split('.').any(|label| label.len() > 63) {
            return Err(NameError::TooLong);
        }
        if name.rsplit('.').next().is_some_and(is_number) {
            return Err(NameError::Numeric);
        }
        Ok(Name(name.into()))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// `b.c`, then `c`, for `a.b.c`.
    pub fn parents(&self) -> impl Iterator<Item = &str> {
        self.0.match_indices('.').map(|(dot, _)| &self.0[dot + 1..])
    }

    /// Whether strangers can register names directly below this one.
    pub fn is_public_suffix(&self) -> bool {
        let name = self.0.as_bytes();
        psl::suffix(name).is_some_and(|suffix| suffix.is_known() && suffix.as_bytes() == name)
    }

    /// The suffix, this name or one above it, under which a company hosts its customers' content.
    pub fn shared_suffix(&self) -> Option<&str> {
        let suffix = psl::suffix(self.0.as_bytes())?;
        let start = self.0.len() - suffix.as_bytes().len();
        (suffix.typ() == Some(psl::Type::Private)).then(|| &self.0[start..])
    }
}

/// The forms that `inet_aton` reads as part of an address.
fn is_number(label: &str) -> bool {
    match label.strip_prefix("0x") {
        Some(digits) => digits.bytes().all(|byte| byte.is_ascii_hexdigit()),
        None => label.bytes().all(|byte| byte.is_ascii_digit()),
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// What a guest asked for: a name that it looked up, or an address that it dialled directly.
#[derive(Clone, Debug, PartialEq)]
pub enum Host {
    Name(Name),
    Literal(IpAddr),
}

impl Host {
    pub fn parse(text: &str) -> Result<Host, NameError> {
        text.parse().map(Host::Literal).or_else(|_| Name::parse(text).map(Host::Name))
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Host::Name(name) => name.fmt(f),
            Host::Literal(address) => address.fmt(f),
        }
    }
}
