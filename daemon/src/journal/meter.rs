//! Adds up what a sandbox's succession of machines has used.

use blastwall_protocol::rest::Peaks;
use serde::{Deserialize, Serialize};

use crate::id::Id;

/// A reading can arrive after its machine has been replaced, and must not count twice.
const MACHINES_KEPT: usize = 4;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Meter {
    pub peaks: Peaks,
    /// The CPU time of the latest machines, as far as `peaks` includes it.
    counted: Vec<(Id, u64)>,
}

impl Meter {
    /// `used` is since the machine's start.
    pub fn take(&mut self, machine: Id, used: Peaks) {
        let known = self.counted.iter().position(|(id, _)| *id == machine);
        let counted = known.map_or(0, |at| self.counted.remove(at).1);
        self.counted.insert(0, (machine, counted.max(used.cpu_ms)));
        self.counted.truncate(MACHINES_KEPT);
        self.peaks = Peaks {
            cpu_ms: self.peaks.cpu_ms + used.cpu_ms.saturating_sub(counted),
            memory_bytes: self.peaks.memory_bytes.max(used.memory_bytes),
            disk_bytes: self.peaks.disk_bytes.max(used.disk_bytes),
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cpu_time_adds_up_across_machines_and_a_late_reading_counts_once() {
        let (mut meter, first, second) = (Meter::default(), Id::generate(), Id::generate());
        for (machine, cpu_ms, memory_bytes, disk_bytes) in
            [(first, 10, 5, 1), (first, 30, 9, 2), (second, 7, 3, 8), (first, 20, 0, 0)]
        {
            meter.take(machine, Peaks { cpu_ms, memory_bytes, disk_bytes });
        }
        assert_eq!(meter.peaks, Peaks { cpu_ms: 37, memory_bytes: 9, disk_bytes: 8 });
    }
}
