//! Why a step, a cell or a run did not pass, and whose doing that was.

use blastwall_protocol::rest::{
    BuildFailure, Cause, EndReason, Ended, Exit, ExitReason, RunReason, RunResult, RunState,
};

use crate::metrics::label;
use crate::sandbox::Error;

const DETAIL_CHARS: usize = 1000;

#[derive(Clone, Debug)]
pub struct Failure(pub Box<RunResult>);

pub type Outcome<T = ()> = Result<T, Failure>;

impl Failure {
    pub fn new(reason: RunReason, cause: Cause, detail: impl AsRef<str>) -> Self {
        let exit_code = match (reason, cause) {
            (RunReason::Cancelled | RunReason::Superseded, _) => 130,
            (RunReason::StepTimeout | RunReason::RunTimeout, _) => 124,
            (RunReason::CommandDenied, _) => 126,
            (_, Cause::Workload) => 1,
            _ => 125,
        };
        let (cause, detail) = (Some(cause), Some(printable(detail.as_ref(), DETAIL_CHARS)));
        Self(Box::new(RunResult { reason, cause, exit_code, step: None, cell: None, detail }))
    }

    pub fn user(reason: RunReason, detail: impl AsRef<str>) -> Self {
        Self::new(reason, Cause::User, detail)
    }

    pub fn workload(reason: RunReason, detail: impl AsRef<str>) -> Self {
        Self::new(reason, Cause::Workload, detail)
    }

    pub fn source(detail: impl AsRef<str>) -> Self {
        Self::user(RunReason::SourceFailed, detail)
    }

    pub fn out_of_time() -> Self {
        Self::workload(RunReason::RunTimeout, "the run passed its `timeout_seconds`")
    }

    /// For a step whose sandbox lives on. `limit` is its own timeout, in seconds.
    pub fn of_step(exit: &Exit, limit: Option<u64>) -> Option<Self> {
        let (reason, code) = match (exit.reason, exit.exit_code) {
            (ExitReason::Exited, Some(0)) => return None,
            (ExitReason::Timeout, _) => {
                if limit.is_none_or(|seconds| exit.duration_ms < seconds * 1000) {
                    return Some(Self::out_of_time());
                }
                (RunReason::StepTimeout, None)
            }
            (ExitReason::OutOfMemory, _) => (RunReason::OutOfMemory, Some(128 + libc::SIGKILL)),
            (ExitReason::Signaled, _) => {
                (RunReason::StepFailed, exit.signal.and_then(|signal| signal.checked_add(128)))
            }
            (_, code) => (RunReason::StepFailed, code),
        };
        let mut failure = Self::workload(reason, format!("it {}", describe(exit)));
        // The guest chooses the number, and a shell would take 256 for success.
        if let Some(code @ 1..=255) = code {
            failure.0.exit_code = code;
        }
        Some(failure)
    }

    /// Whether later steps can still run in the same sandbox.
    pub fn is_local(&self) -> bool {
        use RunReason::{CommandDenied, OutOfMemory, ServiceFailed, StepFailed, StepTimeout};
        matches!(
            self.0.reason,
            StepFailed | StepTimeout | OutOfMemory | CommandDenied | ServiceFailed
        )
    }
}

pub fn passed() -> RunResult {
    let reason = RunReason::Passed;
    RunResult { reason, cause: None, exit_code: 0, step: None, cell: None, detail: None }
}

pub fn state_after(result: &RunResult) -> RunState {
    match (result.reason, result.cause) {
        (RunReason::Passed, _) => RunState::Passed,
        (RunReason::Cancelled | RunReason::Superseded, _) => RunState::Cancelled,
        (_, Some(Cause::Workload)) => RunState::Failed,
        _ => RunState::Errored,
    }
}

/// What a process did, to follow its name.
pub fn describe(exit: &Exit) -> String {
    let error = exit.error.as_deref().unwrap_or_default();
    match exit.reason {
        ExitReason::Exited => format!("exited with {}", exit.exit_code.unwrap_or_default()),
        ExitReason::Signaled => format!("was ended by signal {}", exit.signal.unwrap_or_default()),
        ExitReason::Timeout => "timed out".into(),
        ExitReason::OutOfMemory => "ran out of memory".into(),
        ExitReason::FailedToStart => format!("could not start: {error}"),
        ExitReason::SandboxEnded | ExitReason::Unknown => format!("was lost: {error}"),
    }
}

