//! Caps a listener's connections. A new one is always taken, and whoever holds the most makes room.
//!
//! A connection belongs to its peer's address until it shows a key, and then to that key's tenant.
//! It is busy only inside a request that was let in, so a slow handshake or head counts as idle.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::Body;
use axum::extract::Request;
use axum::http::StatusCode;
use axum::middleware::Next;
use axum::response::Response;
use http_body_util::BodyExt;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::sandbox::Caller;

/// Idle connections keep this share, so that a new one has time to send its request.
const IDLE_SHARE: usize = 8;
/// Idle ones go this share at a time, so that a flood does not cost a search for each.
const BATCH_SHARE: usize = 64;
const WARNING_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Holder {
    Peer(IpAddr),
    Tenant(String),
}

struct Entry {
    holder: Holder,
    requests: u32,
    /// When it was accepted, or its last request began or ended.
    since: u64,
    shed: CancellationToken,
}

#[derive(Default)]
struct Table {
    entries: HashMap<u64, Entry>,
    clock: u64,
    warned: Option<Instant>,
}

pub struct Connections {
    most: usize,
    table: Mutex<Table>,
}

/// A connection's place, which is given up with the last clone.
#[derive(Clone)]
pub struct Seat(Arc<Place>);

struct Place {
    connections: Arc<Connections>,
    id: u64,
    peer: SocketAddr,
    shed: CancellationToken,
}

/// A request, from its head to the end of its answer.
struct Busy(Seat);

impl Connections {
    pub fn new(most: usize) -> Arc<Self> {
        Arc::new(Self { most, table: Mutex::default() })
    }

    pub fn admit(self: &Arc<Self>, peer: SocketAddr) -> Seat {
        let holder = Holder::Peer(match peer.ip().to_canonical() {
            // One host commonly has a whole /64.
            IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
            address => address,
        });
        let mut table = self.table.lock();
        if table.entries.len() >= self.most {
            table.make_room(self.most);
        }
        table.clock += 1;
        let (id, shed) = (table.clock, CancellationToken::new());
        table.entries.insert(id, Entry { holder, requests: 0, since: id, shed: shed.clone() });
        Seat(Arc::new(Place { connections: self.clone(), id, peer, shed }))
    }
}

impl Table {
    fn make_room(&mut self, most: usize) {
        let (idle, busy): (Vec<_>, Vec<_>) =
            self.entries.iter().partition(|(_, entry)| entry.requests == 0);
        let (mut candidates, count) = match idle.len() > most / IDLE_SHARE {
            true => (idle, most.div_ceil(BATCH_SHARE)),
            false => (busy, 1),
        };
        let mut held = HashMap::<_, usize>::new();
        for (_, entry) in &candidates {
            *held.entry(entry.holder.clone()).or_default() += 1;
        }
        candidates.sort_by_cached_key(|(_, entry)| (Reverse(held[&entry.holder]), entry.since));
        let chosen: Vec<u64> = candidates.iter().take(count).map(|(id, _)| **id).collect();
        for entry in chosen.iter().filter_map(|id| self.entries.remove(id)) {
            entry.shed.cancel();
            if self.warned.is_none_or(|at| at.elapsed() >= WARNING_INTERVAL) {
                self.warned = Some(Instant::now());
                let holder = entry.holder;
                tracing::warn!(
                    ?holder,
                    "a listener has its limit of {most} connections; closing some"
                );
            }
        }
    }
}

impl Seat {
    pub fn peer(&self) -> SocketAddr {
        self.0.peer
    }

    /// Cancelled when the connection must close.
    pub fn shed(&self) -> CancellationToken {
        self.0.shed.clone()
    }

    fn begin(&self, tenant: Option<&str>) {
        self.update(|entry| {
            entry.requests += 1;
            if let Some(tenant) = tenant {
                entry.holder = Holder::Tenant(tenant.into());
            }
        });
    }

    fn update(&self, change: impl FnOnce(&mut Entry)) {
        let table = &mut *self.0.connections.table.lock();
        if let Some(entry) = table.entries.get_mut(&self.0.id) {
            table.clock += 1;
            entry.since = table.clock;
            change(entry);
        }
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.connections.table.lock().entries.remove(&self.id);
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        self.0.update(|entry| entry.requests -= 1);
    }
}

/// Counts the connection as busy until the answer's body has ended.
pub async fn occupy(request: Request, next: Next) -> Response {
    let Some(seat) = request.extensions().get::<Seat>().cloned() else {
        return next.run(request).await;
    };
    seat.begin(request.extensions().get::<Caller>().map(|caller| caller.tenant.as_str()));
    let busy = Busy(seat);
    let response = next.run(request).await;
    if response.status() == StatusCode::SWITCHING_PROTOCOLS {
        // A WebSocket is a request that never ends.
        busy.0.begin(None);
    }
    // Unlike the other adapters, this one keeps the body's known length.
    response.map(|body| {
        Body::new(body.map_err(move |error| {
            let _until_the_body_is_dropped = &busy;
            error
        }))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const MOST: usize = 64;

    fn open(connections: &Arc<Connections>, count: usize, tenant: Option<&str>) -> Vec<Seat> {
        let one = |_| {
            let seat = connections.admit(([127, 0, 0, 1], 1).into());
            if tenant.is_some() {
                seat.begin(tenant);
            }
            seat
        };
        (0..count).map(one).collect()
    }

    fn kept(seats: &[Seat]) -> usize {
        seats.iter().filter(|seat| !seat.shed().is_cancelled()).count()
    }

    #[test]
    fn silent_connections_displace_only_each_other() {
        let connections = Connections::new(MOST);
        let streams = open(&connections, 40, Some("a"));
        let pooled = open(&connections, 2, Some("b"));
        pooled.iter().for_each(|seat| drop(Busy(seat.clone())));
        let elsewhere = [connections.admit(([127, 0, 0, 2], 1).into())];
        let flood = open(&connections, 1000, None);
        assert_eq!([kept(&streams), kept(&pooled), kept(&elsewhere)], [40, 2, 1]);
        assert_eq!((kept(&flood), kept(&flood[979..])), (21, 21));
    }

    #[test]
    fn a_tenant_that_fills_the_listener_loses_its_own_and_leaves_room_for_newcomers() {
        let connections = Connections::new(MOST);
        let (modest, newcomer) = (open(&connections, 5, Some("b")), open(&connections, 1, None));
        let flood = open(&connections, 1000, Some("a"));
        assert_eq!([kept(&modest), kept(&newcomer), kept(&flood)], [5, 1, MOST - 6]);
        drop((modest, newcomer, flood));
        assert!(connections.table.lock().entries.is_empty());
    }
}
