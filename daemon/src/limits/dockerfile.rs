//! Limits on Dockerfile builds. Those on the text and the context are in the reader.

/// Of one tenant's cached steps.
pub const CACHED_STEPS: usize = 200;
pub const CACHED_STEP_BYTES: u64 = 20 << 30;
pub const CACHED_STEP_IDLE_DAYS: i64 = 7;
/// How many entries a wildcard in `COPY --from` may look at.
pub const COPY_LISTED_ENTRIES: usize = 100_000;
