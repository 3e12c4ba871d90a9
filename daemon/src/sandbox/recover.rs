//! Takes up what the last daemon left: adopts the sandboxes in the store, and removes all else.

use std::collections::HashSet;
use std::sync::Arc;

use blastwall_protocol::rest::{EndReason, State};

use super::owner::Owner;
use super::state::settle;
use super::{Service, process};
use crate::egress::Layer;
use crate::machine::Adopted;

impl Service {
    /// Returns once every sandbox can be found. Requests to one wait until its guest has answered.
    pub async fn recover(self: &Arc<Self>) -> anyhow::Result<()> {
        let (mut machines, mut owners) = (HashSet::new(), Vec::new());
        let manifests = self.store.manifests().await?;
        let mut builds: HashSet<_> =
            manifests.into_iter().map(|manifest| manifest.platform.vmm.digest).collect();
        for mut record in self.store.live_sandboxes().await? {
            let Some(origin) = record.origin.clone() else { continue };
            let layer = self.egress.compile(&record.settings.policy).unwrap_or_else(|error| {
                tracing::warn!(sandbox = %record.id, "its policy no longer holds, so its network is closed: {error}");
                Layer::closed()
            });
            let mut adopted = None;
            if let Some(machine) = &record.machine {
                machines.insert(machine.id);
                builds.insert(machine.vmm.digest.clone());
                adopted = self.machines.adopt(machine.id, &machine.vmm).await;
            }
            record.state = if record.machine.is_some() {
                State::Running
            } else {
                settle(State::Resuming, false)
            };
            let (owner, mailbox) =
                self.assemble(record, self.machines.blobs.hold(origin), layer)?;
            owners.push((owner, mailbox, adopted));
        }
        self.machines.sweep(&machines, builds).await?;
        for (mut owner, mailbox, adopted) in owners {
            process::take_up(self, &owner.sandbox).await?;
            self.enrol(&owner.sandbox);
            let record = owner.record();
            let room =
                record.machine.as_ref().map(|_| self.capacity.occupy(record.shape.memory_mib));
            tokio::spawn(async move {
                if let Some(room) = room {
                    owner.take_up(adopted, room).await;
                }
                owner.run(mailbox).await;
            });
        }
        Ok(())
    }
}

impl Owner {
    async fn take_up(&mut self, adopted: Option<Adopted>, room: crate::pool::Room) {
        let Some(adopted) = adopted else {
            let machine = self.record().machine;
            self.end_for(
                EndReason::VmmCrashed,
                Some("the VMM exited while no daemon was running".into()),
            )
            .await;
            if let Some(machine) = machine {
                self.service.machines.remove(machine.id).await.ok();
            }
            return;
        };
        match adopted.reconnect().await {
            Ok(machine) => self.install(machine, room),
            Err(error) => {
                self.end_for(EndReason::AgentUnresponsive, Some(format!("{error:#}"))).await
            }
        }
    }
}
