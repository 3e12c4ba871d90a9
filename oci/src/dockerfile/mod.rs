//! Reads a Dockerfile and its context, and runs nothing.
//!
//! [`Plan::read`] refuses what is not supported, and picks the stages that the target needs.
//! [`Plan::steps`] then expands a stage's variables, which takes the settings of its image.

mod context;
mod expand;
mod ignore;
mod instruction;
mod lines;
mod pattern;
mod plan;
mod select;
mod steps;
mod writer;

pub use context::{Context, Times};
pub use ignore::Ignore;
pub use lines::{MAX_TEXT_BYTES, decode};
pub use pattern::Wildcard;
pub use plan::{Origin, Plan, Stage};
pub use select::Selection;
pub use steps::{Action, Config, Run, SCRIPT_PATH, Source, State, Step, Transfer};
pub use writer::{Member, TarWriter};

/// What is wrong with a Dockerfile or an ignore file. Untrusted text in it is escaped.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error("{}{problem}", line.map(|line| format!("line {line}: ")).unwrap_or_default())]
pub struct Invalid {
    pub line: Option<usize>,
    pub problem: String,
}

impl Invalid {
    fn at(line: usize, problem: impl Into<String>) -> Self {
        Self { line: Some(line), problem: problem.into() }
    }

    fn whole(problem: impl Into<String>) -> Self {
        Self { line: None, problem: problem.into() }
    }
}
