//! `[runs]`.

use serde::Deserialize;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Runs {}

impl Runs {
    pub(super) fn check(&self) -> anyhow::Result<()> {
        Ok(())
    }
}
