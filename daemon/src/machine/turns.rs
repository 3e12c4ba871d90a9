//! Turns at starting a guest. A burst finishes sooner in order than with every guest starting at once.
//!
//! Each tenant has only as many requests in the host's line as can start at once. So however long
//! one tenant's burst is, another's request waits for no more than that many of it.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{AcquireError, OwnedSemaphorePermit, Semaphore, SemaphorePermit};

tokio::task_local! {
    static TENANT: String;
}

/// Counts the guests that `work` starts as the tenant's. All others, such as the pool's, share a lane.
pub fn for_tenant<F: Future>(tenant: String, work: F) -> impl Future<Output = F::Output> {
    TENANT.scope(tenant, work)
}

pub struct Turns {
    width: usize,
    host: Semaphore,
    lanes: Mutex<HashMap<Option<String>, Arc<Semaphore>>>,
}

impl Turns {
    pub fn new(width: usize) -> Self {
        Self { width, host: Semaphore::new(width), lanes: Mutex::default() }
    }

    pub async fn take(&self) -> Result<(OwnedSemaphorePermit, SemaphorePermit<'_>), AcquireError> {
        let lane = {
            let mut lanes = self.lanes.lock();
            lanes.retain(|_, lane| Arc::strong_count(lane) > 1);
            let lane = lanes.entry(TENANT.try_with(String::clone).ok());
            lane.or_insert_with(|| Arc::new(Semaphore::new(self.width))).clone()
        };
        Ok((lane.acquire_owned().await?, self.host.acquire().await?))
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use futures::future::join_all;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_start_does_not_wait_for_the_rest_of_another_tenants_burst() {
        let (turns, began) = (Turns::new(2), tokio::time::Instant::now());
        let start = async || {
            let _turn = turns.take().await.unwrap();
            tokio::time::sleep(Duration::from_secs(1)).await;
            began.elapsed().as_secs()
        };
        let starts = "aaaaaaab".chars().map(|tenant| for_tenant(tenant.into(), start()));
        assert_eq!(join_all(starts).await, [1, 1, 2, 3, 3, 4, 4, 2]);
    }
}
