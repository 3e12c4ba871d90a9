//! `blastwall run`. Every way out but detaching destroys the sandbox. If this process is killed,
//! the sandbox's deadline does: it stays a minute ahead of now, or of the command's `--timeout`.

use std::cell::Cell;
use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::time::Duration;

use anyhow::{Context, Result};
use blastwall_protocol::rest::{FilesystemPolicy, Isolation};
use tokio::time::{Instant, sleep, timeout};

use super::lifecycle::mention_boot;
use super::records::Records;
use crate::client::{ApiError, Client};
use crate::connection::{Connection, Target};
use crate::console::note;
use crate::failure::hinted;
use crate::options::{CommandOptions, SandboxOptions, Vmm};
use crate::plan::{Created, Plan, PolicyOptions};
use crate::private_daemon::{self, PrivateDaemon, PrivateOptions};
use crate::process::{self, Outcome, Owner};
use crate::signals::{Signals, exit_code};
use crate::transfer::Files;

const LEASE: Duration = Duration::from_secs(60);
const RENEWAL: Duration = Duration::from_secs(15);
/// What a sandbox gets when its terminal is detached from.
const DETACHED: Duration = Duration::from_secs(15 * 60);
const CLEANUP_LIMIT: Duration = Duration::from_secs(30);
/// Relative to the user's home.
const PROJECT: &str = "project";
const JOIN_ATTEMPTS: u32 = 3;

const HELP: &str = "\
Examples:
  blastwall run -- python3 -c 'print(6 * 7)'
  blastwall run --dir . --allow '*.example.com' --timeout 10m -c 'make && make test'
  blastwall run -- sort < names.txt
  blastwall run -it --ask -- bash
  blastwall run --secret TOKEN@api.example.com -- ./deploy.sh
  blastwall run --learn policy.toml -- pip install requests

Exits with the command's own code, or 124 on timeout, 125 when Blastwall failed, 126 when the
command cannot be run or is denied, 127 when it is not found, and 128+N on signal N.";

#[derive(clap::Args)]
#[command(after_help = HELP)]
pub struct Args {
    /// Upload this directory to ~/project, and run there
    #[arg(long)]
    dir: Option<PathBuf>,
    #[command(flatten)]
    command: CommandOptions,
    #[command(flatten)]
    sandbox: SandboxOptions,
    #[command(flatten)]
    policy: PolicyOptions,
    #[command(flatten)]
    records: Records,
    #[command(flatten)]
    private: PrivateOptions,
    #[command(flatten)]
    connection: Connection,
}

pub async fn main(args: Args) -> Result<u8> {
    let (mut signals, mut daemon) = (Signals::catch()?, None);
    let result = run(args, &mut signals, &mut daemon).await;
    if let Some(daemon) = daemon {
        let _ = signals.race(daemon.release()).await;
    }
    result
}

async fn run(args: Args, signals: &mut Signals, daemon: &mut Option<PrivateDaemon>) -> Result<u8> {
    let mut exec = args.command.request()?;
    let mut request = args.sandbox.request();
    let lease = Lease { timeout: args.command.timeout, started: Cell::new(None) };
    request.ttl_seconds = Some(Some(lease.length().as_secs()));
    if let Some(dir) = &args.dir {
        std::fs::read_dir(dir).with_context(|| format!("cannot read --dir {}", dir.display()))?;
        let cwd = exec.cwd.map(|cwd| Path::new(PROJECT).join(cwd).display().to_string());
        exec.cwd = Some(cwd.unwrap_or(PROJECT.to_owned()));
    }
    let mut plan = args.policy.plan(request)?;
    plan.check(&exec)?;
    plan.defer_filesystem = args.dir.is_some();
    args.records.check()?;
    if args.records.learns() {
        plan.observe();
    }

    let (target, mut attempts) = (args.connection.target()?, 0);
    let (client, Created { sandbox, filesystem }) = loop {
        let client = match &target {
            Target::Configured(client) => client.clone(),
            Target::Local(state) => {
                match signals
                    .race(private_daemon::join_or_start(state, &args.private, daemon))
                    .await
                {
                    Ok(client) => client?,
                    Err(signal) => return Ok(exit_code(signal)),
                }
            }
        };
        attempts += 1;
        let joined = matches!(target, Target::Local(_)) && daemon.is_none();
        match create(&client, &plan, signals).await {
            Ok(Ok(created)) => break (client, created),
            // Another run's private daemon can exit just after it was found.
            Ok(Err(error))
                if joined && attempts < JOIN_ATTEMPTS && has_left(&client, &error).await => {}
            Ok(Err(error)) => return Err(error),
            Err(signal) => return Ok(exit_code(signal)),
        }
    };

    mention_boot(&sandbox);
    let work = async {
        if daemon.is_none() {
            check_foreign_daemon(&args.private, &client, sandbox.isolation)?;
        }
        if let Some(dir) = &args.dir {
            let user = args.command.user.as_deref();
            let files = Files { client: &client, sandbox: &sandbox.id, user };
            match signals.race(files.upload_tree(dir, None, Path::new(PROJECT))).await {
                Ok(uploaded) => {
                    uploaded.with_context(|| format!("cannot upload {}", dir.display()))?
                }
                Err(signal) => return Ok(Outcome::Ended(exit_code(signal))),
            }
            if let Some(rules) = filesystem.clone() {
                // In full, since a rule starts in the template user's home and `--user` has its own.
                let project = files.entry(Path::new(PROJECT)).await?.path;
                exec.filesystem = Some(in_project(rules, &project));
            }
        }
        lease.started.set(Some(Instant::now()));
        let owner = Owner::Run { private_daemon: daemon.is_some() };
        process::run(&client, &sandbox.id, exec, args.command.streams(), owner, signals).await
    };
    let result = tokio::select! {
        result = work => result,
        never = keep_alive(&client, &sandbox.id, &lease) => match never {},
    };
    let ends = !matches!(result, Ok(Outcome::Detached));
    if ends {
        destroy(&client, &sandbox.id, &plan).await;
    } else {
        leave(&client, &sandbox.id, &lease).await?;
    }
    let written = args.records.write(&client, &sandbox.id, filesystem, ends).await;
    result.map(|outcome| if written { outcome.code() } else { process::PLATFORM_FAILED })
}

