//! The audit log's rows. Nothing here changes an entry, and only retention removes one.
//!
//! A page is a merge of index ranges that are each in the order of ids, so its cost does not grow
//! with the log.

use anyhow::Result;
use sqlx::{Any, AnyConnection, Transaction};

use super::Store;
use super::cluster::Lock;
use super::rows::{self, Value, text};
use crate::config::TypePattern;

/// SQLite takes 500 in one statement.
const RANGES_PER_STATEMENT: usize = 256;
const COLUMNS: &str = "id, tenant, type, key_id, sandbox_id, object_id, record";

#[derive(Clone, Debug, PartialEq, sqlx::FromRow)]
pub struct AuditRow {
    pub id: String,
    pub tenant: String,
    #[sqlx(rename = "type")]
    pub kind: String,
    pub key_id: Option<String>,
    pub sandbox_id: Option<String>,
    pub object_id: Option<String>,
    pub record: String,
}

#[derive(Clone, Debug, sqlx::FromRow)]
pub struct ChainRow {
    pub tenant: String,
    pub chain: String,
    pub record: String,
}

#[derive(Clone, Debug, Default)]
pub struct AuditFilter {
    pub tenant: Option<String>,
    /// Any of these, or with none, any type.
    pub types: Vec<TypePattern>,
    pub key: Option<String>,
    pub sandbox: Option<String>,
    pub object: Option<String>,
    /// Bounds on the id, neither of them included. They need not be whole ids.
    pub after: String,
    pub before: Option<String>,
    pub newest_first: bool,
}

