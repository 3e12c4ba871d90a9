//! Limits on a machine's CPU and disk. Its network is limited where it is carried, in the proxy.

use anyhow::Context;
use blastwall_protocol::rest::Rates;

use super::Machine;
use crate::helper::Request;
use crate::host::checks::CONTROLLERS;
use crate::vmm::DiskRates;

/// The limits that may have come along in a machine's snapshot.
#[derive(Clone, Copy, PartialEq)]
pub enum Past {
    /// A template has none, and a fork's source has the same.
    NoStricter,
    Unknown,
}

/// Always so under Firecracker, which does not start without these controllers.
pub fn can_limit_cpu() -> bool {
    let offered = crate::host::cgroup_mount()
        .and_then(|mount| std::fs::read_to_string(mount.join("cgroup.controllers")).ok())
        .unwrap_or_default();
    CONTROLLERS.iter().all(|needed| offered.split_whitespace().any(|name| name == *needed))
}

impl Machine {
    /// Safe to repeat. For a template's clone with no rates, it does nothing.
    pub async fn limit(&self, rates: Rates, past: Past) -> anyhow::Result<()> {
        let (jail, driver) = (&self.slot.jail, self.driver());
        if let Some(cpu_percent) = rates.cpu_percent {
            let request = Request::Throttle { machine: jail.id, cpu_percent };
            let [] = jail.helper.call(request, None).await.context("cannot limit the CPU")?;
        }
        let disk = DiskRates {
            bytes_per_second: rates.disk_bytes_per_second.unwrap_or(0),
            ops_per_second: rates.disk_ops_per_second.unwrap_or(0),
        };
        if disk != DiskRates::default() || (past == Past::Unknown && driver.saves_disk_rates()) {
            driver.limit_disk(jail, disk).await.context("cannot limit the disk")?;
        }
        Ok(())
    }
}
