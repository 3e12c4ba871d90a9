//! A run's log.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Run, StepResult};
use crate::rest::{Chunk, StreamName};

/// One line of an `application/x-ndjson` log. All but `ended` and `keepalive` count for `skip`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum RunEvent {
    /// The daemon's own words, which may quote a guest's.
    Note {
        cell: Option<u32>,
        text: String,
    },
    StepStarted {
        name: String,
        cell: Option<u32>,
    },
    /// Exact bytes, which are as untrusted as the code that wrote them.
    Output {
        from: RunSpeaker,
        stream: StreamName,
        #[serde(flatten)]
        chunk: Chunk,
    },
    /// This much output is left out here, because the log is full.
    Gap {
        from: RunSpeaker,
        stream: StreamName,
        bytes: u64,
    },
    /// Also for a step that was skipped or came from the cache, which has no `step_started`.
    StepEnded {
        step: Box<StepResult>,
    },
    /// Always the last of a run that has ended. A stream that stops without it can be read on.
    Ended {
        run: Box<Run>,
    },
    Keepalive,
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct RunSpeaker {
    pub kind: SpeakerKind,
    pub name: String,
    pub cell: Option<u32>,
    pub process_id: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum SpeakerKind {
    Step,
    Service,
    #[serde(other)]
    Unknown,
}
