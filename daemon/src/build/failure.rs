//! Who is to blame when a build fails.

use blastwall_oci as oci;
use blastwall_protocol::rest::{BuildFailure, BuildFailureReason as Reason};

use crate::sandbox::Error;
use crate::template::Fault;

pub fn internal(error: impl Into<anyhow::Error>) -> BuildFailure {
    BuildFailure::platform(Reason::Internal, format!("{:#}", error.into()))
}

pub(super) fn interrupted() -> BuildFailure {
    BuildFailure::platform(Reason::Interrupted, "the daemon stopped before the build had ended")
}

pub(super) fn of_image(error: oci::Error) -> BuildFailure {
    let detail = error.to_string();
    match error {
        oci::Error::BadReference(_) | oci::Error::NotFound(_) => {
            BuildFailure::user(Reason::ImageNotFound, detail)
        }
        oci::Error::Unauthorized(_) => BuildFailure::user(Reason::Unauthorized, detail),
        oci::Error::RefusedAddress(_) => BuildFailure::user(Reason::AddressRefused, detail),
        oci::Error::WrongDigest(_) => BuildFailure::user(Reason::DigestMismatch, detail),
        oci::Error::TooLarge(_) => BuildFailure::user(Reason::TooLarge, detail),
        oci::Error::BadImage(_) => BuildFailure::user(Reason::InvalidImage, detail),
        oci::Error::Cancelled => BuildFailure::user(Reason::Cancelled, detail),
        // Trying again may help, which is what a caller wants to know of a cause.
        oci::Error::Interrupted(_) | oci::Error::Registry(_) => {
            BuildFailure::platform(Reason::RegistryUnavailable, detail)
        }
        oci::Error::Io(_) => BuildFailure::platform(Reason::Internal, detail),
    }
}

impl From<Fault> for BuildFailure {
    fn from(fault: Fault) -> Self {
        Error::from(fault).into()
    }
}

impl From<Error> for BuildFailure {
    fn from(error: Error) -> Self {
        let detail = error.to_string();
        match error {
            Error::TemplateNotFound { .. } => Self::user(Reason::ImageNotFound, detail),
            Error::TemplateFailed(_) => Self::workload(Reason::StartFailed, detail),
            Error::TooLarge(_) => Self::user(Reason::TooLarge, detail),
            Error::Guest(_) | Error::GuestMisbehaved => Self::workload(Reason::StepFailed, detail),
            Error::Ended(ended) => Self { reason: Reason::StepFailed, cause: ended.cause, detail },
            Error::ShuttingDown | Error::Draining | Error::Interrupted => {
                Self::platform(Reason::Interrupted, detail)
            }
            Error::HostFull(_)
            | Error::HostDiskFull(_)
            | Error::Damaged(_)
            | Error::NoDatabase
            | Error::NoStorage
            | Error::NoNode
            | Error::Internal(_) => Self::platform(Reason::Internal, detail),
            _ => Self::user(Reason::Refused, detail),
        }
    }
}
