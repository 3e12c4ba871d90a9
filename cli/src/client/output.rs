//! Starts a process and reads its output across lost connections.
//! The process starts once, and each byte is handed on once, in order, or reported in a gap.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use blastwall_protocol::rest::{Chunk, Exec, OutputEvent, StreamName};
use bytes::BytesMut;
use reqwest::header::ACCEPT;
use reqwest::{Method, Response};
use tokio::time::timeout;

use super::{ApiError, Backoff, Client, encode, random_token};

/// Four missed keepalives.
const SILENCE_LIMIT: Duration = Duration::from_secs(60);
const MAX_LINE: usize = 16 << 20;

pub struct Output<'a> {
    client: &'a Client,
    sandbox: &'a str,
    exec: &'a Exec,
    idempotency_key: String,
    process: Option<String>,
    /// Of the next byte of stdout and of stderr.
    offsets: [u64; 2],
    answer: Option<Response>,
    buffer: BytesMut,
    /// An event that waits behind the gap before it.
    held: Option<OutputEvent>,
}

impl<'a> Output<'a> {
    pub fn new(client: &'a Client, sandbox: &'a str, exec: &'a Exec) -> Result<Self> {
        Ok(Self {
            client,
            sandbox,
            exec,
            idempotency_key: random_token()?,
            process: None,
            offsets: [0; 2],
            answer: None,
            buffer: BytesMut::new(),
            held: None,
        })
    }

    /// The next event that is news. The first call starts the process, and `Exit` is the last.
    pub async fn next(&mut self) -> Result<OutputEvent> {
        let mut backoff = Backoff::default();
        loop {
            if let Some(event) = self.held.take() {
                return Ok(event);
            }
            if let Some(end) = self.buffer.iter().position(|&byte| byte == b'\n') {
                let line = self.buffer.split_to(end + 1);
                if line.trim_ascii().is_empty() {
                    continue;
                }
                let event =
                    serde_json::from_slice(&line).context("cannot read the output stream")?;
                match self.admit(event) {
                    Some(event) => return Ok(event),
                    None => continue,
                }
            }
            ensure!(self.buffer.len() < MAX_LINE, "a line of the output stream is too long");
            if let Err(error) = self.receive().await {
                self.answer = None;
                self.buffer.clear();
                let restarting = self.process.is_some() && error.status() == Some(503);
                if !(restarting || self.client.may_pass(&error)) {
                    return Err(error.into());
                }
                backoff.wait(error).await?;
            }
        }
    }

    async fn receive(&mut self) -> Result<(), ApiError> {
        let silent = |_| ApiError::Cut("it stopped answering".to_owned());
        let mut answer = match self.answer.take() {
            Some(answer) => answer,
            None => timeout(SILENCE_LIMIT, self.connect()).await.map_err(silent)??,
        };
        let chunk = timeout(SILENCE_LIMIT, answer.chunk()).await.map_err(silent)?;
        let ended = || ApiError::Cut("the output stopped before the exit".to_owned());
        self.buffer.extend_from_slice(&chunk.map_err(ApiError::cut)?.ok_or_else(ended)?);
        self.answer = Some(answer);
        Ok(())
    }

    async fn connect(&self) -> Result<Response, ApiError> {
        let (sandbox, [stdout, stderr]) = (self.sandbox, self.offsets);
        let request = match &self.process {
            Some(process) => {
                let route = format!("sandboxes/{sandbox}/processes/{}/output", encode(process));
                let request = self.client.request(Method::GET, &route);
                request.query(&[("stdout_offset", stdout), ("stderr_offset", stderr)])
            }
            None => {
                let request =
                    self.client.request(Method::POST, &format!("sandboxes/{sandbox}/exec"));
                request.header("Idempotency-Key", &self.idempotency_key).json(self.exec)
            }
        };
        self.client.send(request.header(ACCEPT, "application/x-ndjson")).await
    }

