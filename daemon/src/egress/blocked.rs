//! Refusals, collected for whoever is waiting on a command. Nothing is kept while nobody watches.

use std::sync::{Arc, Weak};

use blastwall_protocol::rest::Blocked;
use parking_lot::Mutex;

pub const MAX_DISTINCT: usize = 100;

type Collected = Mutex<Vec<Blocked>>;

/// Collects a sandbox's refusals until it is dropped.
pub struct BlockedWatch(Arc<Collected>);

impl BlockedWatch {
    /// What was refused since the last call, in order of first appearance.
    pub fn take(&self) -> Vec<Blocked> {
        std::mem::take(&mut self.0.lock())
    }
}

#[derive(Default)]
pub struct Watchers(Mutex<Vec<Weak<Collected>>>);

impl Watchers {
    pub fn watch(&self) -> BlockedWatch {
        let collected = Arc::default();
        let mut watchers = self.0.lock();
        watchers.retain(|watcher| watcher.strong_count() > 0);
        watchers.push(Arc::downgrade(&collected));
        BlockedWatch(collected)
    }

    pub fn record(&self, new: &Blocked) {
        let same = |old: &Blocked| {
            (&old.host, old.port, old.protocol, old.reason, &old.rule, &old.request)
                == (&new.host, new.port, new.protocol, new.reason, &new.rule, &new.request)
        };
        for collected in self.0.lock().iter().filter_map(Weak::upgrade) {
            let mut collected = collected.lock();
            match collected.iter().position(same) {
                Some(position) => collected[position].count += new.count,
                None if collected.len() < MAX_DISTINCT => collected.push(new.clone()),
                None => {}
            }
        }
    }
}
