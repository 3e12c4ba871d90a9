//! `blastwall tenant`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use blastwall_protocol::rest::{CreateTenant, Policy, Quota, Tenant, UpdateQuota, UpdateTenant};
use chrono::Utc;
use reqwest::Method;

use super::listing::List;
use crate::client::{decode, named};
use crate::connection::Connection;
use crate::console::{self, roughly, wire_name};
use crate::options;
use crate::policy_file::PolicyFile;

const HELP: &str = "\
Examples:
  blastwall tenant create acme --sandboxes 20 --memory 32G --policy ceiling.toml
  blastwall key create --tenant acme
  blastwall tenant update acme --storage 100G --sandboxes none
  BLASTWALL_TENANT=acme blastwall ls

With BLASTWALL_TENANT set, an operator's commands act as that tenant.";

#[derive(clap::Args)]
#[command(after_help = HELP)]
pub struct Args {
    #[command(subcommand)]
    verb: Verb,
}

#[derive(clap::Subcommand)]
enum Verb {
    /// Create a tenant
    Create(Terms),
    /// List tenants, with what each uses of its quota
    #[command(visible_alias = "list")]
    Ls(List),
    /// Show a tenant's quota and what it uses
    Inspect {
        /// [default: your own]
        name: Option<String>,
        #[command(flatten)]
        output: Output,
    },
    /// Change a tenant's quota or policies; what is left out stays
    Update(Terms),
    /// Refuse a tenant's keys and pause its sandboxes; nothing is lost
    Suspend(Named),
    /// End a tenant's suspension
    Resume(Named),
    /// Delete a tenant with its keys, snapshots, secrets, templates and runs
    Rm {
        /// Also destroy its running and paused sandboxes
        #[arg(short, long)]
        force: bool,
        #[command(flatten)]
        tenant: Named,
    },
}

#[derive(clap::Args)]
struct Output {
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connection: Connection,
}

#[derive(clap::Args)]
struct Named {
    /// The tenant's name
    name: String,
    #[command(flatten)]
    output: Output,
}

#[derive(clap::Args)]
#[command(after_help = "Each option also takes `none`, which removes the limit or the policy.")]
struct Terms {
    /// Sandboxes that run at one time
    #[arg(long, value_name = "N", value_parser = count)]
    sandboxes: Option<Limit>,
    /// vCPUs of all its running sandboxes
    #[arg(long, value_name = "N", value_parser = count)]
    vcpus: Option<Limit>,
    /// Memory of all its running sandboxes, such as 32G
    #[arg(long, value_name = "SIZE", value_parser = size)]
    memory: Option<Limit>,
    /// Snapshots, paused sandboxes, templates and what runs keep, such as 100G
    #[arg(long, value_name = "SIZE", value_parser = size)]
    storage: Option<Limit>,
    /// The longest that a sandbox runs without a pause, such as 24h
    #[arg(long, value_name = "DURATION", value_parser = seconds)]
    lifetime: Option<Limit>,
    /// Requests a second, of all its keys
    #[arg(long, value_name = "N", value_parser = count)]
    rate: Option<Limit>,
    /// Requests and streams that are open at one time [default: 1024]
    #[arg(long, value_name = "N", value_parser = count)]
    open_requests: Option<Limit>,
    /// A ceiling that none of its keys and sandboxes can widen
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// The policy of sandboxes that name none
    #[arg(long, value_name = "FILE")]
    default_policy: Option<PathBuf>,
    #[command(flatten)]
    tenant: Named,
}

#[derive(Clone, Copy)]
struct Limit(Option<u64>);

fn is_none(text: &str) -> bool {
    text.trim().eq_ignore_ascii_case("none")
}

fn count(text: &str) -> Result<Limit, String> {
    let parse = || text.trim().parse().map_err(|_| "expected a whole number, or `none`".to_owned());
    (!is_none(text)).then(parse).transpose().map(Limit)
}

fn size(text: &str) -> Result<Limit, String> {
    count(text).or_else(|_| options::mebibytes(text).map(|mib| Limit(Some(mib.into()))))
}

fn seconds(text: &str) -> Result<Limit, String> {
    options::ttl(text).map(|ttl| Limit(ttl.0))
}

