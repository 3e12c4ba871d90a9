//! A sandbox's deadline, whose clock stands still while it is paused.

use std::time::Duration;

use chrono::{DateTime, TimeDelta, Utc};

use crate::store::Deadline;

impl Deadline {
    pub(super) fn after(ttl_seconds: Option<u64>) -> Self {
        ttl_seconds.map_or(Self::Never, |ttl| Self::At(Utc::now() + TimeDelta::seconds(ttl as i64)))
    }

    /// A sandbox that is paused as it expires gets its whole time again when it resumes.
    pub(super) fn stopped(self, ttl_seconds: Option<u64>, now: DateTime<Utc>) -> Self {
        let remaining_ms = match self {
            Self::Stopped { .. } => return self,
            Self::At(time) if time > now => Some((time - now).num_milliseconds()),
            Self::At(_) => ttl_seconds.map(|ttl| ttl as i64 * 1000),
            Self::Never => None,
        };
        Self::Stopped { since: now, remaining_ms }
    }

    pub(super) fn started(self, now: DateTime<Utc>) -> Self {
        match self {
            Self::Stopped { remaining_ms: Some(left), .. } => {
                Self::At(now + TimeDelta::milliseconds(left))
            }
            Self::Stopped { remaining_ms: None, .. } => Self::Never,
            Self::At(_) | Self::Never => self,
        }
    }

    /// Gives it this much time from now, or from when it resumes.
    pub(super) fn reset(self, ttl_seconds: Option<u64>) -> Self {
        match self {
            Self::Stopped { since, .. } => {
                Self::Stopped { since, remaining_ms: ttl_seconds.map(|ttl| ttl as i64 * 1000) }
            }
            Self::At(_) | Self::Never => Self::after(ttl_seconds),
        }
    }

    /// When the sandbox expires, given how long the operator keeps paused ones.
    pub(super) fn due(self, paused_seconds: Option<u64>) -> Option<DateTime<Utc>> {
        match self {
            Self::At(time) => Some(time),
            Self::Stopped { since, .. } => {
                paused_seconds.map(|kept| since + TimeDelta::seconds(kept as i64))
            }
            Self::Never => None,
        }
    }
}

pub(super) async fn reached(time: Option<DateTime<Utc>>) {
    let Some(time) = time else { return std::future::pending().await };
    // In steps, because the wall clock can jump, and a timer does not count a suspended host's time.
    while let Ok(left) = (time - Utc::now()).to_std() {
        tokio::time::sleep(left.min(Duration::from_secs(30))).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn time_spent_paused_does_not_count() {
        let at = |seconds| DateTime::UNIX_EPOCH + TimeDelta::seconds(seconds);
        let paused = Deadline::At(at(100)).stopped(Some(900), at(40));
        assert_eq!(paused.started(at(5000)), Deadline::At(at(5060)));
        assert_eq!(paused.reset(Some(7)).started(at(5000)), Deadline::At(at(5007)));
        assert_eq!((paused.due(None), paused.due(Some(10))), (None, Some(at(50))));

        let expired = Deadline::At(at(100)).stopped(Some(900), at(100));
        assert_eq!(expired.started(at(5000)), Deadline::At(at(5900)));
        assert_eq!(Deadline::Never.stopped(None, at(0)).started(at(9)), Deadline::Never);
    }
}