    fn admit(&mut self, event: OutputEvent) -> Option<OutputEvent> {
        match event {
            OutputEvent::Start { ref process_id } => {
                self.process.replace(process_id.clone()).is_none().then_some(event)
            }
            OutputEvent::Stdout(chunk) => self.trim(StreamName::Stdout, chunk, OutputEvent::Stdout),
            OutputEvent::Stderr(chunk) => self.trim(StreamName::Stderr, chunk, OutputEvent::Stderr),
            OutputEvent::Gap { stream, to, .. } => self.skip(stream, to),
            event => Some(event),
        }
    }

    fn skip(&mut self, stream: StreamName, to: u64) -> Option<OutputEvent> {
        let offset = &mut self.offsets[stream as usize];
        (to > *offset).then(|| OutputEvent::Gap { stream, from: std::mem::replace(offset, to), to })
    }

    fn trim(
        &mut self,
        stream: StreamName,
        Chunk { offset, mut data }: Chunk,
        wrap: fn(Chunk) -> OutputEvent,
    ) -> Option<OutputEvent> {
        let gap = self.skip(stream, offset);
        let next = &mut self.offsets[stream as usize];
        data.drain(..(*next - offset).min(data.len() as u64) as usize);
        let offset = std::mem::replace(next, next.saturating_add(data.len() as u64));
        self.held = (!data.is_empty()).then(|| wrap(Chunk { offset, data }));
        gap
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::TcpListener;

    use super::*;

    /// Answers one connection with each body, and returns the requests.
    async fn serve(listener: TcpListener, bodies: Vec<String>) -> Vec<String> {
        let mut requests = Vec::new();
        for body in bodies {
            let (mut socket, _) = listener.accept().await.unwrap();
            let mut request = Vec::new();
            while !request.ends_with(if request.starts_with(b"GET") {
                b"\r\n\r\n"
            } else {
                b"ull}"
            }) {
                assert_ne!(socket.read_buf(&mut request).await.unwrap(), 0);
            }
            requests.push(String::from_utf8(request).unwrap());
            let answer = format!("HTTP/1.1 200 OK\r\nconnection: close\r\n\r\n{body}");
            socket.write_all(answer.as_bytes()).await.unwrap();
        }
        requests
    }

    #[tokio::test]
    async fn cuts_lose_and_double_nothing() {
        let chunk = |offset, data: &str| Chunk { offset, data: data.into() };
        let out = |offset, data| OutputEvent::Stdout(chunk(offset, data));
        let err = |offset, data| OutputEvent::Stderr(chunk(offset, data));
        let start = || OutputEvent::Start { process_id: "p1".into() };
        let lines = |events: &[OutputEvent]| -> String {
            events.iter().map(|event| serde_json::to_string(event).unwrap() + "\n").collect()
        };
        let bodies = vec![
            String::new(),
            lines(&[start(), out(0, "abc"), err(0, "E")]) + r#"{"type":"stdout","off"#,
            lines(&[start(), out(1, "bcde"), err(0, "E"), out(9, "z")]),
        ];
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let server = tokio::spawn(serve(listener, bodies));
        let (client, exec) = (Client::new(&url, "key").unwrap(), Exec::default());
        let mut output = Output::new(&client, "s1", &exec).unwrap();

        let gap = OutputEvent::Gap { stream: StreamName::Stdout, from: 5, to: 9 };
        for expected in [start(), out(0, "abc"), err(0, "E"), out(3, "de"), gap, out(9, "z")] {
            assert_eq!(output.next().await.unwrap(), expected);
        }
        let requests = server.await.unwrap();
        assert!(requests[0].contains(&format!("idempotency-key: {}", output.idempotency_key)));
        assert_eq!(requests[0], requests[1]);
        let resume = "GET /v1/sandboxes/s1/processes/p1/output?stdout_offset=3&stderr_offset=1 ";
        assert!(requests[2].starts_with(resume), "{}", requests[2]);
    }
}
