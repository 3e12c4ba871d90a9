//! Where a command's output goes: straight through, or into one JSON object of bounded size.

use anyhow::Result;
use blastwall_protocol::rest::{ExecResult, Exit, OutputEvent};
use rustix::stdio;

use crate::console;

/// Kept of a stream's head, and again of its tail, as the API's buffered answer does.
const KEPT: usize = 512 << 10;

pub enum Sink {
    Direct,
    Json { stdout: Vec<u8>, stderr: Vec<u8>, truncated: bool },
}

impl Sink {
    pub fn new(json: bool) -> Self {
        if json {
            Self::Json { stdout: Vec::new(), stderr: Vec::new(), truncated: false }
        } else {
            Self::Direct
        }
    }

    pub async fn take(&mut self, event: OutputEvent) -> Result<()> {
        match (self, event) {
            (Self::Direct, OutputEvent::Stdout(chunk)) => {
                console::write_raw(stdio::stdout(), chunk.data.into()).await?;
            }
            (Self::Direct, OutputEvent::Stderr(chunk)) => {
                console::write_raw(stdio::stderr(), chunk.data.into()).await?;
            }
            (Self::Json { stdout: kept, truncated, .. }, OutputEvent::Stdout(chunk))
            | (Self::Json { stderr: kept, truncated, .. }, OutputEvent::Stderr(chunk)) => {
                kept.extend(chunk.data);
                if kept.len() > 2 * KEPT {
                    kept.drain(KEPT..kept.len() - KEPT);
                    *truncated = true;
                }
            }
            (sink, OutputEvent::Gap { stream, from, to }) => {
                let (length, stream) = (to - from, console::wire_name(stream));
                let text = format!("{length} bytes of {stream} from offset {from} were not kept");
                console::note("warning", text);
                if let Self::Json { truncated, .. } = sink {
                    *truncated = true;
                }
            }
            _ => {}
        }
        Ok(())
    }

    pub fn finish(self, process_id: String, exit: &Exit) -> Result<()> {
        let Self::Json { stdout, stderr, truncated } = self else { return Ok(()) };
        console::print_json(&ExecResult {
            process_id,
            exit: exit.clone(),
            stdout: String::from_utf8_lossy(&stdout).into_owned(),
            stderr: String::from_utf8_lossy(&stderr).into_owned(),
            truncated,
        })
    }
}
