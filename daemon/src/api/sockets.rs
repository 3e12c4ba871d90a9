//! WebSockets: a process's terminal, and raw TCP to a guest's port.
//!
//! Binary messages carry the bytes, and text messages carry JSON about them.

use std::convert::Infallible;
use std::time::Duration;

use axum::Extension;
use axum::extract::State;
use axum::extract::ws::rejection::WebSocketUpgradeRejection;
use axum::extract::ws::{CloseFrame, Message, WebSocket, WebSocketUpgrade, close_code};
use axum::response::Response;
use blastwall_protocol::rest::{OutputEvent, SocketControl, TerminalSize};
use bytes::{Bytes, BytesMut};
use futures::stream::{self, SplitSink};
use futures::{SinkExt, StreamExt};
use serde::Serialize;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::Shared;
use super::auth::Admitted;
use super::extract::{Path, Query};
use super::ports::Target;
use super::problem::{Problem, Result};
use crate::limits;
use crate::sandbox::process::Reader;
use crate::sandbox::{Caller, Error, Tunnel};

const PING_AFTER: Duration = Duration::from_secs(15);

type Upgrade = Result<WebSocketUpgrade, WebSocketUpgradeRejection>;
type Sink = SplitSink<WebSocket, Message>;
/// Why a socket is being closed. `None` when all went well, or the client is gone.
type Ending = Option<String>;

pub fn routes() -> OpenApiRouter<Shared> {
    OpenApiRouter::new().routes(routes!(attach)).routes(routes!(tunnel))
}

fn accept(upgrade: Upgrade) -> Result<WebSocketUpgrade> {
    let refuse = |error: WebSocketUpgradeRejection| {
        Problem::new(axum::http::StatusCode::BAD_REQUEST, "websocket_required", error.body_text())
    };
    let most = limits::SOCKET_MESSAGE_BYTES;
    Ok(upgrade
        .map_err(refuse)?
        .max_message_size(most)
        .max_frame_size(most)
        .read_buffer_size(16 * 1024))
}

/// Attach to a process over a WebSocket
///
/// Binary messages are its output and its input. The server's text messages are `OutputEvent`s:
/// `start`, `gap`, `exit`, and `stderr` for a process without a terminal. The client's are
/// `SocketControl`s. The process carries on when the socket closes.
#[utoipa::path(get, path = "/v1/sandboxes/{id}/processes/{process}/attach", tag = "processes",
    params(("id" = String, Path), ("process" = String, Path),
        ("stdout_offset" = Option<u64>, Query), ("stderr_offset" = Option<u64>, Query), ("ticket" = Option<String>, Query)),
    responses((status = 101, description = "The WebSocket")))]
async fn attach(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Extension(admitted): Extension<Admitted>,
    Path((id, process)): Path<(String, String)>,
    mut query: Query,
    upgrade: Upgrade,
) -> Result<Response> {
    let offsets = [query.optional("stdout_offset")?, query.optional("stderr_offset")?];
    query.finish()?;
    let reader =
        api.service.output(&caller, &id, &process, offsets.map(Option::unwrap_or_default)).await?;
    Ok(accept(upgrade)?.on_upgrade(async move |socket| {
        let (_admitted, (mut sink, mut messages)) = (admitted, socket.split());
        let (service, caller, id, process) = (&api.service, &caller, id.as_str(), process.as_str());
        let write = |data: Bytes, close| {
            service.write_stdin(
                caller,
                (id, process),
                stream::iter([Ok::<_, Infallible>(data)]),
                close,
            )
        };
        let input = async {
            while let Some(Ok(message)) = messages.next().await {
                let outcome = match message {
                    Message::Binary(data) => write(data, false).await,
                    Message::Text(text) => match serde_json::from_str(&text) {
                        Ok(SocketControl::Resize { cols, rows }) => {
                            service.resize(caller, id, process, TerminalSize { cols, rows }).await
                        }
                        Ok(SocketControl::Eof) => write(Bytes::new(), true).await,
                        Err(error) => return Some(format!("bad text message: {error}")),
                    },
                    _ => Ok(()),
                };
                match outcome {
                    // The exit is on its way, after the last of the output.
                    Ok(())
                    | Err(
                        Error::StdinClosed
                        | Error::ProcessExited
                        | Error::Ended(_)
                        | Error::Interrupted,
                    ) => {}
                    Err(error) => return Some(error.to_string()),
                }
            }
            None
        };
        let ending = tokio::select! {
            error = caller.lapsed() => Some(error.to_string()),
            ending = input => ending,
            ending = send_output(reader, &mut sink) => ending,
        };
        close(sink, messages, ending).await;
    }))
}

