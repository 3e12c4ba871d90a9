//! `blastwall runs`.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Context, Result};
use blastwall_protocol::rest::{Run, RunArtifact, RunReceipt};
use chrono::Utc;
use indicatif::HumanBytes;
use reqwest::Method;

use crate::ci::{self, Follower, Log, Transcript, artifacts, summary};
use crate::client::{Client, encode};
use crate::connection::{Connection, Target};
use crate::console::{self, roughly, time, wire_name};
use crate::failure::{self, hinted};
use crate::options::{self, Pair};
use crate::private_daemon::{self, PrivateOptions};

const ID_LENGTH: usize = 32;
const FIRST_PAGE: &str = "runs?limit=100";
/// How many runs a short id is looked for in.
const SEARCH_DEPTH: usize = 1000;

#[derive(clap::Args)]
#[command(mut_args = |arg| arg.global(true))]
#[command(after_help = "ID is a run's id, or a unique start or end of it.")]
pub struct Args {
    #[command(subcommand)]
    verb: Verb,
    /// Print the API's own JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    private: PrivateOptions,
    #[command(flatten)]
    connection: Connection,
}

#[derive(clap::Subcommand)]
enum Verb {
    /// List runs, newest first
    #[command(visible_alias = "list")]
    Ls(Filter),
    /// Show a run's source, steps and result
    Inspect { id: String },
    /// Print a run's log
    Logs {
        id: String,
        /// Go on until the run ends
        #[arg(short, long)]
        follow: bool,
    },
    /// End a run
    Cancel { id: String },
    /// Delete runs that have ended, with their logs, artifacts and snapshots
    Rm {
        #[arg(value_name = "ID", required = true)]
        ids: Vec<String>,
    },
    /// List a run's artifacts, or save them
    Artifacts {
        id: String,
        /// Only these
        #[arg(value_name = "NAME")]
        names: Vec<String>,
        /// Save them below this directory
        #[arg(short, long, value_name = "DIR")]
        output: Option<PathBuf>,
    },
    /// Sum up what a run and each of its sandboxes did
    Receipt { id: String },
    /// Forget what cached steps have made
    ClearCache {
        /// Only for this repository, as `ls` shows it
        #[arg(long, value_name = "NAME")]
        repository: Option<String>,
    },
}

#[derive(clap::Args)]
struct Filter {
    /// Only those in this state
    #[arg(long, value_parser = ["queued", "running", "passed", "failed", "errored", "cancelled"])]
    state: Option<String>,
    /// Only those of this repository
    #[arg(long, value_name = "NAME")]
    repository: Option<String>,
    /// Only those of this concurrency group
    #[arg(long, value_name = "NAME")]
    group: Option<String>,
    /// Only those with this label
    #[arg(short, long, value_name = "KEY=VALUE", value_parser = options::label)]
    label: Option<Pair>,
    /// Show at most this many
    #[arg(short = 'n', long, value_name = "N", default_value = "50")]
    limit: NonZeroUsize,
    /// Print only the ids
    #[arg(short, long)]
    quiet: bool,
}

pub async fn main(args: Args) -> Result<u8> {
    let (target, mut daemon) = (args.connection.target()?, None);
    let result = async {
        let client = match &target {
            // The runs of a private daemon outlive it, so one is started to read them.
            Target::Local(state) if state.key().is_ok() => {
                private_daemon::connect(&target, &args.private, &mut daemon).await?
            }
            Target::Local(_) => args.connection.client().await?,
            Target::Configured(client) => client.clone(),
        };
        let flags = daemon.is_some().then(|| args.private.flags(&target));
        carry_out(&client, args.verb, args.json, flags.as_deref()).await
    };
    let result = result.await;
    if let Some(daemon) = daemon {
        daemon.release().await;
    }
    result.map(|whole| u8::from(!whole))
}

/// Says whether all was done.
async fn carry_out(client: &Client, verb: Verb, json: bool, flags: Option<&str>) -> Result<bool> {
    let find = async |id: &str| resolve(client, id).await;
    match verb {
        Verb::Ls(filter) => list(client, filter, json).await?,
        Verb::Inspect { id } => {
            let run: Run = client.get(&format!("runs/{}", find(&id).await?)).await?;
            if json { console::print_json(&run) } else { describe(&run, flags) }?;
        }
        Verb::Logs { id, follow } => logs(client, &find(&id).await?, follow, json).await?,
        Verb::Cancel { id } => {
            let run = ci::cancel(client, &find(&id).await?).await?;
            let line = format!("{} {}", run.id, wire_name(run.state));
            if json { console::print_json(&run) } else { console::print(&line) }?;
        }
        Verb::Rm { ids } => return remove(client, &ids, json).await,
        Verb::Artifacts { id, names, output } => {
            return fetch(client, &find(&id).await?, &names, output, json).await;
        }
        Verb::Receipt { id } => receipt(client, &find(&id).await?, json, flags).await?,
        Verb::ClearCache { repository } => {
            let query = repository.map(|name| format!("?repository={}", encode(name)));
            let route = format!("run-cache{}", query.unwrap_or_default());
            client.call(|| client.bounded(Method::DELETE, &route)).await?;
        }
    }
    Ok(true)
}

