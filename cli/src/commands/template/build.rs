//! `blastwall template build`.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use blastwall_oci::dockerfile::{self, Origin};
use blastwall_protocol::rest::{
    CommandLine, CreateSandbox, CreateTemplate, DockerfileSource, ReadyCheck, Template,
};

use super::{Daemon, Own};
use crate::client::Client;
use crate::console;
use crate::image::{self, RegistryOptions, context};
use crate::options::{self, Pair};
use crate::plan::{Plan, PolicyOptions};
use crate::signals::{Signals, exit_code};

const HELP: &str = "\
Examples:
  blastwall template build app --allow '*.example.com' .
  blastwall template build py --image registry.example.com/python:3.12
  blastwall template build web --from base --start 'python3 -m http.server' --ready-port 8000

The policy flags apply to a Dockerfile's RUN steps, which otherwise reach nothing.";

/// The flags that only a Dockerfile has a use for.
const FOR_STEPS: [&str; 14] = [
    "context",
    "file",
    "build_arg",
    "target",
    "no_cache",
    "vcpus",
    "memory",
    "disk",
    "allow",
    "deny",
    "ask",
    "secret",
    "policy",
    "policy_name",
];

#[derive(clap::Args)]
#[command(after_help = HELP)]
pub struct Args {
    /// A template of this name is replaced once the build has succeeded
    name: String,
    /// The directory that the Dockerfile copies from [default: .]
    #[arg(value_name = "DIR")]
    context: Option<PathBuf>,
    /// Use an image: a registry's reference, oci:DIR[:TAG] or docker-archive:FILE[:TAG]
    #[arg(long, value_name = "REF", conflicts_with_all = FOR_STEPS)]
    image: Option<String>,
    /// Use another template's files and settings
    #[arg(long, value_name = "TEMPLATE", conflicts_with_all = FOR_STEPS, conflicts_with = "image")]
    from: Option<String>,
    /// Start this shell line before the snapshot, so that every sandbox finds it running
    #[arg(long, value_name = "LINE")]
    start: Option<String>,
    /// Take the snapshot once this shell line exits with 0
    #[arg(long, value_name = "LINE", requires = "start", group = "check")]
    ready: Option<String>,
    /// Take the snapshot once this port accepts a connection
    #[arg(long, value_name = "PORT", requires = "start", group = "check")]
    ready_port: Option<u16>,
    /// How long to wait for that [default: 2m]
    #[arg(long, value_name = "DURATION", value_parser = options::duration, requires = "check")]
    ready_timeout: Option<Duration>,
    /// Run this shell line in every clone, to renew what clones must not share
    #[arg(long, value_name = "LINE")]
    after_clone: Option<String>,
    /// Print the build's id at once, and leave it running
    #[arg(short, long)]
    detach: bool,
    /// Print the whole template as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    steps: Steps,
    #[command(flatten)]
    registry: RegistryOptions,
    #[command(flatten)]
    policy: PolicyOptions,
    #[command(flatten)]
    daemon: Daemon,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Dockerfile")]
struct Steps {
    /// The Dockerfile [default: DIR/Dockerfile]
    #[arg(short, long, value_name = "FILE")]
    file: Option<PathBuf>,
    /// Set an ARG; NAME alone passes on your own value (repeatable)
    #[arg(long, value_name = "NAME[=VALUE]", value_parser = options::variable)]
    build_arg: Vec<Pair>,
    /// End with this stage [default: the last]
    #[arg(long, value_name = "STAGE")]
    target: Option<String>,
    /// Run every step, even those that are cached
    #[arg(long)]
    no_cache: bool,
    /// Virtual CPUs for the steps
    #[arg(long, value_name = "N")]
    vcpus: Option<u32>,
    /// Memory for the steps, in MiB or with a unit such as 2G
    #[arg(short, long, value_name = "SIZE", value_parser = options::mebibytes)]
    memory: Option<u32>,
    /// Disk space for the steps, in MiB or with a unit
    #[arg(long, value_name = "SIZE", value_parser = options::mebibytes)]
    disk: Option<u32>,
}

pub async fn main(args: Args, own: &mut Own) -> Result<u8> {
    let steps = args.steps;
    let env = steps.build_arg.iter().cloned().collect();
    let plan = args.policy.plan(CreateSandbox { env, ..CreateSandbox::default() })?;
    let context = match (&args.image, &args.from) {
        (None, None) => {
            Some(context::pack(&args.context.unwrap_or(".".into()), steps.file.as_deref())?)
        }
        _ => None,
    };
    let images = match &context {
        Some(context) => images_of(&context.dockerfile, &steps.build_arg, steps.target.as_deref()),
        None => Vec::from_iter(args.image.clone()),
    };
    let request = CreateTemplate {
        name: Some(args.name.trim().into()),
        template: args.from.map(|name| name.trim().into()),
        start: args.start.map(CommandLine::Shell),
        ready: (args.ready.is_some() || args.ready_port.is_some()).then(|| ReadyCheck {
            command: args.ready.map(CommandLine::Shell),
            port: args.ready_port,
            timeout_seconds: args.ready_timeout.map(options::whole_seconds),
        }),
        after_clone: args.after_clone.map(CommandLine::Shell),
        ..args.registry.request(images.iter().map(String::as_str)).await?
    };
    let client = args.daemon.connect(own).await?;
    let submitted = match (&args.image, context) {
        (Some(reference), _) => image::submit(&client, reference, request).await,
        (None, Some(context)) => submit_steps(&client, request, context, steps, &plan).await,
        (None, None) => client.post("templates", &request).await,
    };
    let outcome = match submitted {
        Ok(template) if args.detach => return print(&template, &template.id, args.json),
        Ok(template) => watch(&client, &template.id, args.json).await,
        Err(error) => Err(plan.locate(error)),
    };
    plan.discard_secrets(&client).await;
    outcome
}

async fn submit_steps(
    client: &Client,
    mut request: CreateTemplate,
    context: context::Context,
    steps: Steps,
    plan: &Plan,
) -> Result<Template> {
    let (policy, policy_name) = plan.policy(client).await?;
    let upload = client.upload(context.tar).await.context("cannot send the context")?.id;
    request.dockerfile = Some(DockerfileSource {
        upload_id: upload.clone(),
        path: None,
        text: Some(context.dockerfile),
        args: steps.build_arg.into_iter().collect(),
        target: steps.target,
        no_cache: steps.no_cache,
        policy,
        policy_name,
        vcpus: steps.vcpus,
        memory_mib: steps.memory,
        disk_mib: steps.disk,
    });
    image::submit_upload(client, &upload, &request).await
}

/// Ctrl-C cancels the build.
async fn watch(client: &Client, id: &str, json: bool) -> Result<u8> {
    let mut signals = Signals::catch()?;
    let template = match signals.race(image::follow(client, id)).await {
        Ok(template) => template?,
        Err(signal) => {
            if let Ok(Err(error)) = signals.race(super::stop(client, id)).await {
                console::note("warning", format!("build {id} goes on: {error:#}"));
            }
            return Ok(exit_code(signal));
        }
    };
    if json && template.failure.is_some() {
        console::print_json(&template)?;
    }
    let template = image::succeeded(client, template).await?;
    print(&template, &template.name, json)
}

fn print(template: &Template, plain: &str, json: bool) -> Result<u8> {
    if json { console::print_json(template) } else { console::print(plain) }.map(|()| 0)
}

/// The images that the build starts or copies from. The daemon reports a Dockerfile's faults.
fn images_of(text: &str, args: &[Pair], target: Option<&str>) -> Vec<String> {
    let args: BTreeMap<_, _> = args.iter().cloned().collect();
    let Ok(plan) = dockerfile::Plan::read(text, &args, target) else { return Vec::new() };
    let images = plan.needed.iter().filter_map(|&stage| match &plan.stages[stage].origin {
        Origin::Image(image) if !image.starts_with("template:") => Some(image.clone()),
        _ => None,
    });
    images.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_images_of_needed_stages_get_a_login() {
        let text = "ARG HOST\nFROM unneeded.example.com/a\nFROM ${HOST}.example.com/b AS tools\n\
                    FROM template:base\nCOPY --from=tools / /\nCOPY --from=c.example.com/c / /\n\
                    RUN curl other.example.com/file\n";
        let args = [("HOST".to_owned(), "b".to_owned())];
        assert_eq!(images_of(text, &args, None), ["b.example.com/b", "c.example.com/c"]);
        assert_eq!(images_of(text, &args, Some("tools")), ["b.example.com/b"]);
    }
}
