//! The client commands. Each has its `Args`, and a `main` that returns the exit code.

pub mod cp;
pub mod create;
pub mod exec;
pub mod files;
pub mod fork;
pub mod forward;
pub mod inspect;
pub mod kill;
pub mod lifecycle;
pub mod logs;
pub mod ls;
pub mod preview;
pub mod ps;
pub mod rm;
pub mod run;
pub mod shell;
pub mod snapshot;
pub mod stdin;
mod watch;
