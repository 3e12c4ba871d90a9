//! The agent: `/init` of the initramfs, and PID 1 for as long as the guest lives.

pub mod account;
pub mod dial;
pub mod failure;
pub mod files;
