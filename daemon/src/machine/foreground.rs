//! Lets background work, such as refilling the pool, give way to requests.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;

/// A client's next request usually follows within this time.
const LULL: Duration = Duration::from_millis(40);
const LONGEST_DEFERRAL: Duration = Duration::from_secs(2);

pub struct Foreground {
    requests: Arc<watch::Sender<usize>>,
    /// With fewer requests than this under way, there are cores to spare.
    crowd: usize,
}

/// Marks a request as under way.
pub struct Busy(Arc<watch::Sender<usize>>);

impl Default for Foreground {
    fn default() -> Self {
        Self { requests: Arc::default(), crowd: (crate::host::cores() / 2).max(1) }
    }
}

impl Foreground {
    pub fn busy(&self) -> Busy {
        self.requests.send_modify(|count| *count += 1);
        Busy(self.requests.clone())
    }

    /// Waits for a moment in which background work delays nobody.
    pub async fn quiet(&self) {
        let mut requests = self.requests.subscribe();
        loop {
            requests.wait_for(|&count| count < self.crowd).await.ok();
            let crowded = requests.wait_for(|&count| count >= self.crowd);
            if tokio::time::timeout(LULL, crowded).await.is_err() {
                return;
            }
        }
    }

    /// As `quiet`, for work that may be put off but not starved.
    pub async fn lull(&self) {
        tokio::time::timeout(LONGEST_DEFERRAL, self.quiet()).await.ok();
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        self.0.send_modify(|count| *count -= 1);
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::Instant;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn background_work_waits_for_a_lull_but_not_for_ever() {
        let foreground = Foreground { requests: Arc::default(), crowd: 1 };
        let (busy, start) = (foreground.busy(), Instant::now());
        foreground.lull().await;
        assert_eq!(start.elapsed(), LONGEST_DEFERRAL);
        assert!(tokio::time::timeout(9 * LONGEST_DEFERRAL, foreground.quiet()).await.is_err());
        drop(busy);
        foreground.lull().await;
        assert_eq!(start.elapsed(), 10 * LONGEST_DEFERRAL + LULL);
    }
}
