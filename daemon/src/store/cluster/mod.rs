//! The queries that only a cluster makes. They are PostgreSQL's alone.

mod changes;
mod claims;
mod moves;
mod nodes;
mod objects;
mod passes;

pub use changes::Change;
pub use claims::{ShareRow, Tally};
pub use moves::{Mover, Owned};
pub use nodes::{NodeRecord, NodeRow, Phase, Pulse, Vacancy};
pub use passes::UploadRow;

use anyhow::Result;
use sqlx::{Any, Transaction};

use super::Store;

/// The first half of an advisory lock's key. The trigger that notes changes has 1.
#[derive(Clone, Copy)]
pub(super) enum Lock {
    Quota = 2,
    Audit = 3,
}

impl Store {
    /// A transaction that no other with the same lock and name overlaps.
    pub(super) async fn alone(&self, lock: Lock, name: &str) -> Result<Transaction<'static, Any>> {
        let mut tx = self.writer.begin().await?;
        let sql = "SELECT 1 FROM pg_advisory_xact_lock($1, hashtext($2))";
        sqlx::query(sql).bind(lock as i32).bind(name).execute(&mut *tx).await?;
        Ok(tx)
    }

    /// Deletes the rows that have served their time, and those that a crash has left behind.
    pub async fn tidy_cluster(&self) -> Result<()> {
        const DAY_AGO: &str = "now_ms() - 86400000";
        let statements = [
            format!("DELETE FROM changes WHERE at < {DAY_AGO}"),
            format!(
                "DELETE FROM nodes WHERE lost = 1 AND beat_at < {DAY_AGO} AND NOT ({})",
                moves::HOLDS_ANY
            ),
            "DELETE FROM tickets WHERE expires_at < now_ms()".into(),
            "DELETE FROM uploads WHERE expires_at < now_ms()".into(),
            "DELETE FROM template_snapshots s WHERE template ~ '^[0-9a-f]{32}$' AND NOT EXISTS
             (SELECT 1 FROM templates WHERE id = s.template AND state IN ('building', 'ready'))"
                .into(),
            // An id begins with its time.
            format!(
                "DELETE FROM stored_objects o WHERE id < lpad(to_hex({DAY_AGO}), 12, '0') {}",
                ["snapshots", "sandboxes", "runs", "templates"]
                    .map(|table| format!("AND NOT EXISTS (SELECT 1 FROM {table} WHERE id = o.id)"))
                    .join(" ")
            ),
        ];
        for sql in statements {
            sqlx::query(&sql).execute(&self.writer).await?;
        }
        Ok(())
    }
}
