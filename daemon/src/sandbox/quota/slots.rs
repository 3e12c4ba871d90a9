//! A count of what a tenant has open, under a limit that may change.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

#[derive(Default)]
pub struct Slots(Arc<AtomicU64>);

/// Counts until it is dropped.
pub struct Slot(Arc<AtomicU64>);

impl Slots {
    pub fn take(&self, most: u64) -> Option<Slot> {
        let one_more = |taken| (taken < most).then_some(taken + 1);
        self.0.fetch_update(Ordering::SeqCst, Ordering::SeqCst, one_more).ok()?;
        Some(Slot(self.0.clone()))
    }

    pub fn taken(&self) -> u64 {
        self.0.load(Ordering::SeqCst)
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::SeqCst);
    }
}
