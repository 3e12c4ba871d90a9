//! `blastwall ci`. Every way out that this process can take ends the run.

use std::path::{Path, PathBuf};
use std::pin::pin;
use std::time::Duration;

use anyhow::{Context, Result};
use blastwall_protocol::rest::{CreateRun, Run, RunReceipt};
use tokio::time::timeout;

use crate::ci::source::{Source, SourceOptions};
use crate::ci::submission::Submission;
use crate::ci::{self, Follower, Log, Transcript, artifacts, summary};
use crate::client::Client;
use crate::connection::{Connection, Target};
use crate::console::{self, note, say};
use crate::options::{self, Pair};
use crate::private_daemon::{self, PrivateDaemon, PrivateOptions};
use crate::process::PLATFORM_FAILED;
use crate::signals::{Signals, exit_code};
use crate::{failure, output_file, text_file};

const CANCEL_LIMIT: Duration = Duration::from_secs(60);
const JOIN_ATTEMPTS: u32 = 3;

const HELP: &str = "\
Examples:
  blastwall ci --trusted                      your own files, keeping the cache warm
  blastwall ci --ref pr-17 --base main        a stranger's commit, as main describes it
  blastwall ci --keep-failed --artifacts out
  blastwall ci --ref refs/pull/17/head --base refs/heads/main https://git.example.com/team/app.git

Exits with the failing step's own code, or 124 on timeout, 125 when Blastwall failed or refused
the request, 126 when a command is denied, 130 when cancelled, and 128+N on signal N.";

#[derive(clap::Args)]
#[command(after_help = HELP)]
pub struct Args {
    /// Set a variable for every step; NAME alone passes on your own value (repeatable)
    #[arg(short, long, value_name = "NAME[=VALUE]", value_parser = options::variable)]
    env: Vec<Pair>,
    /// Read variables from a file of NAME=VALUE lines (repeatable)
    #[arg(long, value_name = "FILE")]
    env_file: Vec<PathBuf>,
    /// Cancel the unfinished runs of this concurrency group
    #[arg(long, value_name = "NAME")]
    group: Option<String>,
    /// Keep a snapshot of a failed step's sandbox, to open a shell in
    #[arg(long)]
    keep_failed: bool,
    /// Run cached steps again
    #[arg(long)]
    no_cache: bool,
    /// Label the run (repeatable)
    #[arg(short, long, value_name = "KEY=VALUE", value_parser = options::label)]
    label: Vec<Pair>,
    /// Save the artifacts below this directory
    #[arg(long, value_name = "DIR")]
    artifacts: Option<PathBuf>,
    /// Write the run's receipt, as JSON
    #[arg(long, value_name = "FILE")]
    receipt: Option<PathBuf>,
    /// Print the run as JSON at the end, and its log on stderr
    #[arg(long)]
    json: bool,
    /// Only read the description and the env files, and print the request as JSON
    #[arg(long)]
    check: bool,
    #[command(flatten)]
    source: SourceOptions,
    #[command(flatten)]
    private: PrivateOptions,
    #[command(flatten)]
    connection: Connection,
}

pub async fn main(args: Args) -> Result<u8> {
    let (mut signals, mut daemon) = (Signals::catch()?, None);
    let result = run(&args, &mut signals, &mut daemon).await;
    if let Some(daemon) = daemon {
        let _ = signals.race(daemon.release()).await;
    }
    result
}

async fn run(args: &Args, signals: &mut Signals, daemon: &mut Option<PrivateDaemon>) -> Result<u8> {
    let staging = async {
        let (source, mut submission) = args.read().await?;
        if args.check {
            return console::print_json(&submission.request).map(|()| None);
        }
        let target = args.connection.target()?;
        submission.pack(&source).await?;
        args.check_places()?;
        let (client, request) = stage(&submission, &target, &args.private, daemon).await?;
        Ok(Some((target, submission, client, request)))
    };
    let (target, submission, client, request) = match signals.race(staging).await {
        Ok(Ok(Some(staged))) => staged,
        Ok(checked) => return checked.map(|_| 0),
        Err(signal) => return Ok(exit_code(signal)),
    };

    // Hanging up would not undo a create, so after a signal its answer is awaited.
    let mut creating = pin!(submission.create(&client, &request));
    let (created, mut signal) = match signals.race(&mut creating).await {
        Ok(created) => (created?, None),
        Err(signal) => match signals.race(timeout(CANCEL_LIMIT, creating)).await {
            Ok(Ok(Ok(created))) => (created, Some(signal)),
            _ => return Ok(exit_code(signal)),
        },
    };
    let trust = if created.trusted { "trusted" } else { "untrusted" };
    say(format!("==> run {} ({trust})", created.id));
    let Some(ended) = watch(&client, &created.id, args.json, signals, &mut signal).await? else {
        return Ok(signal.map_or(PLATFORM_FAILED, exit_code));
    };

    let whole = match signals.race(args.save(&client, &ended)).await {
        Ok(whole) => whole,
        Err(signal) => return Ok(exit_code(signal)),
    };
    say("");
    let flags = daemon.is_some().then(|| args.private.flags(&target));
    summary::lines(&ended, flags.as_deref()).iter().for_each(say);
    if args.json {
        console::print_json(&ended)?;
    }
    Ok(match (signal, ci::exit_code(&ended)) {
        (Some(signal), _) => exit_code(signal),
        (None, 0) if !whole => PLATFORM_FAILED,
        (None, code) => code,
    })
}

