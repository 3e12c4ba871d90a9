//! Decides which builds run. A tenant waits for a turn of its own before it joins the common
//! queue, so its backlog never stands in front of another tenant's build.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::{AcquireError, OwnedSemaphorePermit, Semaphore};

use crate::config;

pub struct Queue {
    all: Arc<Semaphore>,
    per_tenant: usize,
    tenants: Mutex<HashMap<String, Weak<Semaphore>>>,
}

impl Queue {
    pub fn new(settings: &config::Templates) -> Self {
        Self {
            all: Arc::new(Semaphore::new(settings.concurrent_builds.into())),
            per_tenant: settings.concurrent_builds_per_tenant.into(),
            tenants: Mutex::default(),
        }
    }

    pub async fn turn(&self, tenant: &str) -> Result<[OwnedSemaphorePermit; 2], AcquireError> {
        let own = {
            let mut tenants = self.tenants.lock();
            tenants.retain(|_, turns| turns.strong_count() > 0);
            let own = tenants.get(tenant).and_then(Weak::upgrade);
            let own = own.unwrap_or_else(|| Arc::new(Semaphore::new(self.per_tenant)));
            tenants.insert(tenant.into(), Arc::downgrade(&own));
            own
        };
        Ok([own.acquire_owned().await?, self.all.clone().acquire_owned().await?])
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use futures::poll;

    use super::*;

    #[tokio::test]
    async fn one_tenants_backlog_does_not_hold_up_another() {
        let queue = Queue::new(&config::Templates {
            concurrent_builds: 2,
            concurrent_builds_per_tenant: 1,
            ..config::Templates::default()
        });
        let first = queue.turn("busy").await.unwrap();
        let mut second = pin!(queue.turn("busy"));
        assert!(poll!(&mut second).is_pending());
        let _other = queue.turn("other").await.unwrap();
        let mut third = pin!(queue.turn("third"));
        assert!(poll!(&mut third).is_pending());
        drop(first);
        assert!(poll!(&mut second).is_pending() && poll!(&mut third).is_ready());
    }
}
