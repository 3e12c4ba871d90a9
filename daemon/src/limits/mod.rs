//! The limits on what a client may ask for. `docs/limits.md` lists them, and a test holds it to that.

mod audit;
mod dockerfile;
mod e2b;
mod runs;
mod templates;
mod tenants;

pub use audit::*;
pub use dockerfile::*;
pub use e2b::*;
pub use runs::*;
pub use templates::*;
pub use tenants::*;

/// On each listener.
pub const CONNECTIONS: usize = 8192;
pub const HANDSHAKE_SECONDS: u64 = 10;
/// Also how long an idle connection is kept. Above the 90 s for which many clients pool theirs.
pub const HEAD_SECONDS: u64 = 120;
/// Below the 65,534 at which hyper refuses a URL itself.
pub const URL_BYTES: usize = 60 * 1024;
pub const HEADERS: usize = 128;
/// All names and values together.
pub const HEADER_BYTES: usize = 64 * 1024;
pub const JSON_BODY_BYTES: usize = 4 << 20;
pub const JSON_BODY_SECONDS: u64 = 120;
pub const JSON_DEPTH: usize = 64;
pub const LABELS: usize = 64;
pub const LABEL_NAME_BYTES: usize = 128;
pub const LABEL_VALUE_BYTES: usize = 1024;
pub const LABEL_FILTERS: usize = 16;
/// Linux refuses a single argument or variable that is longer.
pub const ARGUMENT_BYTES: usize = 128 * 1024 - 1;
/// All of a command's arguments together, and likewise all of one request's variables.
pub const ARGUMENTS_BYTES: usize = 256 * 1024;
pub const PATH_BYTES: usize = 4095;
pub const USER_BYTES: usize = 256;
/// Ten years.
pub const SECONDS: u64 = 315_360_000;
pub const WAIT_SECONDS: u64 = 3600;
pub const RUNNING_PROCESSES: usize = 256;
pub const FORK_CHILDREN: usize = 100;
pub const NAME_BYTES: usize = 63;
pub const SOCKET_MESSAGE_BYTES: usize = 1 << 20;
/// Unused ones, for each tenant.
pub const TICKETS: usize = 1000;
pub const PAGE: u32 = 1000;
pub const IDEMPOTENCY_KEY_BYTES: usize = 255;
/// What a buffered `exec` keeps of each stream.
pub const BUFFERED_OUTPUT_BYTES: usize = 1 << 20;
/// For each tenant.
pub const SECRETS: usize = 1000;
/// For each tenant.
pub const STORED_POLICIES: usize = 1000;
pub const SECRETS_PER_POLICY: usize = 64;
/// In each of `writable` and `hidden`.
pub const RULE_PATHS: usize = 256;
/// For each sandbox and each type of subject.
pub const PENDING_APPROVALS: usize = 64;
/// For each sandbox and each type of subject.
pub const APPROVALS_PER_MINUTE: u32 = 600;
/// For each sandbox.
pub const LASTING_ANSWERS: usize = 10_000;
/// For each sandbox and each state, beside lasting answers.
pub const KEPT_APPROVALS: i64 = 1000;
/// What an approver is shown, as JSON.
pub const SUBJECT_BYTES: usize = 256 * 1024;
/// An answer's comment, and a proposal's reason.
pub const COMMENT_BYTES: usize = 4096;
/// For each tenant, at one time.
pub const UPLOADS: usize = 256;
/// All of a tenant's uploads together.
pub const UPLOAD_BYTES: u64 = 32 << 30;
/// Those that the proxy adds for one sandbox.
pub const ADDED_HEADERS: usize = 200;
