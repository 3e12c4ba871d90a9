//! The private parsers that `tests/fuzz` runs.

pub use super::dns::Request as DnsRequest;
pub use super::opening::recognise;
