//! The REST API's requests and answers.
//!
//! Requests refuse unknown fields. Enums in answers may grow, so each has an `Unknown` variant
//! that a client reads a newer value as, and that the daemon never sends.

mod approval;
mod audit;
mod decision;
mod event;
mod file;
mod key;
mod node;
mod operation;
mod policy;
mod process;
mod rates;
mod run;
mod sandbox;
mod secret;
mod template;
mod tenant;
mod upload;

pub use approval::*;
pub use audit::*;
pub use decision::*;
pub use event::*;
pub use file::*;
pub use key::*;
pub use node::*;
pub use operation::*;
pub use policy::*;
pub use process::*;
pub use rates::*;
pub use run::*;
pub use sandbox::*;
pub use secret::*;
pub use template::*;
pub use tenant::*;
pub use upload::*;

use serde::{Deserialize, Deserializer, Serialize};
use utoipa::ToSchema;

/// Every error's body, sent as `application/problem+json`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Problem {
    pub status: u16,
    /// Stable, for programs.
    pub code: String,
    pub title: String,
    pub detail: String,
    /// What to do about it.
    pub hint: Option<String>,
    /// For a mistake in a policy, where it is, such as `egress.allow[2]`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub field: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Page<T> {
    pub items: Vec<T>,
    /// Pass it as `cursor` to get the next page.
    pub next_cursor: Option<String>,
}

/// Tells an explicit `null` from an absent field.
fn present<'de, T: Deserialize<'de>, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<Option<T>>, D::Error> {
    Option::deserialize(deserializer).map(Some)
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
