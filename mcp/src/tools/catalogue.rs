//! What a model reads about each tool. The schemas are flat and use no unions or references, since
//! models' APIs differ in how much of JSON Schema they take.

use rmcp::model::{JsonObject, Tool, ToolAnnotations};
use serde_json::{Value, json};

use super::commands::USUAL_WAIT_SECONDS;
use crate::limits::{CHECKPOINTS, WAIT_SECONDS};

pub fn catalogue() -> Vec<Tool> {
    let path = || ("path", text("Absolute, or relative to the directory where commands start."));
    let wait = || {
        let meaning = format!("The longest to wait. Default: {USUAL_WAIT_SECONDS}.");
        ("wait_seconds", number(&meaning, WAIT_SECONDS))
    };
    let count = |meaning| number(meaning, u32::MAX.into());
    let closed = || ToolAnnotations::new().open_world(false);
    vec![
        tool(
            "run",
            "Run a shell command in the sandbox, and get its output, its exit code and what the \
             policy blocked. Each call has a new shell, with no terminal. A command that outlasts \
             `wait_seconds` keeps running, and you get a handle for `wait`; so start a server with \
             a short wait. Long output loses its middle: redirect it to a file to keep all of it.",
            [("command", text("A shell line or script."))],
            [
                ("cwd", text("The directory to run in.")),
                ("stdin", text("Text for its standard input, which is otherwise empty.")),
                wait(),
            ],
        ),
        tool(
            "wait",
            "Wait for a command that `run` left running, or stop it. Gives its output since the \
             handle was issued.",
            [("handle", text("From the last `run` or `wait` for that command."))],
            [wait(), ("kill", flag("Kill it and its descendants first."))],
        )
        .annotate(closed()),
        tool(
            "read_file",
            "Read a text file in the sandbox. Each line comes after its number and a tab, which \
             are not part of the file. A long file comes a page at a time.",
            [path()],
            [
                ("first_line", count("The line to start at. Default: 1.")),
                ("lines", count("The most lines to read.")),
            ],
        )
        .annotate(closed().read_only(true)),
        tool(
            "write_file",
            "Create or replace a text file in the sandbox. Missing directories are made.",
            [path(), ("content", text("All of the file's new text."))],
            [],
        )
        .annotate(closed().idempotent(true)),
        tool(
            "edit_file",
            "Replace a piece of a text file in the sandbox. `old_text` must match exactly, spaces \
             included, and in only one place unless `replace_all` is set.",
            [
                path(),
                ("old_text", text("The text to find, without line numbers.")),
                ("new_text", text("What to put in its place.")),
            ],
            [("replace_all", flag("Replace it in every place."))],
        )
        .annotate(closed()),
        tool(
            "list_files",
            "List a directory in the sandbox: mode, size in bytes and name. By default, the one \
             where commands start. To search a tree, use `run`.",
            [],
            [path()],
        )
        .annotate(closed().read_only(true)),
        tool(
            "checkpoint",
            &format!(
                "Save the sandbox's files, memory and running processes, so that `rollback` can \
                 return to them. Use it before a risky step. The last {CHECKPOINTS} are kept."
            ),
            [("name", text("Letters, digits, `.`, `_` and `-`. Using it again replaces it."))],
            [],
        )
        .annotate(closed().destructive(false)),
        tool(
            "rollback",
            "Return the sandbox to a checkpoint. Every change in it since then is lost, and \
             handles for `wait` stop working. What was sent to other hosts is not undone.",
            [],
            [("name", text("The checkpoint's name. Default: the newest."))],
        )
        .annotate(closed()),
        tool(
            "expose_port",
            "Get a URL at which the user's browser can reach an HTTP server in the sandbox, for an \
             hour. The server may listen on localhost. The URL needs no password, so give it only \
             to the user.",
            [("port", number("The server's port.", u16::MAX.into()))],
            [],
        )
        .annotate(ToolAnnotations::new().destructive(false)),
    ]
}

fn tool<const R: usize, const O: usize>(
    name: &'static str,
    description: &str,
    required: [(&str, Value); R],
    optional: [(&str, Value); O],
) -> Tool {
    let names: Vec<_> = required.iter().map(|(name, _)| *name).collect();
    let arguments = required.into_iter().chain(optional);
    let properties: JsonObject = arguments.map(|(name, schema)| (name.into(), schema)).collect();
    let schema = JsonObject::from_iter([
        ("type".into(), "object".into()),
        ("properties".into(), properties.into()),
        ("required".into(), names.into()),
        ("additionalProperties".into(), false.into()),
    ]);
    Tool::new(name, description.to_owned(), schema)
}

fn text(meaning: &str) -> Value {
    json!({"type": "string", "description": meaning})
}

fn flag(meaning: &str) -> Value {
    json!({"type": "boolean", "description": meaning})
}

fn number(meaning: &str, most: u64) -> Value {
    json!({"type": "integer", "minimum": 1, "maximum": most, "description": meaning})
}
