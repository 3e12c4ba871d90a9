//! What a sandbox may do. The same shape serves a request, a stored policy and a policy file.

use std::collections::BTreeMap;
use std::fmt;

use serde::de::value::MapAccessDeserializer;
use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};
use utoipa::ToSchema;

use super::is_default;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Policy {
    pub egress: EgressPolicy,
    #[serde(skip_serializing_if = "is_default")]
    pub commands: CommandPolicy,
    #[serde(skip_serializing_if = "is_default")]
    pub filesystem: FilesystemPolicy,
    /// Each variable that gets a placeholder, and the name of the stored secret behind it.
    #[serde(skip_serializing_if = "is_default")]
    pub secrets: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "is_default")]
    pub violations: ViolationPolicy,
}

/// `deny` beats `ask`, `ask` beats `allow`, and what none of them names gets the `default`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct EgressPolicy {
    #[serde(skip_serializing_if = "is_default")]
    pub mode: EgressMode,
    #[serde(skip_serializing_if = "is_default")]
    pub default: EgressDefault,
    /// A host without a port means ports 80 and 443.
    pub allow: Vec<EgressRule>,
    /// A host without a port means every port.
    #[serde(skip_serializing_if = "is_default")]
    pub ask: Vec<EgressRule>,
    /// A host without a port means every port.
    pub deny: Vec<EgressRule>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum EgressMode {
    #[default]
    Enforce,
    /// Lets through, and records, what `enforce` would have denied for lack of a rule.
    Observe,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum EgressDefault {
    #[default]
    Deny,
    Ask,
}

#[derive(Clone, Debug, PartialEq, Serialize, ToSchema)]
#[serde(untagged)]
pub enum EgressRule {
    /// A name, `*.` wildcard, address, range or `@set`, with an optional port.
    Host(String),
    Request(Box<RequestRule>),
}

/// Some of a host's HTTP requests. Each field that is given narrows it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct RequestRule {
    pub host: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub methods: Option<Vec<String>>,
    /// `*` matches within one segment, and `**` any number of segments.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub paths: Option<Vec<String>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub graphql: Option<GraphqlRule>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub git_push: Option<GitPushRule>,
    /// In `allow`: matches no request that carries a credential other than a secret's placeholder.
    #[serde(default, skip_serializing_if = "is_default")]
    pub only_secrets: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct GraphqlRule {
    /// Default: all three.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub operations: Option<Vec<GraphqlOperation>>,
    /// Top-level fields, such as `volumeDelete` or `volume*`. Aliases and the names of operations
    /// are the client's choice, so no rule looks at them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fields: Option<Vec<String>>,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, ToSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum GraphqlOperation {
    Query,
    Mutation,
    Subscription,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct GitPushRule {
    /// Patterns such as `agent/*`. One that starts with `refs/` names any ref. Default: every ref.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub branches: Option<Vec<String>>,
}

/// Judges the commands that are submitted through the API. `deny` beats `ask`, which beats `allow`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct CommandPolicy {
    pub default: Action,
    #[serde(skip_serializing_if = "is_default")]
    pub allow: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub ask: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub deny: Vec<String>,
}

/// Ordered from the mildest to the strictest.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    #[default]
    Allow,
    Ask,
    Deny,
}

/// Paths in the guest. A relative one starts where commands do.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct FilesystemPolicy {
    /// When given, nothing else can be changed. Empty means that nothing can.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub writable: Option<Vec<String>>,
    /// Can be neither read nor changed.
    #[serde(skip_serializing_if = "is_default")]
    pub hidden: Vec<String>,
}

/// What each kind of violation leads to, beside its event.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ViolationPolicy {
    /// For the kinds that are not given. Default: `record`.
    #[serde(skip_serializing_if = "is_default")]
    pub default: Reaction,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub denied_burst: Option<Reaction>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub random_names: Option<Reaction>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub misplaced_secret: Option<Reaction>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub agent_protocol: Option<Reaction>,
}

/// Ordered from the mildest to the strictest.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum Reaction {
    #[default]
    Record,
    Pause,
    End,
}

impl<T: Into<String>> From<T> for EgressRule {
    fn from(host: T) -> Self {
        Self::Host(host.into())
    }
}

/// One line, by which errors, events and a 403 name the rule.
impl fmt::Display for EgressRule {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let rule = match self {
            Self::Host(host) => return f.write_str(host),
            Self::Request(rule) => rule,
        };
        let mut words: Vec<String> = Vec::new();
        let list = |items: &Option<Vec<String>>| items.as_ref().map(|items| items.join(","));
        words.extend(list(&rule.methods));
        words.push(rule.host.clone());
        words.extend(list(&rule.paths));
        if let Some(GraphqlRule { operations, fields }) = &rule.graphql {
            let named = |all: &Vec<_>| all.iter().map(GraphqlOperation::to_string).collect();
            words.push("graphql".into());
            words.extend(list(&operations.as_ref().map(named)));
            words.extend(list(fields));
        }
        if let Some(GitPushRule { branches }) = &rule.git_push {
            words.push("git push".into());
            words.extend(list(branches));
        }
        words.extend(rule.only_secrets.then(|| "only secrets".into()));
        f.write_str(&words.join(" "))
    }
}

impl fmt::Display for GraphqlOperation {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Query => "query",
            Self::Mutation => "mutation",
            Self::Subscription => "subscription",
        })
    }
}

/// By hand, since `untagged` would replace "unknown field `metods`" with a message that says nothing.
impl<'de> Deserialize<'de> for EgressRule {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Either;

        impl<'de> Visitor<'de> for Either {
            type Value = EgressRule;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("a host, or a request rule with a `host`")
            }

            fn visit_str<E>(self, host: &str) -> Result<EgressRule, E> {
                Ok(host.into())
            }

            fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<EgressRule, A::Error> {
                Box::deserialize(MapAccessDeserializer::new(map)).map(EgressRule::Request)
            }
        }

        deserializer.deserialize_any(Either)
    }
}
