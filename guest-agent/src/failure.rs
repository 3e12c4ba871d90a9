//! Turns the guest's errors into the protocol's failures.

use std::fmt::Display;
use std::io::{self, ErrorKind};

use blastwall_protocol::guest::{Failure, FailureKind};

pub fn new(kind: FailureKind, message: impl Display) -> Failure {
    Failure { kind, message: message.to_string() }
}

/// `doing` names the operation and its object, as in `read /etc/shadow`.
pub fn from_io(doing: impl Display, error: &io::Error) -> Failure {
    let kind = match error.kind() {
        ErrorKind::NotFound => FailureKind::NotFound,
        ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem => {
            FailureKind::PermissionDenied
        }
        ErrorKind::AlreadyExists => FailureKind::AlreadyExists,
        ErrorKind::IsADirectory => FailureKind::IsDirectory,
        ErrorKind::NotADirectory => FailureKind::NotDirectory,
        ErrorKind::DirectoryNotEmpty => FailureKind::NotEmpty,
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded => FailureKind::NoSpace,
        ErrorKind::InvalidInput | ErrorKind::InvalidData | ErrorKind::InvalidFilename => {
            FailureKind::InvalidInput
        }
        ErrorKind::ConnectionRefused => FailureKind::ConnectionRefused,
        _ if error.raw_os_error() == Some(libc::ELOOP) => FailureKind::InvalidInput,
        _ => FailureKind::Other,
    };
    let cause = error.to_string();
    let cause = cause.split(" (os error ").next().unwrap_or_default();
    new(kind, format_args!("{doing}: {cause}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_the_operation_and_the_cause() {
        let failure = from_io("write /a", &io::Error::from_raw_os_error(libc::ENOSPC));
        assert_eq!(failure, new(FailureKind::NoSpace, "write /a: No space left on device"));
    }
}
