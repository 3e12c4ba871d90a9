//! Sandboxes: an owner, a policy, a deadline and a record, on a succession of machines.
//!
//! Every front end goes through [`Service`], which alone decides who may touch what. One task owns
//! each sandbox and makes all changes to it, so a client that leaves never cuts one short.

mod activity;
mod approval;
mod caller;
mod certificates;
pub mod check;
mod cluster;
mod create;
mod deadline;
mod error;
mod export;
mod files;
mod fork;
mod handle;
mod history;
mod idempotency;
mod keys;
mod notes;
mod origin;
mod oversee;
mod owner;
mod pause;
mod policy;
mod ports;
mod pressure;
pub mod process;
mod quota;
mod rates;
mod recover;
mod requests;
mod revive;
mod secrets;
mod service;
mod snapshots;
mod state;
mod tenants;
mod upkeep;
mod uploads;
pub mod view;
mod violation;
mod watch;
mod watchdog;

pub use activity::Hold;
pub use caller::{Caller, Scope};
pub use check::excerpt;
pub use create::Extras;
pub use error::{Error, Result};
pub use files::{Download, FileTarget};
pub use idempotency::Idempotency;
pub use notes::Notes;
pub use ports::Tunnel;
pub use quota::Slot;
pub use secrets::{Header, SecretsClaim};
pub use service::{Parts, Service};
pub use uploads::Uploads;
pub use watch::Watch;
