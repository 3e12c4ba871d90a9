//! `blastwall shell`.

use std::io::IsTerminal;

use anyhow::Result;
use blastwall_protocol::rest::Exec;

use crate::connection::Connection;
use crate::failure::hinted;
use crate::options::{self, Pair, TerminalOptions};
use crate::process::{self, Owner, Streams};
use crate::signals::Signals;

const HELP: &str = "\
Ctrl-] detaches, and leaves the shell running. Exit codes are those of `blastwall run`.";

#[derive(clap::Args)]
#[command(after_help = HELP)]
pub struct Args {
    /// The sandbox's id, or a unique start or end of it
    id: String,
    /// Go back to a process that has a terminal, in place of starting a shell
    #[arg(long, value_name = "PROCESS", conflicts_with_all = ["env", "user", "cwd"])]
    attach: Option<String>,
    /// Set a variable; NAME alone passes on your own value (repeatable)
    #[arg(short, long, value_name = "NAME[=VALUE]", value_parser = options::variable)]
    env: Vec<Pair>,
    /// User to run as [default: the template's]
    #[arg(short, long, value_name = "NAME")]
    user: Option<String>,
    /// Working directory in the sandbox
    #[arg(short = 'w', long, value_name = "PATH")]
    cwd: Option<String>,
    #[command(flatten)]
    terminal: TerminalOptions,
    #[command(flatten)]
    connection: Connection,
}

pub async fn main(args: Args) -> Result<u8> {
    let client = args.connection.client().await?;
    let id = client.resolve(&args.id).await?;
    let (detach_key, on_terminal) = (args.terminal.detach_key, std::io::stdin().is_terminal());
    let Some(given) = &args.attach else {
        let mut exec = Exec {
            command: Some(r#"exec "${SHELL:-sh}""#.to_owned()),
            env: args.env.into_iter().collect(),
            user: args.user,
            cwd: args.cwd,
            ..Exec::default()
        };
        if on_terminal {
            process::give_terminal(&mut exec);
        }
        let streams = Streams { interactive: true, json: false, detach_key };
        let mut signals = Signals::catch()?;
        return Ok(process::run(&client, &id, exec, streams, Owner::Other, &mut signals)
            .await?
            .code());
    };
    let process = client.process(&id, given).await?;
    if !(process.pty && on_terminal) {
        let lacking = if process.pty { "standard input is not" } else { "the process is not on" };
        return Err(hinted(
            format!("cannot attach: {lacking} a terminal"),
            "`blastwall logs --follow` shows its output, and `blastwall stdin` feeds it",
        ));
    }
    let mut signals = Signals::catch()?;
    let joined =
        process::join(&client, (&id, &process), None, detach_key, Owner::Other, &mut signals);
    Ok(joined.await?.code())
}
