//! Runs or rejoins a process on a terminal, and says how it ended or how to come back to it.

use anyhow::Result;
use blastwall_protocol::rest::{Exec, Process};

use super::terminal::{self, DetachKey, Parting};
use super::{Outcome, Owner, conclude};
use crate::client::Client;
use crate::console::note;
use crate::signals::{Signals, exit_code};

/// `exec` is what started the process just now. Without it, the process is being rejoined.
pub async fn join(
    client: &Client,
    (sandbox, process): (&str, &Process),
    exec: Option<&Exec>,
    detach_key: DetachKey,
    owner: Owner,
    signals: &mut Signals,
) -> Result<Outcome> {
    // A private daemon leaves with this client, so there would be nothing to come back to.
    let private = owner == Owner::Run { private_daemon: true };
    let key = if private { DetachKey::NONE } else { detach_key };
    let parting = terminal::attach(client, (sandbox, process), exec.is_none(), key, signals).await;
    let way_back = || {
        note("hint", format!("come back with `blastwall shell {sandbox} --attach {}`", process.id));
    };
    match parting {
        Ok(Parting::Exited(exit)) => {
            Ok(Outcome::Ended(conclude(&exit, exec.unwrap_or(&Exec::default()), owner)))
        }
        Ok(Parting::Detached) => {
            note("note", "detached; the process is still running");
            way_back();
            Ok(Outcome::Detached)
        }
        Ok(Parting::Signal(signal)) => {
            if owner == Owner::Other {
                way_back();
            }
            Ok(Outcome::Ended(exit_code(signal)))
        }
        Err(error) => {
            if owner == Owner::Other {
                way_back();
            }
            Err(error)
        }
    }
}
