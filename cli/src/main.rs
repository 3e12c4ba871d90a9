//! The `blastwall` binary.
//! No thread or runtime exists before a command is dispatched, because those of the host fork.

mod ci;
mod client;
mod commands;
mod connection;
mod console;
#[cfg(feature = "daemon")]
mod doctor;
mod failure;
mod held;
mod image;
mod manual;
mod options;
mod output_file;
mod plan;
mod policy_file;
mod private_daemon;
mod process;
mod rates;
mod secret_value;
#[cfg(feature = "daemon")]
mod serve;
#[cfg(feature = "daemon")]
mod setup;
mod signals;
mod text_file;
mod transfer;
#[cfg(not(feature = "daemon"))]
mod without_daemon;
mod worktree;

use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{CommandFactory, Parser, Subcommand};

use commands::{
    approval, cp, create, events, exec, files, fork, forward, inspect, key, kill, lifecycle, logs,
    ls, policy, preview, ps, receipt, rm, run, secret, shell, snapshot, stdin,
};
#[cfg(feature = "daemon")]
use commands::{backup, migrate, restore};
use process::PLATFORM_FAILED;
#[cfg(not(feature = "daemon"))]
use without_daemon::{backup, doctor, migrate, restore, serve, setup};

const EXAMPLES: &str = "\
Examples:
  blastwall setup
  blastwall run -- python3 -c 'print(6 * 7)'
  blastwall run --dir . --allow example.com -- make test

Clients find the daemon through BLASTWALL_URL and BLASTWALL_API_KEY, then through
~/.config/blastwall/config.toml, which `setup` writes.";

/// Run unvetted code in microVMs that reach only what you allow
#[derive(Parser)]
#[command(name = "blastwall", version, after_help = EXAMPLES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Prepare this host, start the daemon and configure this user
    Setup(setup::Args),
    /// Run the daemon
    Serve(serve::Args),
    /// Check what this host can do, and show the fix for each problem
    Doctor(doctor::Args),
    /// Run a command in a new sandbox, then destroy the sandbox
    Run(Box<run::Args>),
    /// Create a sandbox and print its id
    Create(Box<create::Args>),
    /// List sandboxes
    #[command(visible_alias = "list")]
    Ls(ls::Args),
    /// Show a sandbox's state, size, policy and ending
    Inspect(inspect::Args),
    /// Run a command in an existing sandbox
    Exec(exec::Args),
    /// Open a shell in a sandbox, or go back to one
    Shell(shell::Args),
    /// List the processes that were started in a sandbox
    Ps(ps::Args),
    /// Print a process's output, also after its sandbox has ended
    Logs(logs::Args),
    /// Feed or close a background process's standard input
    Stdin(stdin::Args),
    /// Signal a process and its descendants
    Kill(kill::Args),
    /// Copy files and directories into or out of a sandbox
    Cp(cp::Args),
    /// List, describe, make, move, remove and watch a sandbox's files
    Files(files::Args),
    /// Carry local TCP ports to a sandbox's
    Forward(forward::Args),
    /// Make a URL at which a browser can reach a sandbox's port
    Preview(preview::Args),
    /// Save a sandbox to disk with its processes, and free its memory
    Pause(lifecycle::Target),
    /// Carry on with a paused sandbox
    Resume(lifecycle::Resume),
    /// Copy a sandbox with its processes, and print the children's ids
    Fork(fork::Args),
    /// Take, list, protect and delete snapshots
    Snapshot(snapshot::Args),
    /// Put a sandbox back as a snapshot has it
    Rollback(lifecycle::Rollback),
    /// Change a sandbox's deadline
    Update(lifecycle::Update),
    /// Destroy sandboxes
    Rm(rm::Args),
    /// Print what happened in a sandbox, also after it has ended
    Events(events::Args),
    /// Sum up a sandbox: its commands, the hosts it tried, and what it used
    Receipt(receipt::Args),
    /// Check, store, apply and suggest policies
    Policy(policy::Args),
    /// Store the credentials that sandboxes use without seeing them
    Secret(secret::Args),
    /// List and answer what policies hold
    Approval(approval::Args),
    /// Make, list and revoke API keys
    Key(key::Args),
    /// Build, list and delete templates
    Template(Box<commands::template::Args>),
    /// Test a commit or a directory as its blastwall.toml says
    Ci(Box<commands::ci::Args>),
    /// List, follow and cancel runs, and fetch their artifacts
    Runs(Box<commands::runs::Args>),
    /// Give a model a sandbox, as an MCP server on standard input and output
    Mcp(Box<commands::mcp::Args>),
    /// Make, change, suspend and delete tenants
    Tenant(Box<commands::tenant::Args>),
    /// List, follow, export and verify the audit log
    Audit(Box<commands::audit::Args>),
    /// Show what tenants have used
    Usage(Box<commands::usage::Args>),
    /// List the nodes of a cluster
    Nodes(commands::nodes::Args),
    /// Stop taking new work, and wait for the old
    Drain(Box<commands::drain::Args>),
    /// Have the daemon read its configuration and certificates again
    Reload(commands::reload::Args),
    /// Copy the state directory while the daemon runs
    Backup(Box<backup::Args>),
    /// Fill an empty state directory from a backup
    Restore(Box<restore::Args>),
    /// Move this host's records from SQLite to PostgreSQL
    Migrate(Box<migrate::Args>),
    /// Print the script that completes commands in a shell
    Completions(manual::Completions),
    /// Print the manual page
    Man(manual::Man),
}

