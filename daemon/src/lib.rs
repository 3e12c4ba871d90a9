//! The Blastwall daemon. `docs/architecture.md` describes how its parts fit together.
//!
//! This crate serves the `blastwall` binary and its benchmarks, and is no interface for others.

pub mod api;
mod audit;
pub mod backup;
mod bucket;
mod build;
mod cluster;
pub mod commands;
pub mod config;
pub mod doctor;
pub mod egress;
mod fault;
mod helper;
pub mod host;
pub mod id;
mod journal;
mod limits;
mod logbook;
pub mod machine;
mod metrics;
mod net;
mod pool;
mod run;
mod sandbox;
pub mod serve;
pub mod snapshot;
pub mod store;
mod sys;
mod telemetry;
mod template;
mod trust;
mod vault;
pub mod vmm;
mod webhook;

pub use pool::Demand;

/// The log target of messages that tell a waiting user what is taking time.
const PROGRESS: &str = "progress";
