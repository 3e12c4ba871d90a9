//! Templates and their builds.

/// For each tenant, with those that are being built.
pub const TEMPLATES: usize = 1000;
/// For each tenant, queued or under way.
pub const PENDING_BUILDS: usize = 32;
/// The records and logs of failed and replaced templates that each tenant keeps.
pub const ENDED_BUILDS: usize = 100;
/// Past this, a build's log takes no more output of commands.
pub const BUILD_LOG_BYTES: u64 = 8 << 20;
pub const REGISTRY_LOGINS: usize = 32;
pub const READY_SECONDS: u64 = 3600;