async fn stage(
    submission: &Submission,
    target: &Target,
    options: &PrivateOptions,
    daemon: &mut Option<PrivateDaemon>,
) -> Result<(Client, CreateRun)> {
    let mut attempts = 1;
    loop {
        let client = private_daemon::connect(target, options, daemon).await?;
        let joined = matches!(target, Target::Local(_)) && daemon.is_none();
        let staging = async {
            if daemon.is_none() {
                options.check_foreign(&client, None).await?;
            }
            submission.stage(&client).await
        };
        match staging.await {
            // Another command's private daemon can exit just after it was found.
            Err(_) if joined && attempts < JOIN_ATTEMPTS && !client.probe("readyz").await => {}
            staged => return staged.map(|request| (client, request)),
        }
        attempts += 1;
    }
}

/// Shows the log to the run's end, which a signal brings about. `None` if that was not seen.
async fn watch(
    client: &Client,
    id: &str,
    json: bool,
    signals: &mut Signals,
    signal: &mut Option<i32>,
) -> Result<Option<Run>> {
    let mut follower =
        Follower { log: Log::new(client, id, true), transcript: Transcript::new(json) };
    let mut showing = pin!(follower.show());
    if signal.is_none() {
        match signals.race(&mut showing).await {
            Ok(Ok(ended)) => return Ok(ended),
            Ok(Err(error)) => {
                let cancelled = signals.race(timeout(CANCEL_LIMIT, ci::cancel(client, id))).await;
                if !matches!(cancelled, Ok(Ok(Ok(_)))) {
                    left_running(id);
                }
                return Err(error);
            }
            Err(number) => *signal = Some(number),
        }
    }
    note("note", "cancelling the run; press Ctrl-C again to leave");
    let cancelling = async { tokio::try_join!(ci::cancel(client, id), showing) };
    match signals.race(timeout(CANCEL_LIMIT, cancelling)).await {
        Ok(Ok(Ok((_, ended)))) => Ok(ended),
        _ => {
            left_running(id);
            Ok(None)
        }
    }
}

fn left_running(id: &str) {
    note("warning", format!("the run may go on; `blastwall runs cancel {id}` ends it"));
}

impl Args {
    async fn read(&self) -> Result<(Source, Submission)> {
        let source = self.source.open().await?;
        if let Source::Local(local) = &source {
            let mut paths = self.env_file.iter().chain(&self.artifacts).chain(&self.receipt);
            paths.try_for_each(|path| local.refuse_links(path))?;
        }
        let request = CreateRun {
            trusted: self.source.trusted,
            env: text_file::env::merged(&self.env_file, &self.env)?,
            concurrency_group: self.group.clone(),
            keep_failed: self.keep_failed,
            no_cache: self.no_cache,
            labels: self.label.iter().cloned().collect(),
            ..CreateRun::default()
        };
        let submission = Submission::of(&source, self.source.file.as_deref(), request).await?;
        Ok((source, submission))
    }

    fn check_places(&self) -> Result<()> {
        self.artifacts.iter().try_for_each(|path| artifacts::open_directory(path).map(drop))?;
        let mut receipt = self.receipt.iter();
        receipt.try_for_each(|path| output_file::check_place(path, "a run's receipt", is_receipt))
    }

    /// Says whether all was written. The receipt comes last, so that no artifact can replace it.
    async fn save(&self, client: &Client, run: &Run) -> bool {
        let save_artifacts = async {
            let Some(path) = &self.artifacts else { return Ok(true) };
            artifacts::save(client, &run.id, &artifacts::list(client, &run.id).await?, path).await
        };
        let save_receipt = async {
            let Some(path) = &self.receipt else { return Ok(true) };
            let receipt: serde_json::Value =
                client.get(&format!("runs/{}/receipt", run.id)).await?;
            let text = console::json(&serde_json::to_string_pretty(&receipt)?);
            output_file::save(path, text.as_bytes(), is_receipt).map(|()| true)
        };
        let results = [
            save_artifacts.await.context("cannot save the artifacts"),
            save_receipt.await.context("cannot write the receipt"),
        ];
        results.map(|result| result.inspect_err(failure::report).unwrap_or(false)) == [true; 2]
    }
}

fn is_receipt(path: &Path) -> bool {
    let file = std::fs::File::open(path).map(std::io::BufReader::new);
    file.is_ok_and(|file| serde_json::from_reader::<_, RunReceipt>(file).is_ok())
}