impl Terms {
    async fn send(self, is_new: bool) -> Result<()> {
        let limit = |given: Option<Limit>| given.map(|limit| limit.0);
        let quota = UpdateQuota {
            sandboxes: limit(self.sandboxes),
            vcpus: limit(self.vcpus),
            memory_mib: limit(self.memory),
            storage_mib: limit(self.storage),
            lifetime_seconds: limit(self.lifetime),
            requests_per_second: limit(self.rate),
            open_requests: limit(self.open_requests),
        };
        let ceiling = self.policy.as_deref().map(read).transpose()?;
        let default = self.default_policy.as_deref().map(read).transpose()?;
        let contents = |file: &Option<PolicyFile>| file.as_ref().map(|file| file.policy.clone());
        let (policy, default_policy) =
            (ceiling.as_ref().map(contents), default.as_ref().map(contents));
        let (client, name) = (self.tenant.output.connection.client().await?, &self.tenant.name);
        let sent = if is_new {
            let request = CreateTenant {
                name: name.trim().to_owned(),
                quota: quota.over(Quota::default()),
                policy: policy.flatten(),
                default_policy: default_policy.flatten(),
            };
            client.post("tenants", &request).await
        } else {
            let change = UpdateTenant { quota, policy, default_policy };
            client.patch(&named("tenants", name), &change).await
        };
        self.tenant.print(&sent.map_err(|error| match ceiling.flatten() {
            Some(file) => file.locate(error),
            None => error,
        })?)
    }
}

fn read(path: &Path) -> Result<Option<PolicyFile>> {
    (!path.to_str().is_some_and(is_none)).then(|| PolicyFile::read(path)).transpose()
}

impl Named {
    async fn tell(&self, verb: &str) -> Result<()> {
        let client = self.output.connection.client().await?;
        let route = format!("{}/{verb}", named("tenants", &self.name));
        self.print(&decode(client.call(|| client.request(Method::POST, &route)).await?).await?)
    }

    async fn remove(&self, force: bool) -> Result<()> {
        let (client, name) = (self.output.connection.client().await?, self.name.trim());
        let route = format!("{}?force={force}", named("tenants", name));
        let deleted = client.once(client.request(Method::DELETE, &route)).await;
        deleted.with_context(|| format!("cannot delete {name}"))?;
        if self.output.json { console::print_json(&[name]) } else { console::print(name) }
    }

    fn print(&self, tenant: &Tenant) -> Result<()> {
        if self.output.json { console::print_json(tenant) } else { console::print(&tenant.name) }
    }
}

pub async fn main(args: Args) -> Result<u8> {
    match args.verb {
        Verb::Create(terms) => terms.send(true).await?,
        Verb::Update(terms) => terms.send(false).await?,
        Verb::Ls(args) => {
            let tenants = args.connection.client().await?.all("tenants").await?;
            let header =
                ["NAME", "STATE", "SANDBOXES", "VCPUS", "MEMORY MIB", "STORAGE MIB", "AGE"];
            args.print(&tenants, header, row)?;
        }
        Verb::Inspect { name, output } => {
            let route = name.map_or("tenant".to_owned(), |name| named("tenants", &name));
            let tenant: Tenant = output.connection.client().await?.get(&route).await?;
            if output.json { console::print_json(&tenant)? } else { describe(&tenant)? }
        }
        Verb::Suspend(tenant) => tenant.tell("suspend").await?,
        Verb::Resume(tenant) => tenant.tell("resume").await?,
        Verb::Rm { force, tenant } => tenant.remove(force).await?,
    }
    Ok(0)
}

fn share(used: u64, most: Option<u64>) -> String {
    most.map_or(used.to_string(), |most| format!("{used}/{most}"))
}

fn row(tenant: &Tenant) -> [String; 7] {
    let Tenant { quota, used, .. } = tenant;
    [
        tenant.name.clone(),
        wire_name(tenant.state),
        share(used.sandboxes, quota.sandboxes),
        share(used.vcpus, quota.vcpus),
        share(used.memory_mib, quota.memory_mib),
        share(used.storage_mib, quota.storage_mib),
        roughly(Utc::now() - tenant.created_at),
    ]
}

fn describe(tenant: &Tenant) -> Result<()> {
    let [name, state, sandboxes, vcpus, memory, storage, _] = row(tenant);
    let limit = |most: Option<u64>| most.map(|most| most.to_string()).unwrap_or_default();
    let json = |policy: &Option<Policy>| {
        policy.as_ref().and_then(|policy| serde_json::to_string(policy).ok()).unwrap_or_default()
    };
    console::print_fields([
        ("name", name),
        ("state", state),
        ("sandboxes", sandboxes),
        ("vcpus", vcpus),
        ("memory (MiB)", memory),
        ("storage (MiB)", storage),
        ("lifetime (s)", limit(tenant.quota.lifetime_seconds)),
        ("requests a second", limit(tenant.quota.requests_per_second)),
        ("open requests", share(tenant.used.open_requests, tenant.quota.open_requests)),
        ("ceiling", json(&tenant.policy)),
        ("default policy", json(&tenant.default_policy)),
        ("created", console::time(tenant.created_at)),
    ])
}