/// With `--dir`, relative paths start where the command does. A hidden one also stays hidden where
/// it would be without `--dir`, since the policy may have meant that place.
fn in_project(rules: FilesystemPolicy, project: &str) -> FilesystemPolicy {
    let FilesystemPolicy { writable, mut hidden } = rules;
    let moved = |path: &String| {
        let path = path.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
        (!path.starts_with(['/', '~'])).then(|| format!("{project}/{path}"))
    };
    hidden.extend(hidden.iter().filter_map(moved).collect::<Vec<_>>());
    let writable =
        writable.map(|paths| paths.into_iter().map(|path| moved(&path).unwrap_or(path)).collect());
    FilesystemPolicy { writable, hidden }
}

struct Lease {
    timeout: Option<Duration>,
    started: Cell<Option<Instant>>,
}

impl Lease {
    /// From now.
    fn length(&self) -> Duration {
        let used = self.started.get().map(|started| started.elapsed()).unwrap_or_default();
        self.timeout.unwrap_or_default().saturating_sub(used).saturating_add(LEASE)
    }
}

async fn leave(client: &Client, id: &str, lease: &Lease) -> Result<()> {
    let ttl = Duration::from_secs(lease.length().max(DETACHED).as_secs());
    let extended = client.retrying(async || client.extend(id, ttl).await).await;
    extended.context("cannot put off the sandbox's deadline")?;
    let ttl = humantime::format_duration(ttl);
    note(
        "hint",
        format!("the sandbox expires in {ttl}; `blastwall update {id} --ttl` changes that"),
    );
    Ok(())
}

/// Hanging up would not cancel a create, so after a signal its answer is awaited and destroyed.
async fn create(
    client: &Client,
    plan: &Plan,
    signals: &mut Signals,
) -> Result<Result<Created>, i32> {
    let mut creating = pin!(plan.create(client));
    let interrupted = signals.race(&mut creating).await;
    if interrupted.is_err() {
        note("note", "waiting for the sandbox so as to destroy it; press Ctrl-C again to leave");
        match signals.race(timeout(CLEANUP_LIMIT, creating)).await {
            Ok(Ok(Ok(created))) => destroy(client, &created.sandbox.id, plan).await,
            Ok(Ok(Err(_))) => {}
            _ => note("warning", "the sandbox is left to expire"),
        }
    }
    interrupted
}

async fn has_left(client: &Client, error: &anyhow::Error) -> bool {
    let status = error.downcast_ref::<ApiError>().and_then(ApiError::status);
    matches!(status, None | Some(503)) && !client.probe("readyz").await
}

async fn keep_alive(client: &Client, id: &str, lease: &Lease) -> Infallible {
    let mut pause = RENEWAL;
    loop {
        sleep(pause).await;
        // A lasting failure shows in the command's output stream, which reports it.
        let renewed = client.extend(id, lease.length()).await.is_ok();
        pause = if renewed { RENEWAL } else { RENEWAL / 5 };
    }
}

async fn destroy(client: &Client, id: &str, plan: &Plan) {
    let destroyed = timeout(CLEANUP_LIMIT, client.destroy(id)).await;
    plan.discard_secrets(client).await;
    let cause = match destroyed {
        Ok(Ok(())) => return,
        Ok(Err(error)) => error.to_string(),
        Err(_) => "the daemon did not answer".to_owned(),
    };
    note("warning", format!("cannot destroy sandbox {id}, which is left to expire: {cause}"));
}

/// Flags for a private daemon cannot change one that was already there.
fn check_foreign_daemon(asked: &PrivateOptions, client: &Client, actual: Isolation) -> Result<()> {
    let url = client.url();
    if !asked.allow_private.is_empty() {
        note("warning", format!("--allow-private has no effect on the running daemon at {url}"));
    }
    match asked.vmm {
        Some(Vmm::Firecracker) if actual != Isolation::Kvm => Err(hinted(
            format!("--vmm firecracker was asked for, but the daemon at {url} does not use it"),
            "restart that daemon with `--vmm firecracker`, or use another one",
        )),
        Some(Vmm::Qemu) if actual != Isolation::Emulated => {
            note("warning", format!("--vmm qemu has no effect: the daemon at {url} uses KVM"));
            Ok(())
        }
        _ => Ok(()),
    }
}
