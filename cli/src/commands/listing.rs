//! What the `ls` and `rm` verbs of policies, secrets, approvals and keys have alike.

use anyhow::{Context, Result};
use reqwest::Method;
use serde::Serialize;

use crate::client::{Client, named};
use crate::connection::Connection;
use crate::{console, failure};

#[derive(clap::Args)]
pub struct List {
    /// Print only the first column
    #[arg(short, long, conflicts_with = "json")]
    quiet: bool,
    /// Print a JSON array
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    pub connection: Connection,
}

impl List {
    pub fn print<T: Serialize, const N: usize>(
        &self,
        items: &[T],
        header: [&str; N],
        row: impl Fn(&T) -> [String; N],
    ) -> Result<()> {
        if self.json {
            return console::print_json(&items);
        }
        if self.quiet {
            return items.iter().try_for_each(|item| console::print(&row(item)[0]));
        }
        let rows = [header.map(String::from)].into_iter().chain(items.iter().map(row));
        console::print_table(&rows.collect::<Vec<_>>())
    }
}

#[derive(clap::Args)]
pub struct Remove {
    /// As `ls` shows them
    #[arg(value_name = "WHICH", required = true)]
    given: Vec<String>,
    /// Print what was deleted as a JSON array
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connection: Connection,
}

impl Remove {
    /// Carries on past a failure. `find` gives what names an item in the list's route.
    pub async fn run(
        self,
        list: &str,
        find: impl AsyncFn(&Client, &str) -> Result<String>,
    ) -> Result<u8> {
        let client = self.connection.client().await?;
        let remove = async |given: &str| -> Result<String> {
            let name = find(&client, given).await?;
            let request = client.request(Method::DELETE, &named(list, &name));
            client.once(request).await.with_context(|| format!("cannot delete {name}"))?;
            Ok(name)
        };
        let mut deleted = Vec::new();
        for given in &self.given {
            match remove(given).await {
                Ok(name) => deleted.push(name),
                Err(error) => failure::report(&error),
            }
        }
        if self.json {
            console::print_json(&deleted)?;
        } else {
            deleted.iter().try_for_each(|name| console::print(name))?;
        }
        Ok(u8::from(deleted.len() < self.given.len()))
    }
}

pub async fn by_name(_: &Client, given: &str) -> Result<String> {
    Ok(given.trim().to_owned())
}
