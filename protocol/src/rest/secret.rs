use std::fmt;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// A secret's value, which `Debug` does not show.
#[derive(Clone, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(transparent)]
pub struct SecretValue(pub String);

impl fmt::Debug for SecretValue {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("[redacted]")
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct CreateSecret {
    pub name: String,
    pub value: SecretValue,
    /// Names, `*.` wildcards and `@sets`, each with an optional port. Default port: 443.
    pub hosts: Vec<String>,
    /// Default: all.
    pub methods: Option<Vec<String>>,
    /// Default: all.
    pub paths: Option<Vec<String>>,
    /// Delete it once no sandbox has it, and ten minutes have passed since it was made.
    #[serde(default)]
    pub temporary: bool,
}

/// Without `value`, a change may only narrow where the secret goes.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct UpdateSecret {
    pub value: Option<SecretValue>,
    pub hosts: Option<Vec<String>>,
    /// `null` means all.
    #[serde(deserialize_with = "super::present", skip_serializing_if = "Option::is_none")]
    pub methods: Option<Option<Vec<String>>>,
    /// `null` means all.
    #[serde(deserialize_with = "super::present", skip_serializing_if = "Option::is_none")]
    pub paths: Option<Option<Vec<String>>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Secret {
    pub id: String,
    pub name: String,
    pub hosts: Vec<String>,
    pub methods: Option<Vec<String>>,
    pub paths: Option<Vec<String>>,
    pub temporary: bool,
    /// Counts the values that it has had.
    pub revision: u32,
    pub created_at: DateTime<Utc>,
    pub updated_at: DateTime<Utc>,
}
