//! Inserts many rows with few statements.

use anyhow::Result;
use sqlx::AnyConnection;

const ROWS_PER_STATEMENT: usize = 128;

pub enum Value {
    Text(Option<String>),
    Number(Option<i64>),
}

pub fn text(text: impl Into<String>) -> Value {
    Value::Text(Some(text.into()))
}

/// `into` names the table, and `on_conflict` ends each statement.
pub async fn insert(
    db: &mut AnyConnection,
    into: &str,
    rows: &[Vec<Value>],
    on_conflict: &str,
) -> Result<()> {
    for rows in rows.chunks(ROWS_PER_STATEMENT) {
        let mut tuples = Vec::new();
        for (at, row) in rows.iter().enumerate() {
            let numbers = (1..=row.len()).map(|column| format!("${}", at * row.len() + column));
            tuples.push(format!("({})", numbers.collect::<Vec<_>>().join(",")));
        }
        let sql = format!("INSERT INTO {into} VALUES {} {on_conflict}", tuples.join(","));
        let query = rows.iter().flatten().fold(sqlx::query(&sql), |query, value| match value {
            Value::Text(Some(text)) => query.bind(text.as_str()),
            Value::Text(None) => query.bind(None::<String>),
            Value::Number(number) => query.bind(*number),
        });
        // These statements differ in length, and would push all others out of the cache.
        query.persistent(false).execute(&mut *db).await?;
    }
    Ok(())
}