/// From before a chain's checkpoint is read until it is written, no other node writes the log.
pub struct AuditTurn(Option<Transaction<'static, Any>>);

/// Columns and their values, which together pick one range of one index.
type Range = Vec<(&'static str, String)>;

impl AuditFilter {
    pub fn keep_after(&mut self, bound: &str) {
        self.after = self.after.as_str().max(bound).into();
    }

    pub fn keep_before(&mut self, bound: &str) {
        self.before = Some(self.before.as_deref().map_or(bound, |own| own.min(bound)).into());
    }

    /// The most telling first.
    fn subjects(&self) -> impl Iterator<Item = (&'static str, &String)> {
        [("sandbox_id", &self.sandbox), ("object_id", &self.object), ("key_id", &self.key)]
            .into_iter()
            .filter_map(|(column, value)| Some((column, value.as_ref()?)))
    }

    /// A sandbox or an object has few entries, so its types are picked out as they are read.
    fn has_narrow_subject(&self) -> bool {
        self.sandbox.is_some() || self.object.is_some()
    }

    fn statement(&self, ranges: &[Range], limit: u32) -> (String, Vec<String>) {
        let mut values = Vec::new();
        let mut bind = |value: &str| {
            values.push(value.to_owned());
            format!("${}", values.len())
        };
        let mut shared = format!("id > {}", bind(&self.after));
        if let Some(before) = &self.before {
            shared += &format!(" AND id < {}", bind(before));
        }
        // `|| ''` keeps the planner from preferring these columns' indexes.
        for (column, value) in self.subjects().skip(1) {
            shared += &format!(" AND {column} || '' = {}", bind(value));
        }
        if self.has_narrow_subject() && !self.types.is_empty() {
            let tests = self.types.iter().map(|pattern| match pattern {
                TypePattern::Exact(name) => format!("type || '' = {}", bind(name)),
                TypePattern::Prefix(it) => format!("substr(type, 1, {}) = {}", it.len(), bind(it)),
            });
            shared += &format!(" AND ({})", tests.collect::<Vec<_>>().join(" OR "));
        }
        let selects = ranges.iter().map(|range| {
            let own =
                range.iter().map(|(column, value)| format!(" AND {column} = {}", bind(value)));
            let own = own.collect::<Vec<_>>().concat();
            format!("SELECT {COLUMNS} FROM audit_entries WHERE {shared}{own}")
        });
        let selects = selects.collect::<Vec<_>>().join(" UNION ALL ");
        let order = if self.newest_first { "DESC" } else { "ASC" };
        (format!("{selects} ORDER BY id {order} LIMIT {limit}"), values)
    }
}

impl Store {
    pub async fn audit_turn(&self) -> Result<AuditTurn> {
        Ok(AuditTurn(match self.is_postgres() {
            true => Some(self.alone(Lock::Audit, "").await?),
            false => None,
        }))
    }

    async fn write_in(&self, turn: AuditTurn) -> Result<Transaction<'static, Any>> {
        match turn.0 {
            Some(tx) => Ok(tx),
            None => Ok(self.writer.begin().await?),
        }
    }

    pub async fn newest_audit_id(&self) -> Result<Option<String>> {
        let query = sqlx::query_scalar("SELECT id FROM audit_entries ORDER BY id DESC LIMIT 1");
        Ok(query.fetch_optional(&self.readers).await?)
    }

    /// Writes all of it or none.
    pub async fn append_audit(
        &self,
        turn: AuditTurn,
        rows: Vec<AuditRow>,
        chains: &[ChainRow],
    ) -> Result<()> {
        let values = rows.into_iter().map(|row| {
            let [key, sandbox, object] =
                [row.key_id, row.sandbox_id, row.object_id].map(Value::Text);
            vec![
                text(row.id),
                text(row.tenant),
                text(row.kind),
                key,
                sandbox,
                object,
                text(row.record),
            ]
        });
        let (values, mut tx) = (Vec::from_iter(values), self.write_in(turn).await?);
        rows::insert(&mut tx, "audit_entries", &values, "ON CONFLICT DO NOTHING").await?;
        for chain in chains {
            save_chain(&mut tx, chain).await?;
        }
        Ok(tx.commit().await?)
    }

    /// Removes a chain's entries up to `through`, and stores the checkpoint that stands for them.
    pub async fn prune_audit(
        &self,
        turn: AuditTurn,
        chain: &ChainRow,
        through: &str,
    ) -> Result<()> {
        let mut tx = self.write_in(turn).await?;
        let delete =
            sqlx::query("DELETE FROM audit_entries WHERE tenant = $1 AND id >= $2 AND id <= $3");
        delete.bind(&chain.tenant).bind(&chain.chain).bind(through).execute(&mut *tx).await?;
        save_chain(&mut tx, chain).await?;
        Ok(tx.commit().await?)
    }

    pub async fn forget_audit_chain(&self, tenant: &str, chain: &str) -> Result<()> {
        let delete = sqlx::query("DELETE FROM audit_chains WHERE tenant = $1 AND chain = $2");
        delete.bind(tenant).bind(chain).execute(&self.writer).await?;
        Ok(())
    }

    /// Makes the entries so far outlast a power failure.
    pub async fn flush_audit(&self) -> Result<()> {
        self.flush().await
    }

    /// By tenant, then by age.
    pub async fn audit_chains(&self, tenant: Option<&str>) -> Result<Vec<ChainRow>> {
        let query = match tenant {
            None => sqlx::query_as("SELECT * FROM audit_chains ORDER BY tenant, chain"),
            Some(tenant) => {
                sqlx::query_as("SELECT * FROM audit_chains WHERE tenant = $1 ORDER BY chain")
                    .bind(tenant)
            }
        };
        Ok(query.fetch_all(&self.readers).await?)
    }

    pub async fn audit_rows(&self, filter: &AuditFilter, limit: u32) -> Result<Vec<AuditRow>> {
        let mut rows: Vec<AuditRow> = Vec::new();
        for ranges in self.audit_ranges(filter).await?.chunks(RANGES_PER_STATEMENT) {
            let (sql, values) = filter.statement(ranges, limit);
            let query = values.iter().fold(sqlx::query_as(&sql), |query, value| query.bind(value));
            rows.append(&mut query.persistent(false).fetch_all(&self.readers).await?);
            rows.sort_by(
                |a, b| if filter.newest_first { b.id.cmp(&a.id) } else { a.id.cmp(&b.id) },
            );
            rows.truncate(limit as usize);
        }
        Ok(rows)
    }

    async fn audit_ranges(&self, filter: &AuditFilter) -> Result<Vec<Range>> {
        let ranges: Vec<Range> = match (filter.subjects().next(), &filter.tenant) {
            (None, tenant) => vec![tenant.iter().map(|name| ("tenant", name.clone())).collect()],
            (Some((column, value)), tenant) => {
                let tenants = match tenant {
                    Some(name) => vec![name.clone()],
                    None => self.distinct("tenant", &format!("{column} = $2"), value).await?,
                };
                let range = |name| vec![(column, value.clone()), ("tenant", name)];
                tenants.into_iter().map(range).collect()
            }
        };
        if filter.types.is_empty() || filter.has_narrow_subject() {
            return Ok(ranges);
        }
        let mut types = self.distinct("type", "type <> $2", "").await?;
        types.retain(|kind| filter.types.iter().any(|pattern| pattern.matches(kind)));
        let by_type = |range: Range| {
            types.iter().map(move |kind| [range.as_slice(), &[("type", kind.clone())]].concat())
        };
        Ok(ranges.into_iter().flat_map(by_type).collect())
    }

    /// Hops from each value to the next through an index, where `DISTINCT` would read all of it.
    async fn distinct(&self, column: &str, test: &str, value: &str) -> Result<Vec<String>> {
        let next = |after: &str| {
            format!("SELECT MIN({column}) FROM audit_entries WHERE {column} > {after} AND {test}")
        };
        let sql = format!(
            "WITH RECURSIVE found (name) AS ({} UNION ALL SELECT ({}) FROM found WHERE name IS NOT NULL)
             SELECT name FROM found WHERE name IS NOT NULL",
            next("$1"),
            next("found.name"),
        );
        Ok(sqlx::query_scalar(&sql).bind("").bind(value).fetch_all(&self.readers).await?)
    }

    /// The id of the last entry that this webhook has dealt with, which is `initial` for a new one.
    pub async fn webhook_cursor(&self, name: &str, initial: &str) -> Result<String> {
        self.setting(&format!("webhook_cursor.1 {name}"), || Ok(initial.into())).await
    }

    pub async fn save_webhook_cursor(&self, name: &str, cursor: &str) -> Result<()> {
        let update = sqlx::query("UPDATE settings SET value = $2 WHERE name = $1");
        update.bind(format!("webhook_cursor.1 {name}")).bind(cursor).execute(&self.writer).await?;
        Ok(())
    }
}

async fn save_chain(db: &mut AnyConnection, chain: &ChainRow) -> Result<()> {
    let upsert = sqlx::query(
        "INSERT INTO audit_chains VALUES ($1, $2, $3)
         ON CONFLICT (tenant, chain) DO UPDATE SET record = $3",
    );
    upsert.bind(&chain.tenant).bind(&chain.chain).bind(&chain.record).execute(db).await?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn every_filter_reads_a_range_of_its_own_index_in_order() {
        let (store, _dir) = crate::store::tests::open_sqlite().await;
        store
            .tamper(
                "INSERT INTO audit_entries VALUES ('1', 'x', 'run.a', 'x', 'x', 'x', ''),
                 ('2', 'y', 'run.b', 'x', 'x', 'x', '')",
            )
            .await;
        for bits in 0..128 {
            let given = |bit: u8| (bits >> bit & 1 == 1).then(|| "x".to_owned());
            let filter = AuditFilter {
                tenant: given(0),
                types: given(1).iter().map(|_| TypePattern::Prefix("run.".into())).collect(),
                key: given(2),
                sandbox: given(3),
                object: given(4),
                after: String::new(),
                before: given(5),
                newest_first: given(6).is_some(),
            };
            let ranges = store.audit_ranges(&filter).await.unwrap();
            let (sql, values) = filter.statement(&ranges, 100);
            let sql = format!("EXPLAIN QUERY PLAN {sql}");
            let query = values.iter().fold(sqlx::query_as(&sql), |query, value| query.bind(value));
            let plan: Vec<(i64, i64, i64, String)> = query.fetch_all(&store.readers).await.unwrap();
            let equal: String =
                ranges[0].iter().map(|(name, _)| format!("{name}=? AND ")).collect();
            let fitting = plan.iter().filter(|step| step.3.contains(&format!("({equal}id>?")));
            assert_eq!(fitting.count(), ranges.len(), "{filter:?}: {plan:?}");
            assert!(!format!("{plan:?}").contains("TEMP B-TREE"), "{filter:?}: {plan:?}");
            let found = store.audit_rows(&filter, 100).await.unwrap();
            assert_eq!(found.len(), if filter.tenant.is_some() { 1 } else { 2 }, "{filter:?}");
        }
    }
}
