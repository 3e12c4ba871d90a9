//! `blastwall run`. Every way out destroys the sandbox, but for detaching and for changes that could
//! not be brought back. If this process is killed, the sandbox's deadline destroys it, or pauses it
//! if changes were to come back.

use std::cell::Cell;
use std::path::Path;
use std::pin::pin;
use std::time::Duration;

use anyhow::Result;
use blastwall_protocol::rest::{CreateTemplate, FilesystemPolicy, ImageConfig, OnExpiry, Template};
use tokio::time::{Instant, timeout};

use super::lease::{Lease, leave};
use super::lifecycle::mention_boot;
use super::records::Records;
use super::rescue;
use crate::client::{ApiError, Client, named};
use crate::connection::{Connection, Target};
use crate::console::note;
use crate::options::{CommandOptions, ImageOptions, SandboxOptions, no_command};
use crate::plan::{Created, Plan, PolicyOptions};
use crate::private_daemon::{self, PrivateDaemon, PrivateOptions};
use crate::process::{self, DetachKey, Outcome, Owner};
use crate::signals::{Signals, exit_code};
use crate::transfer::Files;
use crate::worktree::{PROJECT, WorktreeOptions};
use crate::{failure, image};

const CLEANUP_LIMIT: Duration = Duration::from_secs(30);
const JOIN_ATTEMPTS: u32 = 3;

const HELP: &str = "\
Examples:
  blastwall run -- python3 -c 'print(6 * 7)'
  blastwall run --dir . --allow '*.example.com' --timeout 10m -c 'make && make test'
  blastwall run --dir . --apply -- ./format.sh
  blastwall run --image registry.example.com/python:3.12 -- python -V
  blastwall run -- sort < names.txt
  blastwall run -it --ask -- bash
  blastwall run --secret TOKEN@api.example.com -- ./deploy.sh
  blastwall run --learn policy.toml -- pip install requests

Exits with the command's own code, or 124 on timeout, 125 when Blastwall failed, 126 when the
command cannot be run or is denied, 127 when it is not found, and 128+N on signal N.";

#[derive(clap::Args)]
#[command(after_help = HELP)]
pub struct Args {
    #[command(flatten)]
    command: CommandOptions,
    #[command(flatten)]
    worktree: WorktreeOptions,
    #[command(flatten)]
    sandbox: SandboxOptions,
    #[command(flatten)]
    image: ImageOptions,
    /// Run this in place of the image's ENTRYPOINT, and leave out its CMD; '' for none
    #[arg(long, value_name = "PROGRAM", conflicts_with = "shell", help_heading = "Image")]
    entrypoint: Option<String>,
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
    let mut exec = args.command.partial_request()?;
    let wanted = match signals.race(args.image.request()).await {
        Ok(wanted) => wanted?,
        Err(signal) => return Ok(exit_code(signal)),
    };
    // A template is asked for its ENTRYPOINT and CMD only where there is nothing else to run.
    let bare = args.command.is_missing() && args.entrypoint.is_none();
    let consulted = args.sandbox.template.clone().filter(|_| bare);
    if bare && wanted.is_none() && consulted.is_none() {
        return Err(no_command());
    }
    let given = exec.argv.clone();
    let mut request = args.sandbox.request();
    let lease = Lease { timeout: args.command.timeout, started: Cell::new(None) };
    request.ttl_seconds = Some(Some(lease.length().as_secs()));
    let mut streams = args.command.streams();
    let brings_back = args.worktree.brings_back();
    if brings_back {
        request.on_expiry = Some(OnExpiry::Pause);
        // Only this process can bring the changes back.
        streams.detach_key = DetachKey::NONE;
    }
    if args.worktree.dir.is_some() {
        let cwd = exec.cwd.map(|cwd| Path::new(PROJECT).join(cwd).display().to_string());
        exec.cwd = Some(cwd.unwrap_or(PROJECT.to_owned()));
    }
    let mut plan = args.policy.plan(request)?;
    plan.check(&exec)?;
    plan.defer_filesystem = args.worktree.dir.is_some();
    args.records.check()?;
    if args.records.learns() {
        plan.observe();
    }