/// The start of untrusted text, as one line that does nothing to a terminal.
pub fn printable(text: &str, most: usize) -> String {
    let mut line = String::new();
    for (count, c) in text.trim().chars().enumerate() {
        match c {
            _ if count == most => return line + "…",
            '\n' | '\r' | '\t' => line.push(' '),
            '"' | '\'' | '\\' => line.push(c),
            _ => line.extend(c.escape_debug()),
        }
    }
    line
}

impl From<Ended> for Failure {
    fn from(Ended { reason, cause, detail, .. }: Ended) -> Self {
        let detail = detail.map(|detail| format!(": {detail}")).unwrap_or_default();
        let detail = format!("the sandbox ended ({}){detail}", label(reason));
        match reason {
            EndReason::Expired => Self::out_of_time(),
            EndReason::PolicyViolation => Self::workload(RunReason::PolicyViolation, detail),
            _ => Self::new(RunReason::SandboxEnded, cause, detail),
        }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let detail = error.to_string();
        let (reason, cause) = match error {
            Error::Ended(ended) => return ended.into(),
            Error::Detained(_) | Error::GuestMisbehaved => {
                (RunReason::PolicyViolation, Cause::Workload)
            }
            Error::CommandDenied(_) | Error::CommandNotApproved(_) => {
                (RunReason::CommandDenied, Cause::Workload)
            }
            Error::Guest(_) => (RunReason::StepFailed, Cause::Workload),
            Error::Invalid(_)
            | Error::Policy(_)
            | Error::PolicyNotFound(_)
            | Error::SecretNotGranted(_)
            | Error::OutsideCeiling(_)
            | Error::ScopeMissing(_) => (RunReason::InvalidDescription, Cause::User),
            Error::TemplateNotFound { .. } | Error::TemplateFailed(_) => {
                (RunReason::TemplateFailed, Cause::User)
            }
            Error::Quota(_) | Error::QuotaInUse(_) | Error::TooMany(_) => {
                (RunReason::NoRoom, Cause::User)
            }
            Error::KeyRevoked | Error::KeyExpired | Error::TenantSuspended => {
                (RunReason::KeyRevoked, Cause::User)
            }
            Error::HostFull(_) => (RunReason::NoRoom, Cause::Platform),
            _ => (RunReason::PlatformError, Cause::Platform),
        };
        Self::new(reason, cause, detail)
    }
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        Error::from(error).into()
    }
}

impl From<BuildFailure> for Failure {
    fn from(failure: BuildFailure) -> Self {
        // No step has run, so the code under test is not to blame.
        let cause = if failure.cause == Cause::Platform { Cause::Platform } else { Cause::User };
        Self::new(RunReason::TemplateFailed, cause, failure.detail)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_step_never_gives_a_code_that_reads_as_success() {
        use ExitReason::{Exited, FailedToStart, Signaled, Timeout};
        for (reason, exit_code, signal, limit, expected) in [
            (Exited, Some(0), None, None, None),
            (Exited, Some(3), None, None, Some((RunReason::StepFailed, 3))),
            (Exited, Some(256), None, None, Some((RunReason::StepFailed, 1))),
            (Signaled, None, Some(15), None, Some((RunReason::StepFailed, 143))),
            (Signaled, None, Some(-128), None, Some((RunReason::StepFailed, 1))),
            (Signaled, None, Some(i32::MAX), None, Some((RunReason::StepFailed, 1))),
            (FailedToStart, Some(127), None, None, Some((RunReason::StepFailed, 127))),
            (Timeout, None, None, Some(2), Some((RunReason::StepTimeout, 124))),
            (Timeout, None, None, Some(3), Some((RunReason::RunTimeout, 124))),
        ] {
            let exit =
                Exit { reason, exit_code, signal, error: None, duration_ms: 2001, blocked: vec![] };
            let got = Failure::of_step(&exit, limit).map(|it| (it.0.reason, it.0.exit_code));
            assert_eq!(got, expected, "{exit:?}");
        }
    }

    #[test]
    fn untrusted_text_becomes_one_harmless_line() {
        assert_eq!(printable("é \"a\"\n\x1b[2J\u{202e}", 99), r#"é "a" \u{1b}[2J\u{202e}"#);
        assert_eq!(printable("abc", 2), "ab…");
    }
}
