//! Packets go only to a resolver and servers that each test starts on loopback. Any other address is
//! put to the pure functions alone.

mod addresses;
mod bodies;
mod connections;
mod events;
mod holds;
mod lookups;
mod overseer;
mod parent;
mod record;
mod requests;
pub(super) mod rig;
mod secrets;
mod seen;
mod tightening;
mod tls;
mod web;
