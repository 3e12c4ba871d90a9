//! Moves a state directory's records from SQLite to PostgreSQL, all of them or none.
//!
//! SQLite's file is renamed last. Until then the move can be repeated, and starts afresh.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::TryStreamExt;
use futures::stream::TryChunksError;
use sqlx::{AnyConnection, Row};
use url::Url;

use super::open::{DATABASE_ID, ONLY_NODE, POSTGRES_MARK, UNUSED};
use super::rows::{self, Value, text};
use super::{DATABASE_FILE, Store};
use crate::host::layout::write_whole;
use crate::id::Id;

const ROWS_PER_READ: usize = 1024;

/// Gives the number of rows in each table. No daemon may be using `dir`.
pub async fn move_to_postgres(dir: &Path, node: &str, url: &Url) -> Result<BTreeMap<String, i64>> {
    let file = dir.join(DATABASE_FILE);
    ensure!(file.exists(), "the state directory has no SQLite database to move");
    let source = Store::open(dir, node).await?;
    let target = Store::postgres(url, node, 1, Duration::from_secs(30)).await?;
    // In the order of their making, in which no table refers to a later one.
    let sql =
        "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT LIKE '!_%' ESCAPE '!'
               AND name NOT LIKE 'sqlite%' ORDER BY rowid";
    let tables: Vec<String> = sqlx::query_scalar(sql).fetch_all(&source.readers).await?;

    let mut tx = target.writer.begin().await?;
    sqlx::query("LOCK settings").execute(&mut *tx).await?;
    let settings = sqlx::query_as("SELECT name, value FROM settings").fetch_all(&mut *tx).await?;
    let settings: BTreeMap<String, String> = settings.into_iter().collect();
    ensure!(
        settings.is_empty() || settings.get(UNUSED).is_some_and(|by| by == node),
        "the database at `database_url` is in use; a move needs an empty one"
    );
    sqlx::query(&format!("TRUNCATE {}", tables.join(", "))).execute(&mut *tx).await?;
    let mut counts = BTreeMap::new();
    for table in tables {
        let count = copy(&source, &table, &mut tx).await;
        counts.insert(table.clone(), count.with_context(|| format!("cannot copy `{table}`"))?);
    }
    let id = Id::generate().to_string();
    let marks = [(DATABASE_ID, &*id), (ONLY_NODE, node), (UNUSED, node)];
    let marks = marks.map(|(name, value)| vec![text(name), text(value)]);
    rows::insert(&mut tx, "settings", &marks, "").await?;
    tx.commit().await?;
    // Or the planner would take the tables for empty.
    sqlx::query("ANALYZE").execute(&target.writer).await.ok();

    source.readers.close().await;
    source.writer.close().await;
    write_whole(&dir.join(POSTGRES_MARK), id.as_bytes(), 0o600)?;
    std::fs::rename(file, dir.join(format!("{DATABASE_FILE}.moved")))?;
    Ok(std::fs::File::open(dir)?.sync_all().map(|()| counts)?)
}

async fn copy(source: &Store, table: &str, to: &mut AnyConnection) -> Result<i64> {
    let columns = sqlx::query_as("SELECT name, type FROM pragma_table_info($1) ORDER BY cid");
    let columns: Vec<(String, String)> = columns.bind(table).fetch_all(&source.readers).await?;
    let names = columns.iter().map(|(name, _)| name.as_str()).collect::<Vec<_>>().join(", ");
    let (select, into) = (format!("SELECT {names} FROM {table}"), format!("{table} ({names})"));
    let mut pages = sqlx::query(&select).fetch(&source.readers).try_chunks(ROWS_PER_READ);
    while let Some(page) = pages.try_next().await.map_err(|TryChunksError(_, error)| error)? {
        let values = page.iter().map(|row| {
            let value = |(at, (_, kind)): (usize, &(String, String))| match kind.as_str() {
                "BIGINT" => row.try_get(at).map(Value::Number),
                _ => row.try_get(at).map(Value::Text),
            };
            columns.iter().enumerate().map(value).collect()
        });
        rows::insert(to, &into, &values.collect::<Result<Vec<_>, _>>()?, "").await?;
    }
    let count = format!("SELECT COUNT(*) FROM {table}");
    let had: i64 = sqlx::query_scalar(&count).fetch_one(&source.readers).await?;
    let has: i64 = sqlx::query_scalar(&count).fetch_one(to).await?;
    ensure!(had == has, "it has {had} rows, and its copy has {has}");
    Ok(has)
}
