//! `blastwall mcp`. Standard output carries only the protocol. The sandbox is made by the first
//! tool that needs it, and is destroyed when the client leaves.

use std::cell::Cell;
use std::convert::Infallible;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, anyhow};
use blastwall_mcp::{ACCEPT, Body, Daemon, Failure, Place, Request, Server};
use blastwall_protocol::rest::CreateSandbox;
use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt, TryStreamExt};
use reqwest::{Method, header};
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;

use crate::client::{ApiError, Client, random_token};
use crate::connection::Connection;
use crate::console::note;
use crate::options::{self, Pair, SandboxOptions};
use crate::plan::{Plan, PolicyOptions};
use crate::signals::{Signals, exit_code};
use crate::text_file;

const CLEANUP_LIMIT: Duration = Duration::from_secs(30);
/// The flags that describe a new sandbox.
const FOR_A_NEW_ONE: [&str; 21] = [
    "env",
    "env_file",
    "template",
    "snapshot",
    "boot",
    "vcpus",
    "memory",
    "disk",
    "label",
    "cpu_percent",
    "disk_rate",
    "disk_ops",
    "network_rate",
    "allow",
    "deny",
    "ask",
    "secret",
    "policy",
    "policy_name",
    "writable",
    "hidden",
];

const HELP: &str = "\
An MCP client starts this command, and speaks to it on standard input and output.

Examples:
  blastwall mcp --template node --allow registry.example.com
  blastwall mcp --sandbox \"$id\"";

#[derive(clap::Args)]
#[command(after_help = HELP)]
pub struct Args {
    /// Work in this sandbox, and leave it at the end; a key for one sandbox needs this
    #[arg(long = "sandbox", value_name = "ID", conflicts_with_all = FOR_A_NEW_ONE)]
    given: Option<String>,
    /// Set a variable for every command; NAME alone passes on your own value (repeatable)
    #[arg(short, long, value_name = "NAME[=VALUE]", value_parser = options::variable)]
    env: Vec<Pair>,
    /// Read variables from a file of NAME=VALUE lines (repeatable)
    #[arg(long, value_name = "FILE")]
    env_file: Vec<PathBuf>,
    #[command(flatten)]
    sandbox: SandboxOptions,
    #[command(flatten)]
    policy: PolicyOptions,
    #[command(flatten)]
    connection: Connection,
}

type Order = oneshot::Sender<Result<CreateSandbox, Failure>>;

struct Remote {
    client: Client,
    /// To `main`, which has the plan: a plan cannot be shared between tasks.
    orders: mpsc::Sender<Order>,
}

pub async fn main(args: Args) -> Result<u8> {
    let mut request = args.sandbox.request();
    request.env = text_file::env::merged(&args.env_file, &args.env)?;
    let plan = args.policy.plan(request.clone())?;
    let client = args.connection.client().await?;
    let place = match &args.given {
        Some(given) => Place::Given(client.resolve(given).await?),
        None => Place::Own(
            [("mcp".into(), "stdio".into()), ("mcp.workspace".into(), random_token()?)].into(),
        ),
    };
    let (orders, ordered) = mpsc::channel(1);
    let server = Server::new(Remote { client: client.clone(), orders }, place);
    let (mut signals, used) = (Signals::catch()?, Cell::new(false));
    let served = tokio::select! {
        served = signals.race(server.clone().on_stdio()) => served,
        never = fill_orders(ordered, &client, (&plan, &request), &used) => match never {},
    };
    if used.get() {
        // A client that finds the exit slow sends a signal, which must not cut this short.
        let left = timeout(CLEANUP_LIMIT, server.leave()).await;
        if let Err(why) = left.unwrap_or_else(|_| Err(Failure::new("the daemon did not answer"))) {
            note("warning", format!("the sandbox or its checkpoints may be left: {why}"));
        }
        plan.discard_secrets(&client).await;
    }
    match served {
        Ok(served) => served.map(|()| 0).map_err(|why| anyhow!("cannot serve the client: {why}")),
        Err(signal) => Ok(exit_code(signal)),
    }
}

/// Temporary secrets are stored only now, since the daemon deletes those that no sandbox has.
async fn fill_orders(
    mut orders: mpsc::Receiver<Order>,
    client: &Client,
    (plan, request): (&Plan, &CreateSandbox),
    used: &Cell<bool>,
) -> Infallible {
    while let Some(order) = orders.recv().await {
        used.set(true);
        let recipe = match plan.policy(client).await {
            Ok((policy, policy_name)) => {
                Ok(CreateSandbox { policy, policy_name, ..request.clone() })
            }
            Err(error) => Err(Failure::new(format!("{error:#}"))),
        };
        order.send(recipe).ok();
    }
    std::future::pending().await
}

impl Daemon for Remote {
    fn send(
        &self,
        Request { method, route, body }: Request,
    ) -> BoxFuture<'_, Result<Body, Failure>> {
        async move {
            let method = Method::from_bytes(method.as_bytes()).map_err(Failure::new)?;
            let request = self.client.request(method, &route).header(header::ACCEPT, ACCEPT);
            let answer = self.client.send(request.body(body)).await.map_err(failure)?;
            Ok(answer.bytes_stream().map_err(|error| failure(ApiError::cut(error))).boxed())
        }
        .boxed()
    }

    fn recipe(&self) -> BoxFuture<'_, Result<CreateSandbox, Failure>> {
        async move {
            let (order, filled) = oneshot::channel();
            self.orders.send(order).await.ok();
            filled.await.unwrap_or_else(|_| Err(Failure::new("the server is stopping")))
        }
        .boxed()
    }
}

fn failure(error: ApiError) -> Failure {
    match error {
        ApiError::Refused(problem) => Failure::Refused(problem),
        ApiError::Cut(_) => Failure::new(format!("{error}; it may or may not have been done")),
        error => Failure::new(error),
    }
}
