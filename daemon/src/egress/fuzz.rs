//! The private parsers that `tests/fuzz` runs.

pub use super::dns::Request as DnsRequest;
pub use super::http::head::{check as check_head, check_strictly as check_head_strictly};
pub use super::opening::recognise;
