//! Packets go only to a resolver and servers that each test starts on loopback. Any other address is
//! put to the pure functions alone.

mod addresses;
mod connections;
mod lookups;
mod record;
mod requests;
pub(super) mod rig;
