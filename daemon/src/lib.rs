//! The Blastwall daemon.

pub mod egress;