async fn resolve(client: &Client, given: &str) -> Result<String> {
    let (part, hint) = (given.trim().to_lowercase(), "`blastwall runs ls` shows the ids");
    if !(1..=ID_LENGTH).contains(&part.len()) || !part.chars().all(|c| c.is_ascii_hexdigit()) {
        return Err(hinted(format!("`{given}` is not a run's id"), hint));
    }
    if part.len() == ID_LENGTH {
        return Ok(part);
    }
    let mut runs: Vec<Run> = client.collect(FIRST_PAGE, SEARCH_DEPTH, |_| true).await?;
    runs.retain(|run| run.id.starts_with(&part) || run.id.ends_with(&part));
    match &runs[..] {
        [run] => Ok(run.id.clone()),
        _ => Err(hinted(format!("`{given}` matches {} runs", runs.len()), hint)),
    }
}

async fn list(client: &Client, filter: Filter, json: bool) -> Result<()> {
    let mut route = FIRST_PAGE.to_owned();
    for (name, value) in [
        ("state", filter.state),
        ("repository", filter.repository),
        ("concurrency_group", filter.group),
        ("label", filter.label.map(|(key, value)| format!("{key}={value}"))),
    ] {
        route.extend(value.map(|value| format!("&{name}={}", encode(value))));
    }
    let runs: Vec<Run> = client.collect(&route, filter.limit.get(), |_| true).await?;
    if json {
        return console::print_json(&runs);
    } else if filter.quiet {
        return runs.iter().try_for_each(|run| console::print(&run.id));
    }
    let row = |run: &Run| {
        [
            run.id.clone(),
            wire_name(run.state),
            trust(run),
            roughly(Utc::now() - run.created_at),
            commit(run).map_or("-".to_owned(), |commit| commit.chars().take(12).collect()),
            run.source.repository.clone().unwrap_or_default(),
        ]
    };
    let header = ["ID", "STATE", "TRUSTED", "AGE", "COMMIT", "REPOSITORY"].map(String::from);
    console::print_table(&[header].into_iter().chain(runs.iter().map(row)).collect::<Vec<_>>())
}

fn trust(run: &Run) -> String {
    if run.trusted { "yes" } else { "no" }.to_owned()
}

/// The daemon knows only a commit that it fetched; `ci` labels the run with one that it uploaded.
fn commit(run: &Run) -> Option<&String> {
    run.source.commit.as_ref().or(run.labels.get("commit"))
}

fn describe(run: &Run, flags: Option<&str>) -> Result<()> {
    let text = |value: Option<&String>| value.cloned().unwrap_or_default();
    console::print_fields([
        ("Run", run.id.clone()),
        ("Trusted", trust(run)),
        ("Repository", text(run.source.repository.as_ref())),
        ("Ref", text(run.source.reference.as_ref())),
        ("Commit", text(commit(run))),
        ("Base", text(run.source.base_commit.as_ref())),
        ("Template", text(run.template.as_ref())),
        ("Group", text(run.concurrency_group.as_ref())),
        ("Labels", options::show_labels(&run.labels)),
        ("Created", time(run.created_at)),
        ("Ended", run.ended_at.map(time).unwrap_or_default()),
        ("Expires", run.expires_at.map(time).unwrap_or_default()),
    ])?;
    console::print("")?;
    summary::lines(run, flags).iter().try_for_each(|line| console::print_inert(line))
}

async fn logs(client: &Client, id: &str, follow: bool, json: bool) -> Result<()> {
    let mut log = Log::new(client, id, follow);
    if !json {
        return Follower { log, transcript: Transcript::new(false) }.show().await.map(drop);
    }
    while let Some(event) = log.next().await? {
        console::print_json_line(&event)?;
    }
    Ok(())
}

/// Carries on past a failure.
async fn remove(client: &Client, ids: &[String], json: bool) -> Result<bool> {
    let mut deleted = Vec::new();
    for given in ids {
        let removing = async {
            let id = resolve(client, given).await?;
            client.once(client.request(Method::DELETE, &format!("runs/{id}"))).await.map(|_| id)
        };
        deleted.extend(removing.await.inspect_err(failure::report));
    }
    if json {
        console::print_json(&deleted)?;
    } else {
        deleted.iter().try_for_each(|id| console::print(id))?;
    }
    Ok(deleted.len() == ids.len())
}

async fn fetch(
    client: &Client,
    id: &str,
    names: &[String],
    output: Option<PathBuf>,
    json: bool,
) -> Result<bool> {
    let mut found = artifacts::list(client, id).await?;
    if let Some(name) = names.iter().find(|name| found.iter().all(|it| it.name != **name)) {
        let hint = format!("`blastwall runs artifacts {id}` lists them");
        return Err(hinted(format!("the run has no artifact `{name}`"), hint));
    }
    found.retain(|artifact| names.is_empty() || names.contains(&artifact.name));
    if json {
        console::print_json(&found)?;
    } else if output.is_none() {
        let row = |it: &RunArtifact| {
            [HumanBytes(it.size_bytes).to_string(), it.step.clone(), it.name.clone()]
        };
        let header = ["SIZE", "STEP", "NAME"].map(String::from);
        let rows: Vec<_> = [header].into_iter().chain(found.iter().map(row)).collect();
        console::print_table(&rows)?;
    }
    match output {
        Some(directory) => artifacts::save(client, id, &found, &directory).await,
        None => Ok(true),
    }
}

async fn receipt(client: &Client, id: &str, json: bool, flags: Option<&str>) -> Result<()> {
    let answer: serde_json::Value = client.get(&format!("runs/{id}/receipt")).await?;
    if json {
        return console::print_json(&answer);
    }
    let receipt: RunReceipt =
        serde_json::from_value(answer).context("cannot read the daemon's answer")?;
    describe(&receipt.run, flags)?;
    receipt.sandboxes.into_iter().try_for_each(|sandbox| {
        console::print("")?;
        super::receipt::print(sandbox)
    })
}
