//! A command's word, as far as it can be known before the command runs.

use super::quote;

#[derive(Clone, Debug, PartialEq)]
pub enum Word {
    Known(String),
    Unknown(Unknown),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Unknown {
    /// As it was written.
    pub source: String,
    /// What each word that it becomes starts with.
    pub prefix: String,
    /// What each ends with. It may overlap the prefix.
    pub suffix: String,
    /// It may become several words, or none.
    pub many: bool,
}

impl Word {
    pub fn anything(source: &str, many: bool) -> Self {
        Self::Unknown(Unknown { source: source.into(), many, ..Unknown::default() })
    }

    pub fn starting_with(prefix: &str, source: &str, many: bool) -> Self {
        let (prefix, source) = (prefix.into(), source.into());
        Self::Unknown(Unknown { source, prefix, many, suffix: String::new() })
    }

    pub fn known(&self) -> Option<&str> {
        match self {
            Self::Known(text) => Some(text),
            Self::Unknown(_) => None,
        }
    }

    pub fn is(&self, text: &str) -> bool {
        self.known() == Some(text)
    }

    pub fn is_many(&self) -> bool {
        matches!(self, Self::Unknown(Unknown { many: true, .. }))
    }

    pub fn prefix(&self) -> &str {
        match self {
            Self::Known(prefix) | Self::Unknown(Unknown { prefix, .. }) => prefix,
        }
    }

    pub fn text(&self) -> &str {
        match self {
            Self::Known(text) | Self::Unknown(Unknown { source: text, .. }) => text,
        }
    }

    pub fn may_be(&self, text: &str) -> bool {
        match self {
            Self::Known(known) => known == text,
            Self::Unknown(Unknown { prefix, suffix, .. }) => {
                text.starts_with(prefix) && text.ends_with(suffix)
            }
        }
    }

    pub fn may_be_option(&self) -> bool {
        self.prefix().starts_with('-') || self.known().is_none() && self.prefix().is_empty()
    }

    /// What follows the last `/`. That of `"$HOME/bin/tool"` is known.
    pub fn base_name(&self) -> Option<&str> {
        match self {
            Self::Known(path) => path.rsplit('/').next(),
            Self::Unknown(Unknown { many: true, .. }) => None,
            Self::Unknown(Unknown { suffix, .. }) => suffix.rsplit_once('/').map(|(_, name)| name),
        }
    }
}

impl From<&str> for Word {
    fn from(text: &str) -> Self {
        Self::Known(text.into())
    }
}

/// A command for a message.
pub fn show(words: &[Word]) -> String {
    let shown = words.iter().take(64).map(|word| match word {
        Word::Known(text) if text.is_empty() || text.contains(' ') => format!("'{text}'"),
        _ => word.text().to_owned(),
    });
    quote(&shown.collect::<Vec<_>>().join(" "))
}
