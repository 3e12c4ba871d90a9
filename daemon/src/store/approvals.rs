//! Approvals, which go when their sandbox's record does.

use anyhow::Result;
use blastwall_protocol::rest::{Answer, Approval, ApprovalState, Lasts};
use chrono::Utc;
use serde::{Deserialize, Serialize};

use super::{Paging, Store, decode, decode_all};
use crate::id::Id;
use crate::limits;
use crate::metrics::label;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ApprovalRecord {
    pub version: u32,
    pub id: Id,
    pub tenant: String,
    pub sandbox_id: Id,
    pub approval: Approval,
    /// The secrets that a proposal may keep, but its proposer could not attach.
    pub kept_secrets: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct ApprovalFilter {
    pub state: Option<ApprovalState>,
    pub sandbox: Option<Id>,
}

impl Store {
    /// Also forgets the sandbox's oldest approvals in the same state that no longer have any effect.
    /// So questions that a guest asks and abandons push out no answer.
    pub async fn save_approval(&self, record: &ApprovalRecord) -> Result<()> {
        let (approval, sandbox) = (&record.approval, record.sandbox_id.to_string());
        let lasts_until = match &approval.answer {
            Some(answer) if answer.lasts == Lasts::Life => i64::MAX,
            Some(Answer { until: Some(until), .. }) => until.timestamp_millis(),
            _ => 0,
        };
        let mut tx = self.writer.begin().await?;
        sqlx::query(
            "INSERT INTO approvals VALUES ($1, $2, $3, $4, $5, $6)
             ON CONFLICT (id) DO UPDATE SET state = $4, lasts_until = $5, record = $6",
        )
        .bind(record.id.to_string())
        .bind(&record.tenant)
        .bind(&sandbox)
        .bind(label(approval.state))
        .bind(lasts_until)
        .bind(serde_json::to_string(record)?)
        .execute(&mut *tx)
        .await?;
        sqlx::query(
            "DELETE FROM approvals WHERE sandbox_id = $1 AND state = $2 AND lasts_until < $3
             AND id <= (SELECT id FROM approvals WHERE sandbox_id = $1 AND state = $2
                        ORDER BY id DESC LIMIT 1 OFFSET $4)",
        )
        .bind(&sandbox)
        .bind(label(approval.state))
        .bind(Utc::now().timestamp_millis())
        .bind(limits::KEPT_APPROVALS)
        .execute(&mut *tx)
        .await?;
        tx.commit().await?;
        self.flush().await
    }

    pub async fn approval(&self, tenant: &str, id: Id) -> Result<Option<ApprovalRecord>> {
        let sql = "SELECT record FROM approvals WHERE tenant = $1 AND id = $2";
        let query = sqlx::query_scalar(sql).bind(tenant).bind(id.to_string());
        query.fetch_optional(&self.readers).await?.map(decode).transpose()
    }

    pub async fn approvals(
        &self,
        tenant: &str,
        filter: ApprovalFilter,
        paging: Paging,
    ) -> Result<Vec<ApprovalRecord>> {
        let sql = "SELECT record FROM approvals WHERE tenant = $1 AND id < $2
                   AND ($3 = '' OR state = $3) AND ($4 = '' OR sandbox_id = $4)
                   ORDER BY id DESC LIMIT $5";
        let query = sqlx::query_scalar(sql)
            .bind(tenant)
            .bind(paging.bound())
            .bind(filter.state.map(label).unwrap_or_default())
            .bind(filter.sandbox.map(String::from).unwrap_or_default())
            .bind(i64::from(paging.limit));
        decode_all(query.fetch_all(&self.readers).await?)
    }

    /// Of this node's sandboxes, or of one, those that are pending or may still cover something.
    /// Oldest first.
    pub async fn approvals_in_effect(&self, sandbox: Option<Id>) -> Result<Vec<ApprovalRecord>> {
        let (column, value) = sandbox.map_or(("node", self.node.clone()), |id| ("id", id.into()));
        let sql = format!(
            "SELECT a.record FROM approvals a JOIN sandboxes s ON s.id = a.sandbox_id
             WHERE s.{column} = $1 AND (a.state = 'pending' OR (a.lasts_until > $2 AND s.ended_at IS NULL))
             ORDER BY a.id"
        );
        let query = sqlx::query_scalar(&sql).bind(value).bind(Utc::now().timestamp_millis());
        decode_all(query.fetch_all(&self.readers).await?)
    }
}
