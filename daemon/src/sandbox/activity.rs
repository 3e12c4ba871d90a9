//! Whether anyone is using a sandbox.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::Instant;

#[derive(Clone)]
pub struct Activity(Arc<watch::Sender<Counts>>);

struct Counts {
    holds: usize,
    transfers: usize,
    last_use: Instant,
}

/// Keeps the sandbox from being idle.
pub struct Hold {
    activity: Activity,
    transfer: bool,
}

impl Default for Activity {
    fn default() -> Self {
        Self(Arc::new(watch::Sender::new(Counts {
            holds: 0,
            transfers: 0,
            last_use: Instant::now(),
        })))
    }
}

impl Activity {
    /// For a request that carries on across a pause.
    pub fn hold(&self) -> Hold {
        self.begin(false)
    }

    /// For a request that a pause would cut, and so waits for.
    pub fn transfer(&self) -> Hold {
        self.begin(true)
    }

    fn begin(&self, transfer: bool) -> Hold {
        self.0.send_modify(|counts| {
            counts.holds += 1;
            counts.transfers += usize::from(transfer);
        });
        Hold { activity: self.clone(), transfer }
    }

    pub fn touch(&self) {
        self.0.send_modify(|counts| counts.last_use = Instant::now());
    }

    pub fn is_held(&self) -> bool {
        self.0.borrow().holds > 0
    }

    pub fn idle_for(&self) -> Duration {
        let counts = self.0.borrow();
        if counts.holds > 0 { Duration::ZERO } else { counts.last_use.elapsed() }
    }

    pub async fn transfers_done(&self) {
        self.0.subscribe().wait_for(|counts| counts.transfers == 0).await.ok();
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.activity.0.send_modify(|counts| {
            counts.holds -= 1;
            counts.transfers -= usize::from(self.transfer);
            counts.last_use = Instant::now();
        });
    }
}
