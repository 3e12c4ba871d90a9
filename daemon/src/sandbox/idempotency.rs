//! Makes a creating request safe to repeat.
//!
//! A key is bound to the ids of what its request will make before anything is made. A repeat gets
//! the same ids, and makes only what does not exist yet. So a crash at any point doubles nothing.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use futures::future::OptionFuture;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::{Caller, Error, Result, Service};
use crate::cluster::{Cluster, Held};
use crate::id::Id;
use crate::limits;

/// Counting a tenant's keys is too slow for every request.
const TRIM_EVERY: u32 = 1024;

pub struct Idempotency {
    pub key: String,
    /// A digest of the request.
    pub fingerprint: String,
}

type Name = (String, String);

#[derive(Clone, Default)]
pub struct InFlight(Arc<Mutex<HashMap<Name, CancellationToken>>>);

/// The ids for a request to use. Repeats of it wait until this is dropped.
pub struct Reserved {
    pub ids: Vec<Id>,
    /// An earlier request had these ids, so some of the things may exist.
    pub repeated: bool,
    _turn: Option<Exclusive>,
}

pub struct Turn(InFlight, Name);

/// A turn that no node has meanwhile.
pub struct Exclusive {
    _everywhere: Option<Held>,
    _here: Turn,
}

impl Service {
    pub async fn reserve(
        &self,
        caller: &Caller,
        once: Option<Idempotency>,
        count: usize,
    ) -> Result<Reserved> {
        let reserved = self.reserve_among(self.cluster.as_deref(), caller, once, count).await?;
        if reserved.repeated {
            self.catch_up().await?;
        }
        Ok(reserved)
    }

    /// For a request about one sandbox, whose repeats all come to that sandbox's node.
    pub(super) async fn reserve_here(
        &self,
        caller: &Caller,
        once: Option<Idempotency>,
        count: usize,
    ) -> Result<Reserved> {
        self.reserve_among(None, caller, once, count).await
    }

    async fn reserve_among(
        &self,
        cluster: Option<&Cluster>,
        caller: &Caller,
        once: Option<Idempotency>,
        count: usize,
    ) -> Result<Reserved> {
        let fresh: Vec<_> = (0..count).map(|_| Id::generate()).collect();
        let Some(Idempotency { key, fingerprint }) = once else {
            return Ok(Reserved { ids: fresh, repeated: false, _turn: None });
        };
        // Keyed, since the request may hold a secret that could be guessed from a plain digest.
        let fingerprint = hex::encode(self.vault.derive(&format!("request {fingerprint}")));
        let here = self.in_flight.turn((caller.tenant.clone(), key.clone())).await;
        let turn = widen(here, cluster, format!("request {} {key}", caller.tenant)).await?;
        let sent = self.tenants.get(&caller.tenant)?.reservations.fetch_add(1, Ordering::Relaxed);
        if sent % TRIM_EVERY == TRIM_EVERY - 1 {
            self.store.trim_idempotency_keys(&caller.tenant, limits::IDEMPOTENCY_KEYS).await?;
        }
        let (first, ids) =
            self.store.reserve_ids(&caller.tenant, &key, &fingerprint, &fresh).await?;
        if first != fingerprint {
            return Err(Error::IdempotencyConflict);
        }
        Ok(Reserved { repeated: ids != fresh, ids, _turn: Some(turn) })
    }

    /// Waits until no other change to this kind of the tenant's objects is under way.
    pub async fn turn_for(&self, kind: &str, tenant: &str) -> Turn {
        // No idempotency key holds a NUL.
        self.in_flight.turn((tenant.into(), format!("\0{kind}"))).await
    }

    /// The same on all nodes. This one has then taken up what the others changed in their turns.
    pub async fn exclusive(&self, kind: &str, tenant: &str) -> anyhow::Result<Exclusive> {
        let here = self.turn_for(kind, tenant).await;
        let turn = widen(here, self.cluster.as_deref(), format!("{kind} {tenant}")).await?;
        self.catch_up().await.map(|()| turn)
    }
}

async fn widen(here: Turn, cluster: Option<&Cluster>, name: String) -> anyhow::Result<Exclusive> {
    let everywhere = OptionFuture::from(cluster.map(|cluster| cluster.turn(&name))).await;
    Ok(Exclusive { _everywhere: everywhere.transpose()?, _here: here })
}

impl InFlight {
    async fn turn(&self, name: Name) -> Turn {
        loop {
            let earlier = {
                let mut turns = self.0.lock();
                let Some(earlier) = turns.get(&name) else {
                    turns.insert(name.clone(), CancellationToken::new());
                    return Turn(self.clone(), name);
                };
                earlier.clone()
            };
            earlier.cancelled().await;
        }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        if let Some(done) = self.0.0.lock().remove(&self.1) {
            done.cancel();
        }
    }
}
