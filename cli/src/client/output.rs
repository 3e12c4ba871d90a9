//! Reads a process's output across lost connections, and can start the process too.
//! The process starts once, and each byte is handed on once, in order, or reported in a gap.

use anyhow::Result;
use blastwall_protocol::rest::{Chunk, Exec, OutputEvent, StreamName};
use reqwest::Method;

use super::{ApiError, Backoff, Client, Lines, process_route, random_token};

pub struct Output<'a> {
    client: &'a Client,
    sandbox: &'a str,
    source: Source<'a>,
    follow: bool,
    /// Of the next byte of stdout and of stderr.
    offsets: [u64; 2],
    lines: Option<Lines>,
    /// An event that waits behind the gap before it.
    held: Option<OutputEvent>,
    exited: bool,
}

enum Source<'a> {
    Unstarted { exec: &'a Exec, idempotency_key: String },
    Process(String),
}

impl<'a> Output<'a> {
    /// The first call of `next` starts the process.
    pub fn start(client: &'a Client, sandbox: &'a str, exec: &'a Exec) -> Result<Self> {
        let source = Source::Unstarted { exec, idempotency_key: random_token()? };
        Ok(Self { source, ..Self::read(client, sandbox, "", [0; 2], true) })
    }

    /// Without `follow`, it stops at what has been written so far.
    pub fn read(
        client: &'a Client,
        sandbox: &'a str,
        process: &str,
        offsets: [u64; 2],
        follow: bool,
    ) -> Self {
        let source = Source::Process(process.to_owned());
        Self { client, sandbox, source, follow, offsets, lines: None, held: None, exited: false }
    }

    /// The next event that is news. When following, `Exit` is always the last.
    pub async fn next(&mut self) -> Result<Option<OutputEvent>> {
        let mut backoff = Backoff::default();
        while self.held.is_none() && !self.exited {
            match self.receive().await {
                Ok(Some(event)) => {
                    self.exited = matches!(event, OutputEvent::Exit(_));
                    if let Some(event) = self.admit(event) {
                        return Ok(Some(event));
                    }
                }
                Ok(None) => break,
                Err(error) => {
                    let started = matches!(self.source, Source::Process(_));
                    if !(started && error.status() == Some(503) || self.client.may_pass(&error)) {
                        return Err(error.into());
                    }
                    backoff.wait(error).await?;
                }
            }
        }
        Ok(self.held.take())
    }

    async fn receive(&mut self) -> Result<Option<OutputEvent>, ApiError> {
        let mut lines = match self.lines.take() {
            Some(lines) => lines,
            None => self.connect().await?,
        };
        let event = lines.next().await?;
        if event.is_none() && self.follow {
            return Err(ApiError::Cut("the output stopped before the exit".to_owned()));
        }
        self.lines = Some(lines);
        Ok(event)
    }

    async fn connect(&self) -> Result<Lines, ApiError> {
        let (client, sandbox, [stdout, stderr]) = (self.client, self.sandbox, self.offsets);
        match &self.source {
            Source::Process(process) => {
                let request = client
                    .request(Method::GET, &process_route(sandbox, process, "output"))
                    .query(&[("stdout_offset", stdout), ("stderr_offset", stderr)])
                    .query(&[("follow", self.follow)]);
                Lines::open(client, request).await
            }
            Source::Unstarted { exec, idempotency_key } => {
                let request = client.request(Method::POST, &format!("sandboxes/{sandbox}/exec"));
                let request = request.header("Idempotency-Key", idempotency_key).json(exec);
                Lines::submit(client, request).await
            }
        }
    }

    fn admit(&mut self, event: OutputEvent) -> Option<OutputEvent> {
        match event {
            OutputEvent::Start { ref process_id } => {
                let before =
                    std::mem::replace(&mut self.source, Source::Process(process_id.clone()));
                matches!(before, Source::Unstarted { .. }).then_some(event)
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
        let mut output = Output::start(&client, "s1", &exec).unwrap();

        let gap = OutputEvent::Gap { stream: StreamName::Stdout, from: 5, to: 9 };
        for expected in [start(), out(0, "abc"), err(0, "E"), out(3, "de"), gap, out(9, "z")] {
            assert_eq!(output.next().await.unwrap(), Some(expected));
        }
        let requests = server.await.unwrap();
        assert!(requests[0].contains("idempotency-key: "));
        assert_eq!(requests[0], requests[1]);
        let resume = "GET /v1/sandboxes/s1/processes/p1/output?stdout_offset=3&stderr_offset=1&";
        assert!(requests[2].starts_with(resume), "{}", requests[2]);
    }
}
