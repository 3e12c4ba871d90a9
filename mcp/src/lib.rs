//! Blastwall's tools for the Model Context Protocol.
//!
//! Each tool is a few REST requests, made with the client's own key. So scopes, quotas, policy and
//! the audit log hold here because they hold there. The user chooses the sandbox, or what it is
//! made from; no argument of a tool names a sandbox, a template, a policy or an approval.

mod bounded;
mod checkpoints;
mod limits;
mod rest;
mod server;
mod tools;
mod turn;
mod workspace;

pub use rest::{ACCEPT, Body, Daemon, Failure, Request};
pub use server::Server;
pub use workspace::Place;