    let (target, mut attempts) = (args.connection.target()?, 0);
    let worktree = match signals.race(args.worktree.prepare()).await {
        Ok(worktree) => worktree?,
        Err(signal) => return Ok(exit_code(signal)),
    };
    let (client, Created { sandbox, filesystem }) = loop {
        let connecting = private_daemon::connect(&target, &args.private, daemon);
        let client = match signals.race(connecting).await {
            Ok(client) => client?,
            Err(signal) => return Ok(exit_code(signal)),
        };
        attempts += 1;
        let joined = matches!(target, Target::Local(_)) && daemon.is_none();
        let found = signals.race(find_template(&client, wanted.as_ref(), consulted.as_deref()));
        let created = match found.await {
            Ok(Ok(template)) => {
                let config = template.map_or_else(ImageConfig::default, |template| {
                    plan.use_template(template.name);
                    template.config
                });
                let entrypoint = args.entrypoint.as_deref();
                exec.argv = given.as_ref().map(|it| image::command_line(&config, entrypoint, it));
                if exec.argv.as_ref().is_some_and(Vec::is_empty) {
                    return Err(no_command());
                }
                create(&client, &plan, signals).await
            }
            Ok(Err(error)) => Ok(Err(error)),
            Err(signal) => Err(signal),
        };
        match created {
            Ok(Ok(created)) => break (client, created),
            // Another run's private daemon can exit just after it was found.
            Ok(Err(error))
                if joined && attempts < JOIN_ATTEMPTS && has_left(&client, &error).await => {}
            Ok(Err(error)) => return Err(error),
            Err(signal) => return Ok(exit_code(signal)),
        }
    };

    mention_boot(&sandbox);
    let private_daemon = daemon.is_some();
    // Where the guest has the changes that are to come back.
    let mut changed = None;
    let work = async {
        if !private_daemon {
            args.private.check_foreign(&client, Some(sandbox.isolation)).await?;
        }
        if let Some(worktree) = &worktree {
            let user = args.command.user.as_deref();
            let files = Files { client: &client, sandbox: &sandbox.id, user };
            let root = match signals.race(worktree.upload(&files)).await {
                Ok(root) => root?,
                Err(signal) => return Ok(Outcome::Ended(exit_code(signal))),
            };
            // In full, since a rule starts in the template user's home and `--user` has its own.
            exec.filesystem = filesystem.clone().map(|rules| in_project(rules, &root));
            changed = brings_back.then_some((worktree, root));
        }
        lease.started.set(Some(Instant::now()));
        let owner = Owner::Run { private_daemon };
        process::run(&client, &sandbox.id, exec, streams, owner, signals).await
    };
    let result = lease.during(&client, &sandbox.id, work).await;

    let (mut fetched, mut ends, mut whole) = (None, true, true);
    if let Some((worktree, root)) = &changed {
        let fetching = rescue::fetch(&client, &sandbox.id, (worktree, root), signals);
        match lease.during(&client, &sandbox.id, fetching).await {
            Ok(changes) => fetched = Some((worktree, changes)),
            Err(error) => {
                failure::report(&error.context("cannot bring the changes back"));
                let keeping = rescue::keep(&client, &sandbox.id, root, private_daemon);
                (ends, whole) = (signals.race(keeping).await.unwrap_or(false), false);
            }
        }
    }
    if matches!(result, Ok(Outcome::Detached)) {
        ends = false;
        leave(&client, &sandbox.id, &lease).await?;
    } else if ends {
        destroy(&client, &sandbox.id, &plan).await;
    }
    // First, so that no link of the guest's making can lead these files elsewhere.
    whole &= args.records.write(&client, &sandbox.id, filesystem, ends).await;
    if let Some((worktree, changes)) = fetched {
        whole &= worktree.deliver(changes, signals).await;
    }
    result.map(|outcome| if whole { outcome.code() } else { process::PLATFORM_FAILED })
}

async fn find_template(
    client: &Client,
    wanted: Option<&(&str, CreateTemplate)>,
    name: Option<&str>,
) -> Result<Option<Template>> {
    Ok(match (wanted, name) {
        (Some((image, request)), _) => Some(image::ensure_with(client, image, request).await?),
        (None, Some(name)) => Some(client.get(&named("templates", name)).await?),
        (None, None) => None,
    })
}

/// With `--dir`, relative paths start where the command does. A hidden one also stays hidden where
/// it would be without `--dir`, since the policy may have meant that place.
fn in_project(rules: FilesystemPolicy, root: &Path) -> FilesystemPolicy {
    let FilesystemPolicy { writable, mut hidden } = rules;
    let moved = |path: &String| {
        let path = path.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
        (!path.starts_with(['/', '~'])).then(|| format!("{}/{path}", root.display()))
    };
    hidden.extend(hidden.iter().filter_map(moved).collect::<Vec<_>>());
    let writable =
        writable.map(|paths| paths.into_iter().map(|path| moved(&path).unwrap_or(path)).collect());
    FilesystemPolicy { writable, hidden }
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
