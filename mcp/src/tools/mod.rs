//! The tools. Arguments are checked first, so a call that cannot work makes no sandbox.

mod catalogue;
mod commands;
mod files;
mod output;
mod report;
mod state;

pub use catalogue::catalogue;
pub use commands::kill;

use std::sync::OnceLock;

use blastwall_protocol::rest::Sandbox;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::bounded::clip;
use crate::limits::LINE_BYTES;
use crate::rest::{Failure, Rest, Result};

pub enum Call {
    Run(commands::Run),
    Wait(commands::Wait),
    Read(files::Read),
    Write(files::Write),
    Edit(files::Edit),
    List(files::List),
    Checkpoint(state::Checkpoint),
    Rollback(state::Rollback),
    Expose(state::Expose),
}

#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub rest: &'a Rest,
    pub sandbox: &'a Sandbox,
    /// The route of a process that this call has started.
    pub started: &'a OnceLock<String>,
}

pub struct Reply {
    pub text: String,
    pub failed: bool,
}

impl Call {
    /// `None` if there is no such tool.
    pub fn parse(tool: &str, arguments: Map<String, Value>) -> Option<Result<Self>> {
        Some(match tool {
            "run" => read(arguments).map(Self::Run),
            "wait" => read(arguments).map(Self::Wait),
            "read_file" => read(arguments).map(Self::Read),
            "write_file" => read(arguments).map(Self::Write),
            "edit_file" => read(arguments).map(Self::Edit),
            "list_files" => read(arguments).map(Self::List),
            "checkpoint" => read(arguments).map(Self::Checkpoint),
            "rollback" => read(arguments).map(Self::Rollback),
            "expose_port" => read(arguments).map(Self::Expose),
            _ => return None,
        })
    }

    pub async fn perform(self, context: Context<'_>) -> Result<Reply> {
        let text = match self {
            Self::Run(call) => return call.perform(context).await,
            Self::Wait(call) => return call.perform(context).await,
            Self::Read(call) => call.perform(context).await,
            Self::Write(call) => call.perform(context).await,
            Self::Edit(call) => call.perform(context).await,
            Self::List(call) => call.perform(context).await,
            Self::Checkpoint(call) => call.perform(context).await,
            Self::Rollback(call) => call.perform(context).await,
            Self::Expose(call) => call.perform(context).await,
        };
        Ok(Reply { text: text?, failed: false })
    }
}

impl Context<'_> {
    fn route(&self, below: &str) -> String {
        format!("sandboxes/{}/{below}", self.sandbox.id)
    }
}

impl From<Failure> for Reply {
    fn from(failure: Failure) -> Self {
        Self { text: format!("error: {failure}"), failed: true }
    }
}

/// Some models send `null` for each argument that they mean to leave out.
fn read<T: DeserializeOwned>(mut arguments: Map<String, Value>) -> Result<T> {
    arguments.retain(|_, value| !value.is_null());
    serde_path_to_error::deserialize(Value::Object(arguments)).map_err(|error| {
        let text = match error.path().to_string().as_str() {
            "." => error.inner().to_string(),
            name => format!("`{name}`: {}", error.inner()),
        };
        Failure::new(clip(&text, LINE_BYTES))
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_tool_takes_what_its_schema_says() {
        let handle = format!("{}-0-0", "a".repeat(32));
        for tool in catalogue() {
            let schema = &tool.input_schema;
            let example = |(name, property): (&String, &Value)| {
                let value = match property["type"].as_str().unwrap() {
                    "string" => json!(handle),
                    "integer" => json!(1),
                    _ => json!(true),
                };
                (name.clone(), value)
            };
            let all: Map<_, _> =
                schema["properties"].as_object().unwrap().iter().map(example).collect();
            let takes = |arguments| Call::parse(&tool.name, arguments).unwrap().is_ok();
            assert!(takes(all.clone()), "{}", tool.name);
            for name in all.keys() {
                let mut fewer = all.clone();
                fewer[name] = Value::Null;
                let required = schema["required"].as_array().unwrap().contains(&json!(name));
                assert_eq!(takes(fewer), !required, "{} without {name}", tool.name);
            }
            let mut more = all;
            more.insert("policy".into(), json!({}));
            assert!(!takes(more), "{}", tool.name);
        }
    }
}
