//! The limits of E2B's API.

/// In one listing, with all its levels.
pub const LISTED_FILES: usize = 100_000;
/// In one upload.
pub const UPLOADED_FILES: usize = 10_000;
/// Polled ones, for each tenant.
pub const WATCHERS: usize = 1000;
/// How long one lasts without a poll.
pub const WATCHER_SECONDS: u64 = 3600;
/// For each sandbox: the keys whose signed URLs work.
pub const SIGNING_KEYS: usize = 8;
/// For each tenant: builds that were asked for in the last day.
pub const REQUESTED_BUILDS: usize = 1000;
/// In `allowOut` and `denyOut` together.
pub const NETWORK_ENTRIES: usize = 1000;
