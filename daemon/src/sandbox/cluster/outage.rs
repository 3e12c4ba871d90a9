//! Carries the work of runs and builds, which no client will repeat, through an outage.

use std::time::Duration;

use crate::machine::back_off;
use crate::sandbox::{Error, Result, Service};

const LONGEST_PAUSE: Duration = Duration::from_secs(4);

impl Service {
    /// Repeats `attempt` for as long as the database or the bucket is away, and this daemon is not.
    pub async fn outlast<T, E: Into<Error>, F: Future<Output = Result<T, E>>>(
        &self,
        attempt: impl Fn() -> F,
    ) -> Result<T> {
        let mut pause = Duration::ZERO;
        loop {
            match attempt().await.map_err(E::into) {
                Err(error) if error.is_outage() && self.cluster.is_some() => {
                    pause = back_off(pause).min(LONGEST_PAUSE)
                }
                outcome => return outcome,
            }
            self.closing
                .run_until_cancelled(tokio::time::sleep(pause))
                .await
                .ok_or(Error::ShuttingDown)?;
        }
    }
}
