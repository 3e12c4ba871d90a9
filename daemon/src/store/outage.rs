//! Tells a database that is away for now from one that refuses a statement.

use std::time::Duration;

use anyhow::Result;
use tokio::time::{Instant, sleep};

/// The pool waits for a server that refuses connections, but not for one that cannot be found.
const PATIENCE: Duration = Duration::from_secs(15);
const PAUSE: Duration = Duration::from_millis(250);

fn cause(error: &anyhow::Error) -> Option<&sqlx::Error> {
    error.chain().find_map(|cause| cause.downcast_ref())
}

/// PostgreSQL's SQLSTATE. SQLite's codes are shorter.
fn state(error: &sqlx::Error) -> String {
    let code = error.as_database_error().and_then(|error| error.code());
    code.filter(|code| code.len() == 5).unwrap_or_default().into_owned()
}

pub fn is_outage(error: &anyhow::Error) -> bool {
    // A broken connection, a deadlock, a standby, a session that timed out, too many connections,
    // a server that is starting or stopping, and a lease that has passed on.
    const STATES: [&str; 7] = ["08", "40", "25006", "25P03", "53300", "57P", "BW001"];
    cause(error).is_some_and(|error| match error {
        sqlx::Error::Io(_) | sqlx::Error::Tls(_) | sqlx::Error::PoolTimedOut => true,
        other => STATES.iter().any(|listed| state(other).starts_with(listed)),
    })
}

/// PostgreSQL's text cannot hold a NUL, not even in a search.
pub fn is_about_a_nul(error: &anyhow::Error) -> bool {
    cause(error).is_some_and(|error| state(error) == "22021")
}

/// For a write that is safe to repeat. One that a broken connection cut short may have landed, and
/// only repeating it tells.
pub(super) async fn surely<T, F: Future<Output = Result<T>>>(write: impl Fn() -> F) -> Result<T> {
    let deadline = Instant::now() + PATIENCE;
    let mut is_first = true;
    loop {
        match write().await {
            Err(error)
                if is_outage(&error)
                    && (is_first || Instant::now() < deadline)
                    && !matches!(cause(&error), Some(sqlx::Error::PoolTimedOut)) =>
            {
                sleep(PAUSE).await
            }
            outcome => return outcome,
        }
        is_first = false;
    }
}
