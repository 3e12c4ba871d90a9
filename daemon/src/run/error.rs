//! Why a request about runs was refused.

use crate::sandbox;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("run `{0}` does not exist")]
    NotFound(String),
    #[error("artifact `{0}` does not exist in this run")]
    ArtifactNotFound(String),
    #[error("the run has not ended")]
    NotEnded,
    #[error(transparent)]
    Service(#[from] sandbox::Error),
}

impl From<anyhow::Error> for Error {
    fn from(error: anyhow::Error) -> Self {
        Self::Service(error.into())
    }
}
