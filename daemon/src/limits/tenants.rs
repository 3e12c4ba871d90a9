//! What keeps one tenant from crowding out the others.

/// Requests and streams that a tenant has open, unless its quota says otherwise. It may have as
/// many connections to its guests' ports, previews included.
pub const OPEN_REQUESTS: u64 = 1024;
/// A tenant's creates, forks and resumes that wait for quota or room. At most half the host's queue.
pub const TENANT_QUEUE: u32 = 128;
/// A tenant's keys. One counts once more for each KiB of its policies and secrets' names.
pub const KEYS: usize = 50_000;
/// The policies that a key is bound to, its makers' included.
pub const KEY_POLICIES: usize = 8;
/// Those policies together, as JSON.
pub const KEY_POLICY_BYTES: usize = 256 * 1024;
/// A tenant's remembered `Idempotency-Key`s. Past it, the oldest are forgotten early.
pub const IDEMPOTENCY_KEYS: i64 = 250_000;
/// The output kept of a sandbox's exited processes, and likewise of its running ones.
pub const SANDBOX_OUTPUT_BYTES: u64 = 1 << 30;
