//! `blastwall secret`. A value is never taken from the command line, where `ps` and the shell's
//! history would show it.

use anyhow::Result;
use blastwall_protocol::rest::{CreateSecret, Secret, SecretValue, UpdateSecret};
use chrono::Utc;

use super::listing::{List, Remove, by_name};
use crate::client::{ApiError, named};
use crate::connection::Connection;
use crate::console::{self, roughly};
use crate::failure::hinted;
use crate::secret_value;

const HELP: &str = "\
Examples:
  blastwall secret create deploy --host api.example.com --from-env TOKEN
  blastwall run --secret TOKEN=deploy -- ./deploy.sh
  blastwall secret rotate deploy < token.txt

The value comes from --from-env, from standard input, or from a prompt that does not show it.";

#[derive(clap::Args)]
#[command(after_help = HELP)]
pub struct Args {
    #[command(subcommand)]
    verb: Verb,
}

#[derive(clap::Subcommand)]
enum Verb {
    /// Store a new secret
    Create(Store),
    /// Store a secret, or replace one's value and where it may go
    Set(Store),
    /// List secrets, without their values
    #[command(visible_alias = "list")]
    Ls(List),
    /// Replace a secret's value, also for running sandboxes
    Rotate(Valued),
    /// Delete secrets by name; running sandboxes lose them
    Rm(Remove),
}

#[derive(clap::Args)]
struct Store {
    /// A name, *.wildcard or @set that it may be sent to, on port 443 or a given one (repeatable)
    #[arg(long, required = true, value_delimiter = ',')]
    host: Vec<String>,
    /// Only in requests with this method (repeatable)
    #[arg(long, value_delimiter = ',')]
    method: Vec<String>,
    /// Only in requests for this path, such as '/v1/**' (repeatable)
    #[arg(long)]
    path: Vec<String>,
    #[command(flatten)]
    secret: Valued,
}

#[derive(clap::Args)]
struct Valued {
    /// The secret's name
    name: String,
    // Caught here, because clap's refusal would print it.
    #[arg(hide = true)]
    stray: Vec<String>,
    /// Take the value from this variable of yours, in place of standard input
    #[arg(long, value_name = "VARIABLE")]
    from_env: Option<String>,
    /// Print the secret, without its value, as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connection: Connection,
}

impl Valued {
    async fn value(&self) -> Result<SecretValue> {
        if !self.stray.is_empty() || self.name.contains('=') {
            return Err(hinted(
                "a value is not taken from the command line, where others can see it",
                "pipe it in, use --from-env, or leave it out to be asked",
            ));
        }
        match &self.from_env {
            Some(name) => secret_value::of_variable(name.trim(), &std::env::vars_os().collect()),
            None => secret_value::of_stdin().await,
        }
    }

    fn print(&self, secret: &Secret) -> Result<()> {
        if self.json { console::print_json(secret) } else { console::print(&secret.name) }
    }
}

pub async fn main(args: Args) -> Result<u8> {
    match args.verb {
        Verb::Create(args) => store(args, false).await?,
        Verb::Set(args) => store(args, true).await?,
        Verb::Rotate(args) => {
            let client = args.connection.client().await?;
            let change = UpdateSecret { value: Some(args.value().await?), ..Default::default() };
            args.print(&client.patch(&named("secrets", &args.name), &change).await?)?;
        }
        Verb::Ls(args) => {
            let secrets = args.connection.client().await?.all("secrets").await?;
            let header = ["NAME", "HOSTS", "METHODS", "PATHS", "REVISION", "CHANGED", "TEMPORARY"];
            args.print(&secrets, header, row)?;
        }
        Verb::Rm(args) => return args.run("secrets", by_name).await,
    }
    Ok(0)
}

async fn store(Store { host, method, path, secret: args }: Store, replace: bool) -> Result<()> {
    let client = args.connection.client().await?;
    let given = |list: Vec<String>| (!list.is_empty()).then_some(list);
    let new = CreateSecret {
        name: args.name.trim().to_owned(),
        value: args.value().await?,
        hosts: host,
        methods: given(method),
        paths: given(path),
        temporary: false,
    };
    let exists = |error: &anyhow::Error| {
        error.downcast_ref::<ApiError>().is_some_and(|error| error.is("secret_exists"))
    };
    let secret = match client.post("secrets", &new).await {
        Err(error) if exists(&error) && replace => {
            let change = UpdateSecret {
                value: Some(new.value),
                hosts: Some(new.hosts),
                methods: Some(new.methods),
                paths: Some(new.paths),
            };
            client.patch(&named("secrets", &new.name), &change).await?
        }
        Err(error) if exists(&error) => {
            let hint = "`blastwall secret set` replaces it, and `rotate` only its value";
            return Err(hinted(error.to_string(), hint));
        }
        created => created?,
    };
    args.print(&secret)
}

fn row(secret: &Secret) -> [String; 7] {
    let list = |items: &Option<Vec<String>>| items.as_ref().map_or("all".into(), |l| l.join(","));
    [
        secret.name.clone(),
        secret.hosts.join(","),
        list(&secret.methods),
        list(&secret.paths),
        secret.revision.to_string(),
        format!("{} ago", roughly(Utc::now() - secret.updated_at)),
        if secret.temporary { "yes" } else { "no" }.to_owned(),
    ]
}
