//! Input for commands and terminals.

use std::convert::Infallible;

use axum::Json;
use axum::body::Body;
use axum::response::Response;
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use futures::{StreamExt, stream};
use serde::Deserialize;
use serde_json::{Value, json};

use super::processes::{About, Selector};
use super::{Call, wire};
use crate::api::extract::Input;
use crate::api::problem::{Problem, Result};

#[derive(Deserialize)]
pub struct Write {
    process: Selector,
    #[serde(default)]
    input: Data,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Data {
    #[serde(alias = "pty")]
    stdin: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Streamed {
    Start(About),
    Data {
        #[serde(default)]
        input: Data,
    },
    Keepalive {},
}

impl Call {
    async fn write(&self, process: &str, data: Data, close: bool) -> Result<Json<Value>> {
        let bytes = BASE64_STANDARD.decode(data.stdin);
        let bytes = bytes.map_err(|_| Problem::invalid("`input` is not base64"))?;
        let body = stream::iter([Ok::<_, Infallible>(Bytes::from(bytes))]);
        self.api.service.write_stdin(&self.caller, (&self.sandbox, process), body, close).await?;
        Ok(Json(json!({})))
    }
}

pub(super) async fn send(call: Call, Input(asked, _): Input<Write>) -> Result<Json<Value>> {
    call.write(&call.process(asked.process).await?.id, asked.input, false).await
}

pub(super) async fn close(call: Call, Input(about, _): Input<About>) -> Result<Json<Value>> {
    call.write(&call.process(about.process).await?.id, Data::default(), true).await
}

pub(super) async fn stream(call: Call, body: Body) -> Result<Response> {
    let mut messages = wire::messages(body);
    let Streamed::Start(about) = wire::first(&mut messages).await? else {
        return Err(Problem::invalid("the first message must be `start`"));
    };
    let process = call.process(about.process).await?.id;
    while let Some(message) = messages.next().await {
        match message? {
            Streamed::Data { input } => drop(call.write(&process, input, false).await?),
            Streamed::Keepalive {} => {}
            Streamed::Start(_) => {
                return Err(Problem::invalid("only the first message is `start`"));
            }
        }
    }
    Ok(wire::respond(stream::iter([Ok(json!({}))]), Value::Null))
}
