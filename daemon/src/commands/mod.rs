//! Judges the commands that are submitted through the API.

use std::collections::BTreeMap;

use blastwall_protocol::rest::{Action, CommandPolicy, Explanation, Policy, PolicyWarning};

/// A rule that cannot be used.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{field}: {message}")]
pub struct Mistake {
    /// Such as `commands.deny[0]`.
    pub field: String,
    pub message: String,
}

#[derive(Clone, Copy, Debug)]
pub enum Submitted<'a> {
    Line(&'a str),
    Argv(&'a [String]),
}

/// The default is open.
#[derive(Debug, Default)]
pub struct Rules {
    open_unless: Option<Action>,
}

impl Rules {
    pub fn compile(policy: &CommandPolicy) -> Result<Self, Mistake> {
        let asks = policy.default == Action::Ask || !policy.ask.is_empty();
        let denies = policy.default == Action::Deny || !policy.deny.is_empty();
        Ok(Self { open_unless: asks.then_some(Action::Ask).or(denies.then_some(Action::Deny)) })
    }

    /// Whether everything is allowed, so that `judge` answers at once.
    pub fn is_open(&self) -> bool {
        self.open_unless.is_none()
    }

    /// Blocks unless `is_open`: call it through `spawn_blocking`.
    pub fn judge(&self, _: Submitted, _env: &BTreeMap<String, String>) -> Explanation {
        let (action, why) = match self.open_unless {
            None => (Action::Allow, "No rule restricts commands."),
            Some(action) => (action, "The command cannot be judged."),
        };
        Explanation { action, rule: None, why: why.into() }
    }
}

pub fn warnings(_: &Policy, _path_variable: &str, _home: &str) -> Vec<PolicyWarning> {
    Vec::new()
}
