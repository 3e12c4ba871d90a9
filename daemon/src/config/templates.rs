//! `[templates]`.

use serde::Deserialize;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Templates {}

impl Templates {
    pub(super) fn check(&self) -> anyhow::Result<()> {
        Ok(())
    }
}
