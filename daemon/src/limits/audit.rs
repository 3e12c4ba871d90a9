//! The limits on the audit log.

/// Entries that wait to be stored, for each tenant. Later ones are counted in a gap.
pub const AUDIT_QUEUE_PER_TENANT: usize = 10_000;
/// The same, for all tenants together.
pub const AUDIT_QUEUE: usize = 50_000;
/// Refusals of one kind and key that get an entry each. The rest of that minute's share one.
pub const AUDIT_REPEATS_PER_MINUTE: u64 = 30;
/// Each text in an entry's detail.
pub const AUDIT_TEXT_BYTES: usize = 1024;
/// Follows and exports at one time, for each tenant.
pub const AUDIT_STREAMS: usize = 32;
pub const AUDIT_TYPE_FILTERS: usize = 16;
pub const WEBHOOKS: usize = 64;
