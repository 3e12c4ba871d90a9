//! Lists sandboxes by state and label.

use anyhow::Result;
use blastwall_protocol::rest::State;

use crate::metrics::label;
use crate::store::{Paging, SandboxRecord, Store, decode_all};

const STATES: [State; 6] =
    [State::Starting, State::Running, State::Pausing, State::Paused, State::Resuming, State::Ended];
/// A label that this many sandboxes have is not counted any further.
const COMMON: u32 = 1000;

type Label = (String, Option<String>);

#[derive(Clone, Debug, Default)]
pub struct SandboxFilter {
    /// Any of these, or with none, any state.
    pub states: Vec<State>,
    /// All of these. Without a value, the label need only be there.
    pub labels: Vec<(String, Option<String>)>,
}

/// SQL, and the values of its parameters.
#[derive(Default)]
struct Statement {
    sql: String,
    values: Vec<String>,
}

impl SandboxFilter {
    pub fn admits(&self, record: &SandboxRecord) -> bool {
        let has = |(name, value): &Label| {
            let actual = record.settings.labels.get(name);
            actual.is_some_and(|actual| value.as_ref().is_none_or(|value| value == actual))
        };
        (self.states.is_empty() || self.states.contains(&record.state))
            && self.labels.iter().all(has)
    }
}

impl Statement {
    /// Each state gives one page, straight from an index that is in the order of ids, and those
    /// pages are merged. So the cost does not grow with the sandboxes that are not asked for.
    fn page(tenant: &str, states: &[State], labels: &[&Label], paging: Paging) -> Self {
        let mut this = Self::default();
        let (tenant, bound) = (this.bind(tenant), this.bind(&paging.bound()));
        let (id, table, conditions) = match labels.split_first() {
            None => ("id", "sandboxes", String::new()),
            Some((first, others)) => {
                let mut conditions = format!(" AND {}", this.matching(first));
                for other in others {
                    conditions += &format!(
                        " AND EXISTS (SELECT 1 FROM sandbox_labels o
                                      WHERE o.sandbox_id = t.sandbox_id AND {})",
                        this.matching(other)
                    );
                }
                ("sandbox_id", "sandbox_labels", conditions)
            }
        };
        let limit = paging.limit;
        let page = |state: &State| {
            format!(
                "SELECT id FROM (SELECT {id} AS id FROM {table} t
                     WHERE tenant = {tenant} AND state = '{}' AND {id} < {bound}{conditions}
                     ORDER BY {id} DESC LIMIT {limit}) AS page",
                label(state)
            )
        };
        let pages = states.iter().map(page).collect::<Vec<_>>().join(" UNION ALL ");
        this.sql = format!(
            "SELECT record FROM sandboxes WHERE id IN ({pages}) ORDER BY id DESC LIMIT {limit}"
        );
        this
    }

    fn count(tenant: &str, states: &[State], wanted: &Label) -> Self {
        let mut this = Self::default();
        let (tenant, matching) = (this.bind(tenant), this.matching(wanted));
        let states: Vec<_> = states.iter().map(|state| format!("'{}'", label(state))).collect();
        this.sql = format!(
            "SELECT COUNT(*) FROM (SELECT 1 FROM sandbox_labels
                 WHERE tenant = {tenant} AND {matching} AND state IN ({}) LIMIT {COMMON}) AS found",
            states.join(", ")
        );
        this
    }

    fn matching(&mut self, (name, value): &Label) -> String {
        let name = self.bind(name);
        match value {
            Some(value) => format!("name = {name} AND value = {}", self.bind(value)),
            None => format!("name = {name}"),
        }
    }

    fn bind(&mut self, value: &str) -> String {
        self.values.push(value.to_owned());
        format!("${}", self.values.len())
    }
}

impl Store {
    pub async fn sandboxes(
        &self,
        tenant: &str,
        filter: &SandboxFilter,
        paging: Paging,
    ) -> Result<Vec<SandboxRecord>> {
        let states = if filter.states.is_empty() { &STATES[..] } else { &filter.states };
        let mut labels: Vec<_> = filter.labels.iter().map(|label| (0, label)).collect();
        if labels.len() > 1 {
            for (count, label) in &mut labels {
                let Statement { sql, values } = Statement::count(tenant, states, label);
                let query = sqlx::query_scalar::<_, i64>(&sql);
                let query = values.iter().fold(query, |query, value| query.bind(value));
                *count = query.fetch_one(&self.readers).await?;
            }
        }
        // The rarest leads.
        labels.sort();
        let labels: Vec<_> = labels.into_iter().map(|(_, label)| label).collect();
        let Statement { sql, values } = Statement::page(tenant, states, &labels, paging);
        let query = values.iter().fold(sqlx::query_scalar(&sql), |query, value| query.bind(value));
        decode_all(query.fetch_all(&self.readers).await?)
    }
}

#[cfg(test)]
mod tests {
    use sqlx::Row;

    use super::*;

    #[tokio::test]
    async fn every_page_comes_from_an_index_that_has_its_state() {
        let (store, _dir) = crate::store::tests::open_sqlite().await;
        let (valued, bare) = (("a".into(), Some("b".into())), ("c".into(), None));
        for (labels, index) in [
            (vec![], "sandboxes_by_state (tenant=? AND state=? AND id<?)"),
            (vec![&bare], "by_name (tenant=? AND name=? AND state=? AND sandbox_id<?)"),
            (
                vec![&valued, &bare],
                "by_value (tenant=? AND name=? AND value=? AND state=? AND sandbox_id<?)",
            ),
        ] {
            let paging = Paging { limit: 100, before: None };
            let Statement { sql, values } = Statement::page("t", &STATES, &labels, paging);
            let sql = format!("EXPLAIN QUERY PLAN {sql}");
            let query = values.iter().fold(sqlx::query(&sql), |query, value| query.bind(value));
            let rows = query.fetch_all(&store.readers).await.unwrap();
            let plan: Vec<String> = rows.iter().map(|row| row.get("detail")).collect();
            assert_eq!(plan.iter().filter(|step| step.contains(index)).count(), 6, "{plan:#?}");
            let scans = |step: &String| step.starts_with("SCAN") && !step.contains("page");
            assert!(!plan.iter().any(scans), "{plan:#?}");
        }
    }
}
