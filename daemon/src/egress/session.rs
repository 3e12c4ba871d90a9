//! The egress state of one sandbox, which outlives its machines.

use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use blastwall_protocol::rest::{BlockedProtocol, BlockedReason};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::blocked::{BlockedWatch, Watchers};
use super::http::Allowance;
use super::leaves::Leaves;
use super::ledger::{Breach, Ledger};
use super::name::{Host, Name};
use super::pace::Budget;
use super::permit::Denial;
use super::policy::{Layers, Lookup, Refusal};
use super::secret::Keyring;
use super::synthetic::Names;
use super::{Egress, Overseer};

pub struct Session {
    pub(super) egress: Arc<Egress>,
    pub(super) tenant: String,
    pub(super) ledger: Mutex<Ledger>,
    /// Tells what is held that the policy has changed.
    pub(super) changed: Notify,
    pub(super) overseer: Arc<dyn Overseer>,
    pub(super) watchers: Watchers,
    pub(super) leaves: Leaves,
    pub(super) allowance: Allowance,
    /// From the guest and to it, if its rate is limited.
    pub(super) budgets: OnceLock<[Arc<Budget>; 2]>,
    names: Mutex<Names>,
    moved: AtomicU64,
    suspended: AtomicBool,
}

impl Session {
    pub(super) fn new(
        egress: Arc<Egress>,
        tenant: &str,
        layers: Layers,
        names: Names,
        overseer: Arc<dyn Overseer>,
    ) -> Session {
        Session {
            egress,
            tenant: tenant.to_owned(),
            ledger: Mutex::new(Ledger::new(layers)),
            changed: Notify::new(),
            overseer,
            watchers: Watchers::default(),
            leaves: Leaves::default(),
            allowance: Allowance::default(),
            budgets: OnceLock::new(),
            names: Mutex::new(names),
            moved: AtomicU64::new(0),
            suspended: AtomicBool::new(false),
        }
    }

    /// Replaces the policy. Connections that carry what it forbids are cut before this returns.
    pub async fn set_layers(&self, layers: Layers) {
        for gone in self.switch_layers(layers) {
            gone.cancelled().await;
        }
    }

    /// As `set_layers`, without the wait. Each token tells when one of those connections is gone.
    pub fn switch_layers(&self, layers: Layers) -> Vec<CancellationToken> {
        let closing = self.amend(None, |ledger| ledger.layers = layers);
        self.changed.notify_waiters();
        closing
    }

    /// Holds from the next request on, also on connections that are open. Those that pass unread to
    /// a host which a secret is now bound to are cut, so that their clients connect anew.
    pub fn set_secrets(&self, keyring: Arc<Keyring>) {
        self.amend(None, |ledger| ledger.keyring = keyring);
    }

    /// While set, nothing new is let through. It takes no lock, so an overseer may call it.
    pub fn suspend(&self, suspended: bool) {
        self.suspended.store(suspended, Ordering::SeqCst);
        self.changed.notify_waiters();
    }

    pub(super) fn check_suspension(&self) -> Result<(), Denial> {
        let suspended = self.suspended.load(Ordering::SeqCst);
        if suspended {
            Err(Denial::because(BlockedReason::Suspended, "the sandbox is being stopped"))
        } else if self.egress.fenced.load(Ordering::SeqCst) {
            Err(Denial::because(BlockedReason::Suspended, "its node is cut off from its cluster"))
        } else {
            Ok(())
        }
    }

    /// Changes the ledger and cuts what no longer stands, among all connections or `only` one. Each
    /// token tells when one of those is gone.
    pub(super) fn amend(
        &self,
        only: Option<u64>,
        change: impl FnOnce(&mut Ledger),
    ) -> Vec<CancellationToken> {
        let (mut breaches, mut closing) = (Vec::new(), Vec::new());
        {
            let mut ledger = self.ledger.lock();
            change(&mut ledger);
            for (_, open) in
                ledger.open.iter().filter(|(id, _)| only.is_none_or(|only| only == **id))
            {
                if open.cut.is_cancelled() {
                    closing.push(open.gone.clone());
                } else if let Some(breach) = ledger.breach(&self.egress.operator, open) {
                    breaches.push((open.host.clone(), open.port, breach, open.cut.clone()));
                    closing.push(open.gone.clone());
                }
            }
        }
        for (host, port, breach, cut) in breaches {
            match breach {
                Breach::Connection(refusal) => {
                    self.refuse(&host, Some(port), BlockedProtocol::Tcp, refusal);
                }
                Breach::Request(request, refusal) => self.refuse_request(request, refusal),
                Breach::Unseen => {}
            }
            cut.cancel();
        }
        closing
    }

    /// The names that have addresses, in address order.
    pub fn names(&self) -> Vec<String> {
        self.names.lock().list()
    }

    /// Takes over the addresses that a snapshot's guest knows. On failure nothing changes.
    pub fn replace_names(&self, names: &[String]) -> io::Result<()> {
        self.names.lock().replace(names)
    }

    pub fn watch_blocked(&self) -> BlockedWatch {
        self.watchers.watch()
    }

    /// Grows with any traffic, lookups included.
    pub fn bytes_moved(&self) -> u64 {
        self.moved.load(Ordering::Relaxed)
    }

    pub(super) fn count_bytes(&self, bytes: usize) {
        self.moved.fetch_add(bytes as u64, Ordering::Relaxed);
    }

    pub(super) fn keyring(&self) -> Arc<Keyring> {
        self.ledger.lock().keyring.clone()
    }

    pub(super) fn judge_lookup(&self, name: &Name) -> Result<Lookup, Refusal> {
        self.check_suspension().map_err(|denial| denial.refusal)?;
        self.ledger.lock().judge(&self.egress.operator).lookup(name)
    }

    /// Whether to tell the guest that `name` exists. Of a name that only the upstream proxy can
    /// resolve, nobody here knows better.
    pub(super) async fn exists(&self, name: &Name) -> io::Result<bool> {
        let Egress { parent, resolver, .. } = &*self.egress;
        if parent.as_ref().is_some_and(|parent| parent.resolves(name, None)) {
            return Ok(true);
        }
        Ok(!resolver.resolve(name).await?.is_empty())
    }

    pub(super) fn address_of(&self, name: &Name) -> io::Result<Option<Ipv4Addr>> {
        self.names.lock().address_of(name)
    }

    /// What the guest meant by dialling `address`.
    pub(super) fn host_at(&self, address: IpAddr) -> Host {
        match address.to_canonical() {
            IpAddr::V4(ours) if let Some(name) = self.names.lock().name_at(ours) => {
                Host::Name(name)
            }
            other => Host::Literal(other),
        }
    }
}
