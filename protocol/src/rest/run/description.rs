//! What a run does: `blastwall.toml`, or the same as JSON.

use std::collections::BTreeMap;
use std::fmt;

use serde::de::{self, Visitor};
use serde::{Deserialize, Deserializer, Serialize};
use utoipa::ToSchema;

use crate::rest::Policy;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct RunDescription {
    /// Default: `base`.
    pub template: Option<String>,
    /// A registry reference, in place of `template`.
    pub image: Option<String>,
    pub vcpus: Option<u32>,
    pub memory_mib: Option<u32>,
    pub disk_mib: Option<u32>,
    /// For all steps together. Waiting for a turn or for room does not count. Default: 3600.
    pub timeout_seconds: Option<u64>,
    /// Set for every step and service.
    #[serde(deserialize_with = "variables")]
    pub env: BTreeMap<String, String>,
    #[serde(rename = "service")]
    pub services: Vec<RunService>,
    #[serde(rename = "step")]
    pub steps: Vec<RunStep>,
}

/// Paths start at the top of the source tree.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct RunStep {
    /// Default: `step-N`, counted from 1.
    #[serde(default)]
    pub name: String,
    /// A shell script, which stops at the first command that fails.
    pub run: String,
    #[serde(default, deserialize_with = "variables")]
    pub env: BTreeMap<String, String>,
    pub user: Option<String>,
    pub cwd: Option<String>,
    pub timeout_seconds: Option<u64>,
    #[serde(default)]
    pub when: RunWhen,
    /// Its failure does not fail the run.
    #[serde(default)]
    pub allow_failure: bool,
    /// Default: nothing may leave the sandbox.
    pub policy: Option<Policy>,
    /// A stored policy, in place of `policy`.
    pub policy_name: Option<String>,
    /// The services that run during this step, and so share its policy.
    #[serde(default)]
    pub services: Vec<String>,
    /// Files, directories or globs to keep, also after a failure. JUnit reports among them are
    /// summed up.
    #[serde(default)]
    pub artifacts: Vec<String>,
    pub cache: Option<StepCache>,
    /// Variables and their values. This step and all later ones run once for each combination, each
    /// in its own fork of the sandbox.
    #[serde(default, deserialize_with = "axes")]
    pub matrix: BTreeMap<String, Vec<String>>,
    /// With `matrix`: how many cells run at once. Default: 4.
    pub max_parallel: Option<u32>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum RunWhen {
    /// No earlier step has failed.
    #[default]
    Success,
    Failure,
    Always,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct StepCache {
    /// Files, directories or globs. The step sees nothing else of the source.
    pub inputs: Vec<String>,
    /// Lets untrusted runs start from what this step made with secrets.
    #[serde(default)]
    pub share_with_untrusted: bool,
}

/// A command that stays in the foreground while the steps that name it run.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct RunService {
    pub name: String,
    pub run: String,
    #[serde(default, deserialize_with = "variables")]
    pub env: BTreeMap<String, String>,
    pub user: Option<String>,
    pub cwd: Option<String>,
    #[serde(default)]
    pub ready: ServiceReadiness,
}

/// With neither `port` nor `run`, a service is ready once it has started.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ServiceReadiness {
    /// A TCP port that accepts connections.
    pub port: Option<u16>,
    /// A shell line that succeeds.
    pub run: Option<String>,
    /// Default: 60.
    pub timeout_seconds: Option<u64>,
}

/// A variable's value. Fractions are refused, since `3.10` would become `3.1`.
struct Value(String);

impl<'de> Deserialize<'de> for Value {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Scalar;

        impl Visitor<'_> for Scalar {
            type Value = String;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("text in quotes, a whole number, true or false")
            }

            fn visit_str<E: de::Error>(self, value: &str) -> Result<String, E> {
                Ok(value.into())
            }

            fn visit_bool<E: de::Error>(self, value: bool) -> Result<String, E> {
                Ok(value.to_string())
            }

            fn visit_i64<E: de::Error>(self, value: i64) -> Result<String, E> {
                Ok(value.to_string())
            }

            fn visit_u64<E: de::Error>(self, value: u64) -> Result<String, E> {
                Ok(value.to_string())
            }
        }

        deserializer.deserialize_any(Scalar).map(Self)
    }
}

fn variables<'de, D: Deserializer<'de>>(from: D) -> Result<BTreeMap<String, String>, D::Error> {
    let given = BTreeMap::<String, Value>::deserialize(from)?;
    Ok(given.into_iter().map(|(name, value)| (name, value.0)).collect())
}

fn axes<'de, D: Deserializer<'de>>(from: D) -> Result<BTreeMap<String, Vec<String>>, D::Error> {
    let texts = |values: Vec<Value>| values.into_iter().map(|value| value.0).collect();
    let given = BTreeMap::<String, Vec<Value>>::deserialize(from)?;
    Ok(given.into_iter().map(|(name, values)| (name, texts(values))).collect())
}
