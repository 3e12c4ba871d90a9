//! Takes up a tenant as the store has it: at a start, and after another node has changed it.

use std::sync::Arc;

use blastwall_protocol::rest::TenantState;

use super::Tenant;
use crate::sandbox::{Result, Service};
use crate::store::TenantRecord;

impl Service {
    pub(in crate::sandbox) async fn load_tenants(&self) -> anyhow::Result<()> {
        self.store.add_default_tenant().await?;
        for record in self.store.all_tenants().await? {
            self.take_up_tenant(&record.name.clone(), Some(record));
        }
        self.count_storage().await
    }

    /// Gives the tenant whose sandboxes must now [follow its terms](Self::follow_terms).
    pub(in crate::sandbox) fn take_up_tenant(
        &self,
        name: &str,
        record: Option<TenantRecord>,
    ) -> Option<Arc<Tenant>> {
        let known = self.tenants.get(name).ok().map(|tenant| (tenant.terms(), tenant));
        let compile = |record: &TenantRecord| {
            record
                .policy
                .as_ref()
                .map(|policy| self.stored_ceiling(&format!("tenant {name}"), policy))
        };
        match (known, record) {
            (Some((terms, _)), Some(record)) if terms.record == record => None,
            (Some((terms, tenant)), Some(record)) if terms.record.id == record.id => {
                let is_same = terms.record.policy == record.policy;
                let ceiling = if is_same { terms.ceiling.clone() } else { compile(&record) };
                tenant.set_terms(record, ceiling);
                Some(tenant)
            }
            (gone, new) => {
                if let Some((terms, tenant)) = &gone {
                    let record =
                        TenantRecord { state: TenantState::Deleting, ..terms.record.clone() };
                    tenant.set_terms(record, terms.ceiling.clone());
                    self.forget_tenant(name);
                }
                if let Some(record) = new {
                    let ceiling = compile(&record);
                    self.tenants.add(record, ceiling);
                }
                gone.map(|(_, tenant)| tenant)
            }
        }
    }

    pub(in crate::sandbox) async fn follow_terms(&self, tenant: &Tenant) -> Result<()> {
        match tenant.deleted.is_cancelled() {
            true => self.end_sandboxes(tenant).await,
            false => self.impose_terms(tenant).await,
        }
    }
}