async fn send_output(reader: Reader, sink: &mut Sink) -> Ending {
    let mut events = std::pin::pin!(reader.into_events());
    loop {
        let message = match timeout(PING_AFTER, events.next()).await {
            Ok(Some(Ok(OutputEvent::Stdout(chunk)))) => Message::binary(chunk.data),
            Ok(Some(Ok(event))) => text(&event),
            Ok(Some(Err(error))) => return Some(error.to_string()),
            Ok(None) => return None,
            Err(_) => Message::Ping(Bytes::new()),
        };
        sink.send(message).await.ok()?;
    }
}

/// Open a TCP connection to a guest's port, over a WebSocket
///
/// Binary messages are the bytes. Either side sends `{"type": "eof"}` when it has no more. A
/// connection that was cut closes with code 1011.
#[utoipa::path(get, path = "/v1/sandboxes/{id}/tunnels/{port}", tag = "ports",
    params(("id" = String, Path), ("port" = u16, Path), ("ticket" = Option<String>, Query)),
    responses((status = 101, description = "The WebSocket")))]
async fn tunnel(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Target { id, port }: Target,
    upgrade: Upgrade,
) -> Result<Response> {
    api.service.may_dial(&caller, &id).await?;
    let upgrade = accept(upgrade)?;
    let Tunnel { stream, cut, .. } = api.service.dial(&caller, &id, port).await?;
    Ok(upgrade.on_upgrade(async move |socket| {
        let ((mut sink, mut messages), (mut reader, mut writer)) =
            (socket.split(), tokio::io::split(stream));
        let inward = async {
            loop {
                match messages.next().await.and_then(Result::ok).ok_or(None)? {
                    // What the guest has sent is still delivered if it has stopped reading.
                    Message::Binary(data) => drop(writer.write_all(&data).await),
                    Message::Text(text)
                        if serde_json::from_str(&text).ok() == Some(SocketControl::Eof) =>
                    {
                        writer.shutdown().await.ok();
                        return Ok(());
                    }
                    Message::Text(_) => {
                        return Err(Some("a tunnel takes no text message but eof".to_owned()));
                    }
                    _ => {}
                }
            }
        };
        let outward = async {
            let mut buffer = BytesMut::new();
            loop {
                buffer.reserve(64 * 1024);
                let message = match timeout(PING_AFTER, reader.read_buf(&mut buffer)).await {
                    Ok(Ok(1..)) => Message::Binary(buffer.split().freeze()),
                    Ok(_) if cut.is_cancelled() => {
                        return Err(Some("the connection was cut".to_owned()));
                    }
                    Ok(_) => return sink.send(text(&SocketControl::Eof)).await.map_err(|_| None),
                    Err(_) => Message::Ping(Bytes::new()),
                };
                sink.send(message).await.map_err(|_| None)?;
            }
        };
        let ending = tokio::select! {
            biased;
            error = caller.lapsed() => Some(error.to_string()),
            ending = async { tokio::try_join!(inward, outward) } => ending.err().flatten(),
        };
        close(sink, messages, ending).await;
    }))
}

fn text(value: &impl Serialize) -> Message {
    Message::text(serde_json::to_string(value).unwrap_or_default())
}

/// Reads on until the client has closed too: unread input would reset the connection, and with it
/// could take output that the client has not read yet.
async fn close(mut sink: Sink, messages: stream::SplitStream<WebSocket>, ending: Ending) {
    let code = if ending.is_some() { close_code::ERROR } else { close_code::NORMAL };
    let mut reason = ending.unwrap_or_default();
    reason.truncate(reason.floor_char_boundary(120));
    let goodbye = async {
        sink.send(Message::Close(Some(CloseFrame { code, reason: reason.into() }))).await.ok();
        messages.take_while(|message| std::future::ready(message.is_ok())).count().await
    };
    timeout(Duration::from_secs(60), goodbye).await.ok();
}
