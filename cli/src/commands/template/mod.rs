//! `blastwall template`. Like `run`, it starts a private daemon for root where none is running.

mod build;

use anyhow::{Context, Result};
use blastwall_protocol::rest::{CommandLine, ReadyCheck, Template};
use chrono::Utc;
use indicatif::HumanBytes;
use reqwest::Method;
use rustix::stdio::stdout;

use super::listing::List;
use crate::client::{Client, named};
use crate::connection::Connection;
use crate::console::{self, roughly, shell_quote, wire_name};
use crate::options::show_labels;
use crate::private_daemon::{self, PrivateDaemon, PrivateOptions};
use crate::{failure, image};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    verb: Verb,
}

#[derive(clap::Subcommand)]
enum Verb {
    /// Build a template from a Dockerfile, an image or another template, and print its name
    Build(Box<build::Args>),
    /// List templates
    #[command(visible_alias = "list")]
    Ls(Ls),
    /// Show a template
    Inspect(One),
    /// Print the log of a template's latest build, and follow it to its end
    Logs(One),
    /// Stop a build; the template that it would have replaced stays
    Cancel(One),
    /// Delete templates; sandboxes and snapshots that were made from them are not disturbed
    Rm(Remove),
}

#[derive(clap::Args)]
struct Daemon {
    #[command(flatten)]
    private: PrivateOptions,
    #[command(flatten)]
    connection: Connection,
}

#[derive(clap::Args)]
struct Ls {
    /// Also builds that have failed or been replaced
    #[arg(short, long)]
    all: bool,
    #[command(flatten)]
    list: List,
    #[command(flatten)]
    private: PrivateOptions,
}

#[derive(clap::Args)]
struct One {
    /// The template's name or id
    template: String,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    daemon: Daemon,
}

#[derive(clap::Args)]
struct Remove {
    /// Names or ids
    #[arg(value_name = "TEMPLATE", required = true)]
    templates: Vec<String>,
    /// Print what was deleted as a JSON array
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    daemon: Daemon,
}

type Own = Option<PrivateDaemon>;

impl Daemon {
    async fn connect(&self, own: &mut Own) -> Result<Client> {
        private_daemon::connect(&self.connection.target()?, &self.private, own).await
    }
}

pub async fn main(args: Args) -> Result<u8> {
    let mut own = None;
    let result = match args.verb {
        Verb::Build(args) => build::main(*args, &mut own).await,
        Verb::Ls(args) => list(args, &mut own).await.map(|()| 0),
        Verb::Inspect(args) => inspect(args, &mut own).await.map(|()| 0),
        Verb::Logs(args) => logs(args, &mut own).await.map(|()| 0),
        Verb::Cancel(args) => cancel(args, &mut own).await.map(|()| 0),
        Verb::Rm(args) => remove(args, &mut own).await,
    };
    if let Some(daemon) = own {
        daemon.release().await;
    }
    result
}

async fn list(Ls { all, list, private }: Ls, own: &mut Own) -> Result<()> {
    let client = private_daemon::connect(&list.connection.target()?, &private, own).await?;
    let route = format!("templates?all={all}");
    let templates: Vec<Template> = client.collect(&route, usize::MAX, |_| true).await?;
    list.print(&templates, ["NAME", "ID", "STATE", "SIZE", "AGE", "FROM"], |template| {
        [
            template.name.clone(),
            template.id.clone(),
            wire_name(template.state),
            size(template),
            template.created_at.map(|at| roughly(Utc::now() - at)).unwrap_or_default(),
            template.reference.clone().unwrap_or_else(|| wire_name(template.source)),
        ]
    })
}

fn size(template: &Template) -> String {
    template.size_bytes.map(|bytes| HumanBytes(bytes).to_string()).unwrap_or_default()
}

async fn inspect(args: One, own: &mut Own) -> Result<()> {
    let client = args.daemon.connect(own).await?;
    let template: Template = client.get(&named("templates", args.template.trim())).await?;
    if args.json {
        return console::print_json(&template);
    }
    let words =
        |argv: &[String]| argv.iter().map(|it| shell_quote(it)).collect::<Vec<_>>().join(" ");
    let line = |line: Option<CommandLine>| match line {
        Some(CommandLine::Shell(line)) => line,
        Some(CommandLine::Argv(argv)) => words(&argv),
        None => String::new(),
    };
    let (size, config) = (size(&template), template.config);
    let ready = match template.ready.unwrap_or_default() {
        ReadyCheck { port: Some(port), .. } => format!("port {port}"),
        ReadyCheck { command, .. } => line(command),
    };
    let failure = template.failure.map(|failure| {
        format!("{} ({}): {}", wire_name(failure.reason), wire_name(failure.cause), failure.detail)
    });
    console::print_fields([
        ("name", template.name),
        ("id", template.id),
        ("state", wire_name(template.state)),
        ("failure", failure.unwrap_or_default()),
        ("source", wire_name(template.source)),
        ("reference", template.reference.unwrap_or_default()),
        ("image digest", template.image_digest.unwrap_or_default()),
        ("size", size),
        ("created", template.created_at.map(console::time).unwrap_or_default()),
        ("user", config.user.unwrap_or_default()),
        ("workdir", config.workdir.unwrap_or_default()),
        ("env", show_labels(&config.env)),
        ("entrypoint", words(&config.entrypoint)),
        ("cmd", words(&config.cmd)),
        ("start", line(template.start)),
        ("ready", ready),
        ("after clone", line(template.after_clone)),
    ])
}

async fn logs(args: One, own: &mut Own) -> Result<()> {
    let (client, mut printer) = (args.daemon.connect(own).await?, image::Printer::default());
    let template = image::read(&client, args.template.trim(), |event| {
        if args.json {
            return console::print_json_line(event);
        }
        printer.lines(event).iter().try_for_each(|line| console::write(stdout(), line.as_bytes()))
    });
    if let Some(failure) = template.await?.failure {
        console::note("note", format!("the build failed: {}", failure.detail));
    }
    Ok(())
}

async fn cancel(args: One, own: &mut Own) -> Result<()> {
    let template = stop(&args.daemon.connect(own).await?, args.template.trim()).await?;
    if args.json { console::print_json(&template) } else { console::print(&template.id) }
}

async fn stop(client: &Client, template: &str) -> Result<Template> {
    client.post(&format!("{}/cancel", named("templates", template)), &serde_json::json!({})).await
}

/// Carries on past a failure.
async fn remove(args: Remove, own: &mut Own) -> Result<u8> {
    let (client, mut deleted) = (args.daemon.connect(own).await?, Vec::new());
    for name in args.templates.iter().map(|name| name.trim()) {
        let request = client.request(Method::DELETE, &named("templates", name));
        match client.once(request).await.with_context(|| format!("cannot delete {name}")) {
            Ok(_) => deleted.push(name),
            Err(error) => failure::report(&error),
        }
    }
    if args.json {
        console::print_json(&deleted)?;
    } else {
        deleted.iter().try_for_each(|name| console::print(name))?;
    }
    Ok(u8::from(deleted.len() < args.templates.len()))
}
