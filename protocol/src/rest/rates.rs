//! Limits on how fast one sandbox may use the host.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// In a request, `null` means the operator's default. On a sandbox, it means no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Rates {
    /// For all its vCPUs and devices together. 100 is one host core.
    pub cpu_percent: Option<u64>,
    /// Reads and writes together.
    pub disk_bytes_per_second: Option<u64>,
    /// Reads and writes together.
    pub disk_ops_per_second: Option<u64>,
    /// In each direction, over all the connections that it makes.
    pub network_bytes_per_second: Option<u64>,
}

impl Rates {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// With `other`'s rate wherever this has none.
    pub fn or(self, other: Self) -> Self {
        self.merge(other, |own, _| own)
    }

    /// The lower of each.
    pub fn within(self, ceiling: Self) -> Self {
        self.merge(ceiling, u64::min)
    }

    /// Below the least rates, a healthy guest would look dead. The error names `table` and the field.
    pub fn check(self, table: &str, ceiling: Self) -> Result<(), String> {
        let check = |field: &str, of: fn(Self) -> Option<u64>, least: u64, most: u64| {
            let most = of(ceiling).unwrap_or(most);
            match of(self) {
                Some(rate) if !(least..=most).contains(&rate) => {
                    Err(format!("`{table}.{field}` must be from {least} to {most}"))
                }
                _ => Ok(()),
            }
        };
        check("cpu_percent", |it| it.cpu_percent, 10, 3200)?;
        check("disk_bytes_per_second", |it| it.disk_bytes_per_second, 1 << 20, 1 << 34)?;
        check("disk_ops_per_second", |it| it.disk_ops_per_second, 50, 10_000_000)?;
        check("network_bytes_per_second", |it| it.network_bytes_per_second, 1 << 16, 1 << 34)
    }

    fn merge(self, other: Self, pick: fn(u64, u64) -> u64) -> Self {
        let merge =
            |of: fn(Self) -> Option<u64>| of(self).into_iter().chain(of(other)).reduce(pick);
        Self {
            cpu_percent: merge(|it| it.cpu_percent),
            disk_bytes_per_second: merge(|it| it.disk_bytes_per_second),
            disk_ops_per_second: merge(|it| it.disk_ops_per_second),
            network_bytes_per_second: merge(|it| it.network_bytes_per_second),
        }
    }
}