fn main() -> ExitCode {
    // These pass on a command's own exit code, so their failures must not look like one.
    let wraps_command = std::env::args_os()
        .nth(1)
        .is_some_and(|name| ["run", "exec", "shell", "ci"].iter().any(|known| name == *known));
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) => {
            let _ = error.print();
            return ExitCode::from(match (error.use_stderr(), wraps_command) {
                (false, _) => 0,
                (true, true) => PLATFORM_FAILED,
                (true, false) => 2,
            });
        }
    };
    ExitCode::from(match dispatch(cli.command) {
        Ok(code) => code,
        Err(error) if error.is::<console::Closed>() => signals::exit_code(signals::PIPE),
        Err(error) => {
            failure::report(&error);
            if wraps_command { process::failure_code(&error) } else { 1 }
        }
    })
}

fn dispatch(command: Command) -> Result<u8> {
    match command {
        Command::Setup(args) => block_on(setup::main(args)),
        Command::Serve(args) => Ok(serve::main(args)),
        Command::Doctor(args) => doctor::main(args),
        Command::Run(args) => block_on(run::main(*args)),
        Command::Create(args) => block_on(create::main(*args)),
        Command::Ls(args) => block_on(ls::main(args)),
        Command::Inspect(args) => block_on(inspect::main(args)),
        Command::Exec(args) => block_on(exec::main(args)),
        Command::Cp(args) => block_on(cp::main(args)),
        Command::Shell(args) => block_on(shell::main(args)),
        Command::Ps(args) => block_on(ps::main(args)),
        Command::Logs(args) => block_on(logs::main(args)),
        Command::Stdin(args) => block_on(stdin::main(args)),
        Command::Kill(args) => block_on(kill::main(args)),
        Command::Files(args) => block_on(files::main(args)),
        Command::Forward(args) => block_on(forward::main(args)),
        Command::Preview(args) => block_on(preview::main(args)),
        Command::Fork(args) => block_on(fork::main(args)),
        Command::Snapshot(args) => block_on(snapshot::main(args)),
        Command::Pause(args) => block_on(lifecycle::pause(args)),
        Command::Resume(args) => block_on(lifecycle::resume(args)),
        Command::Rollback(args) => block_on(lifecycle::roll_back(args)),
        Command::Update(args) => block_on(lifecycle::update(args)),
        Command::Rm(args) => block_on(rm::main(args)),
        Command::Events(args) => block_on(events::main(args)),
        Command::Receipt(args) => block_on(receipt::main(args)),
        Command::Policy(args) => block_on(policy::main(args)),
        Command::Secret(args) => block_on(secret::main(args)),
        Command::Approval(args) => block_on(approval::main(args)),
        Command::Key(args) => block_on(key::main(args)),
        Command::Template(args) => block_on(commands::template::main(*args)),
        Command::Ci(args) => block_on(commands::ci::main(*args)),
        Command::Runs(args) => block_on(commands::runs::main(*args)),
        Command::Mcp(args) => block_on(commands::mcp::main(*args)),
        Command::Tenant(args) => block_on(commands::tenant::main(*args)),
        Command::Audit(args) => block_on(commands::audit::main(*args)),
        Command::Usage(args) => block_on(commands::usage::main(*args)),
        Command::Drain(args) => block_on(commands::drain::main(*args)),
        Command::Nodes(args) => block_on(commands::nodes::main(args)),
        Command::Migrate(args) => migrate::main(*args),
        Command::Reload(args) => block_on(commands::reload::main(args)),
        Command::Backup(args) => backup::main(*args),
        Command::Restore(args) => restore::main(*args),
        Command::Completions(args) => manual::completions(args, Cli::command()),
        Command::Man(args) => manual::man(args, Cli::command()),
    }
}

fn block_on(command: impl Future<Output = Result<u8>>) -> Result<u8> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .context("cannot start the async runtime")?;
    let result = runtime.block_on(command);
    // A read of a stdin that never closes cannot be cancelled, and must not hold up the exit.
    runtime.shutdown_background();
    result
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_two_flags_clash() {
        Cli::command().debug_assert();
    }
}
