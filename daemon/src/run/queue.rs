//! Whose turn it is. A free place goes to the tenant that has the fewest, then to the one that was
//! served longest ago, and within a tenant to its oldest run.

use std::collections::{BTreeMap, HashMap};

use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::id::Id;

pub struct Queue {
    places: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    tenants: HashMap<String, Tenant>,
    turns: u64,
}

#[derive(Default)]
struct Tenant {
    waiting: BTreeMap<Id, oneshot::Sender<()>>,
    /// Each with whether it is parked.
    admitted: HashMap<Id, bool>,
    last_turn: u64,
}

impl Queue {
    pub fn new(places: usize) -> Self {
        Self { places, state: Mutex::default() }
    }

    /// The answer comes with its turn, which for a run that had `started` before is now.
    pub fn join(&self, tenant: &str, id: Id, started: bool) -> oneshot::Receiver<()> {
        let (call, turn) = oneshot::channel();
        self.change(tenant, |tenant| {
            if started {
                tenant.admitted.insert(id, false);
                call.send(()).ok();
            } else {
                tenant.waiting.insert(id, call);
            }
        });
        turn
    }

    /// A run that waits for its tenant's quota lends its place to other tenants.
    pub fn park(&self, tenant: &str, id: Id, parked: bool) {
        self.change(tenant, |tenant| {
            tenant.admitted.entry(id).and_modify(|flag| *flag = parked);
        });
    }

    /// Below 0, so many wait.
    pub fn free_places(&self) -> i64 {
        let taken = |it: &Tenant| {
            it.waiting.len() + it.admitted.values().filter(|parked| !**parked).count()
        };
        self.places as i64 - self.state.lock().tenants.values().map(taken).sum::<usize>() as i64
    }

    pub fn leave(&self, tenant: &str, id: Id) {
        self.change(tenant, |tenant| {
            tenant.waiting.remove(&id);
            tenant.admitted.remove(&id);
        });
    }

    fn change(&self, tenant: &str, change: impl FnOnce(&mut Tenant)) {
        let State { tenants, turns } = &mut *self.state.lock();
        change(tenants.entry(tenant.into()).or_default());
        tenants.retain(|_, tenant| !tenant.waiting.is_empty() || !tenant.admitted.is_empty());
        let all = tenants.values().flat_map(|tenant| tenant.admitted.values());
        for _ in all.filter(|parked| !**parked).count()..self.places {
            let next = tenants
                .values_mut()
                .filter(|tenant| !tenant.waiting.is_empty() && tenant.admitted.len() < self.places)
                .min_by_key(|it| {
                    (it.admitted.len(), it.last_turn, it.waiting.keys().next().copied())
                });
            let Some(tenant) = next else { return };
            let Some((id, call)) = tenant.waiting.pop_first() else { return };
            *turns += 1;
            tenant.last_turn = *turns;
            tenant.admitted.insert(id, false);
            call.send(()).ok();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tenants_take_turns_however_much_one_has_queued() {
        let queue = Queue::new(1);
        let join = |(number, tenant)| {
            let id = Id::generate();
            (number, tenant, id, queue.join(tenant, id, false))
        };
        let mut left: Vec<_> =
            ["a", "a", "a", "b", "b"].into_iter().enumerate().map(join).collect();
        let mut order = Vec::new();
        while !left.is_empty() {
            let admitted: Vec<_> = left.extract_if(.., |run| run.3.try_recv().is_ok()).collect();
            let [(number, tenant, id, _)] = admitted[..] else { panic!("not one at a time") };
            order.push(number);
            queue.leave(tenant, id);
        }
        assert_eq!(order, [0, 3, 1, 4, 2]);
    }

    #[test]
    fn a_parked_run_lets_in_other_tenants_only() {
        let (queue, first) = (Queue::new(1), Id::generate());
        queue.join("a", first, true).try_recv().unwrap();
        let [mut own, mut other] = ["a", "b"].map(|name| queue.join(name, Id::generate(), false));
        assert!(other.try_recv().is_err());
        queue.park("a", first, true);
        assert!(own.try_recv().is_err() && other.try_recv().is_ok());
    }
}
