//! What a command's ending means for this client's exit code and its user.

use blastwall_protocol::rest::{Exec, Exit, ExitReason};

use super::{Owner, PLATFORM_FAILED};
use crate::console::note;
use crate::signals;

pub fn exit_code(exit: &Exit) -> u8 {
    let own = exit.exit_code.and_then(|code| u8::try_from(code).ok());
    match exit.reason {
        ExitReason::Exited => own.unwrap_or(PLATFORM_FAILED),
        ExitReason::Signaled => {
            exit.signal.filter(|&signal| signal > 0).map_or(PLATFORM_FAILED, signals::exit_code)
        }
        ExitReason::Timeout => 124,
        ExitReason::OutOfMemory => signals::exit_code(signals::KILL),
        ExitReason::FailedToStart => own.filter(|&code| code == 127).unwrap_or(126),
        ExitReason::SandboxEnded | ExitReason::Unknown => PLATFORM_FAILED,
    }
}

pub fn explain(exit: &Exit, exec: &Exec, owner: Owner) {
    let detail = exit.error.as_ref().map(|error| format!(": {error}")).unwrap_or_default();
    match exit.reason {
        ExitReason::Exited | ExitReason::Signaled => {}
        ExitReason::Timeout => note("error", "the command ran past its --timeout and was killed"),
        ExitReason::OutOfMemory => {
            note("error", "the command ran out of memory and was killed");
            match owner {
                Owner::Run { .. } => note("hint", "give it more with --memory"),
                Owner::Step { .. } => note("hint", "give it more with `memory_mib`"),
                Owner::Other => note("hint", "create a sandbox with a larger --memory"),
            }
        }
        ExitReason::FailedToStart => {
            note("error", exit.error.as_deref().unwrap_or("the command did not start"));
            if matches!(exec.argv.as_deref(), Some([word]) if word.contains(' ')) {
                note("hint", "that was taken as a program's name; use -c to run a shell line");
            }
        }
        ExitReason::SandboxEnded => note("error", format!("the sandbox ended first{detail}")),
        ExitReason::Unknown => {
            note("error", format!("the command ended in a way this client does not know{detail}"));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exit_codes() {
        use ExitReason::*;
        for (reason, code, signal, expected) in [
            (Exited, Some(0), None, 0),
            (Exited, Some(255), None, 255),
            (Exited, Some(256), None, 125),
            (Signaled, None, Some(15), 143),
            (Signaled, None, Some(-128), 125),
            (Timeout, None, Some(9), 124),
            (OutOfMemory, Some(1), None, 137),
            (FailedToStart, Some(127), None, 127),
            (FailedToStart, Some(0), None, 126),
            (SandboxEnded, Some(0), None, 125),
        ] {
            let exit = Exit {
                reason,
                exit_code: code,
                signal,
                error: None,
                duration_ms: 0,
                blocked: vec![],
            };
            assert_eq!(exit_code(&exit), expected, "{exit:?}");
        }
    }
}
