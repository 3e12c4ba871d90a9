//! A sandbox's rates are settled when it is created, and follow it onto each of its machines.

use blastwall_protocol::rest::{EndReason, Rates};

use super::owner::Owner;
use super::{Error, Result, Service, check};
use crate::machine::{Machine, Past, can_limit_cpu};

const NO_CPU_LIMITS: &str = "this host's cgroup v2 lacks the cpu, memory or pids controller";

impl Service {
    pub(super) fn rates(&self, asked: Rates) -> Result<Rates> {
        let rates = self.config.capacity.rates(asked).map_err(Error::Invalid)?;
        check::require(rates.cpu_percent.is_none() || can_limit_cpu(), || {
            format!("`rates.cpu_percent` cannot be applied: {NO_CPU_LIMITS}")
        })?;
        Ok(rates)
    }

    /// A daemon that could not keep to the operator's rates does not start.
    pub(super) fn check_operators_rates(&self) -> anyhow::Result<()> {
        let capacity = &self.config.capacity;
        anyhow::ensure!(
            capacity.default_rates.or(capacity.max_rates).cpu_percent.is_none() || can_limit_cpu(),
            "[capacity]: `cpu_percent` cannot be applied: {NO_CPU_LIMITS}"
        );
        Ok(())
    }
}

impl Owner {
    /// For each machine after its first, before that machine is installed.
    pub async fn limit(&self, machine: &Machine) -> anyhow::Result<()> {
        let rates = self.sandbox.record.borrow().settings.rates;
        machine.limit(rates, Past::Unknown).await
    }

    /// For an adopted guest that cannot be held to its rates. A pause keeps its work.
    pub async fn stop_unlimited(&mut self, error: anyhow::Error) {
        tracing::warn!(sandbox = %self.sandbox.id, "it cannot run on: {error:#}");
        if self.pause().await.is_err() {
            self.end_for(EndReason::StartFailed, Some(format!("{error:#}"))).await;
        }
    }
}
