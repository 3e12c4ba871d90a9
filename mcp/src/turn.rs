//! Puts calls in order where they read and then change the same thing. Models call tools in
//! parallel, and over HTTP those calls share nothing but this process.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;

type Queue = tokio::sync::Mutex<()>;

static QUEUES: Mutex<BTreeMap<String, Weak<Queue>>> = Mutex::new(BTreeMap::new());

/// Waits until no earlier turn of this name is held.
pub async fn take(name: String) -> OwnedMutexGuard<()> {
    queue(name).lock_owned().await
}

fn queue(name: String) -> Arc<Queue> {
    let mut queues = QUEUES.lock();
    queues.retain(|_, queue| queue.strong_count() > 0);
    let queue = queues.get(&name).and_then(Weak::upgrade).unwrap_or_default();
    queues.insert(name, Arc::downgrade(&queue));
    queue
}
