//! What a machine has used, and whose fault it is that it stopped.

use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use blastwall_protocol::rest::{EndReason, Peaks, ViolationKind};

use super::{Halt, Machine, Machines};
use crate::helper::Fate;
use crate::id::Id;

/// A destroy waits for this, so a swamped helper costs a figure and not more time.
const PATIENCE: Duration = Duration::from_secs(2);

impl Machines {
    /// Since its VMM started. A figure that cannot be had is 0.
    pub async fn used_by(&self, machine: Id) -> Peaks {
        let disk_bytes = self.disk_of(machine).metadata().map_or(0, |disk| disk.blocks() * 512);
        match tokio::time::timeout(PATIENCE, self.helper.account(machine)).await {
            Ok(Ok(vmm)) => Peaks { cpu_ms: vmm.cpu_ms, memory_bytes: vmm.memory_bytes, disk_bytes },
            _ => Peaks { disk_bytes, ..Peaks::default() },
        }
    }
}

impl Machine {
    pub async fn private_bytes(&self) -> anyhow::Result<u64> {
        Ok(self.slot.jail.helper.account(self.id()).await?.private_bytes)
    }

    /// The VMM's exit status outranks the console, on which a guest can print anything.
    pub async fn assign_blame(&self, halt: Halt) -> Halt {
        match self.slot.jail.helper.account(self.id()).await.map(|vmm| vmm.fate) {
            Ok(Fate::BrokeSeccomp) => Halt {
                reason: EndReason::PolicyViolation,
                detail: "the VMM made a system call that its seccomp filter forbids".into(),
                violation: Some(ViolationKind::VmmSeccomp),
            },
            // A guest can reset itself without a word. The VMM then exits cleanly, which is no crash.
            Ok(Fate::ExitedCleanly) if halt.reason == EndReason::VmmCrashed => Halt {
                reason: EndReason::GuestShutdown,
                detail: "the guest reset its machine".into(),
                violation: None,
            },
            _ => halt,
        }
    }
}
