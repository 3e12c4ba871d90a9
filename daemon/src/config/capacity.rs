//! `[capacity]`: what the host offers its sandboxes together, and each of them.

use anyhow::{anyhow, ensure};
use blastwall_protocol::rest::Rates;
use serde::Deserialize;

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Capacity {
    pub sandboxes: u32,
    /// Default: nine tenths of the host's.
    pub memory_mib: Option<u32>,
    pub memory_overcommit: f64,
    /// Default: a twentieth of the host's, from 128 to 4096.
    pub memory_reserve_mib: Option<u32>,
    /// What idle machines may really take, in all pools together. Default: a tenth of the host's.
    pub pool_memory_mib: Option<u32>,
    /// High, since disks are sparse and most stay nearly empty.
    pub disk_overcommit: f64,
    pub disk_reserve_mib: u32,
    pub queue: u32,
    pub wait_seconds: u64,
    pub default_rates: Rates,
    pub max_rates: Rates,
}

impl Default for Capacity {
    fn default() -> Self {
        Self {
            sandboxes: 1024,
            memory_mib: None,
            memory_overcommit: 1.0,
            memory_reserve_mib: None,
            pool_memory_mib: None,
            disk_overcommit: 50.0,
            disk_reserve_mib: 256,
            queue: 256,
            wait_seconds: 30,
            default_rates: Rates::default(),
            max_rates: Rates::default(),
        }
    }
}

impl Capacity {
    /// What a sandbox that asks for these rates gets. The error names the field.
    pub fn rates(&self, asked: Rates) -> Result<Rates, String> {
        asked.check("rates", self.max_rates)?;
        Ok(asked.or(self.default_rates).within(self.max_rates))
    }

    pub(super) fn check(&self) -> anyhow::Result<()> {
        for (key, ratio) in [
            ("memory_overcommit", self.memory_overcommit),
            ("disk_overcommit", self.disk_overcommit),
        ] {
            ensure!(ratio > 0.0 && ratio.is_finite(), "`capacity.{key}` must be a number above 0");
        }
        let max = self.max_rates.check("capacity.max_rates", Rates::default());
        max.and_then(|()| self.default_rates.check("capacity.default_rates", self.max_rates))
            .map_err(|problem| anyhow!(problem))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> anyhow::Result<Capacity> {
        let capacity: Capacity = toml::from_str(text)?;
        capacity.check().map(|()| capacity)
    }

    #[test]
    fn a_rate_comes_from_the_request_then_the_default_then_the_ceiling() {
        let capacity = parse(
            "memory_overcommit = 2
             default_rates = {cpu_percent = 50, disk_ops_per_second = 100}
             max_rates = {cpu_percent = 200, disk_bytes_per_second = 2097152}",
        )
        .unwrap();
        let asking = |percent| capacity.rates(Rates { cpu_percent: percent, ..Rates::default() });
        let expected = Rates {
            cpu_percent: Some(200),
            disk_bytes_per_second: Some(2 << 20),
            disk_ops_per_second: Some(100),
            network_bytes_per_second: None,
        };
        assert_eq!(asking(Some(200)), Ok(expected));
        assert_eq!(asking(None), Ok(Rates { cpu_percent: Some(50), ..expected }));
        assert_eq!(asking(Some(201)), Err("`rates.cpu_percent` must be from 10 to 200".into()));
    }

    #[test]
    fn mistakes_are_named() {
        for (text, expected) in [
            ("memory_overcommit = 0", "capacity.memory_overcommit"),
            ("disk_overcommit = nan", "capacity.disk_overcommit"),
            ("max_rates.cpu_percent = 0", "capacity.max_rates.cpu_percent"),
            ("max_rates.cpu_percent = 50\ndefault_rates.cpu_percent = 51", "default_rates"),
            ("max_rates.cpu = 50", "cpu_percent"),
        ] {
            let problem = parse(text).unwrap_err().to_string();
            assert!(problem.contains(expected), "{text}: {problem}");
        }
    }
}
