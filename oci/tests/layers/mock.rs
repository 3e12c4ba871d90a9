//! A registry on loopback, which a test can make misbehave.

use std::collections::HashMap;
use std::sync::Arc;

use blastwall_oci::Digest;
use parking_lot::Mutex;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};

use crate::fixture::Sample;

#[derive(Clone, Debug)]
pub struct Request {
    pub path: String,
    pub authorization: Option<String>,
    pub range_start: Option<usize>,
}

pub struct Reply {
    pub status: u16,
    pub headers: Vec<(&'static str, String)>,
    pub body: Vec<u8>,
    /// Sends only this much of the body.
    pub cut_at: Option<usize>,
    /// Keeps the connection open afterwards.
    pub linger: bool,
}

impl Reply {
    pub fn new(status: u16, body: impl Into<Vec<u8>>) -> Self {
        Self { status, headers: Vec::new(), body: body.into(), cut_at: None, linger: false }
    }

    pub fn header(mut self, name: &'static str, value: impl Into<String>) -> Self {
        self.headers.push((name, value.into()));
        self
    }
}

/// Manifests and blobs by the last part of their path, in every repository.
#[derive(Clone, Default)]
pub struct Store(HashMap<String, Vec<u8>>);

impl Store {
    pub fn of(sample: &Sample) -> Self {
        let blobs =
            sample.blobs.iter().cloned().chain([sample.config.clone(), sample.manifest_bytes()]);
        let store = Self(blobs.map(|blob| (Digest::sha256(&blob).to_string(), blob)).collect());
        store.with("latest", sample.manifest_bytes())
    }

    pub fn with(mut self, name: impl ToString, bytes: impl Into<Vec<u8>>) -> Self {
        self.0.insert(name.to_string(), bytes.into());
        self
    }

    pub fn reply(&self, request: &Request) -> Reply {
        match (self.0.get(request.path.rsplit('/').next().unwrap()), request.range_start) {
            (None, _) => Reply::new(404, r#"{"errors":[{"message":"unknown\u001b[2J"}]}"#),
            (Some(bytes), None) => Reply::new(200, &bytes[..]),
            (Some(bytes), Some(start)) => Reply::new(206, &bytes[start..]).header(
                "content-range",
                format!("bytes {start}-{}/{}", bytes.len() - 1, bytes.len()),
            ),
        }
    }
}

pub struct Mock {
    pub host: String,
    requests: Arc<Mutex<Vec<Request>>>,
}

impl Mock {
    pub async fn serving(store: Store) -> Self {
        Self::start(move |request| store.reply(request)).await
    }

    /// Runs until the test's runtime ends.
    pub async fn start(mut answer: impl FnMut(&Request) -> Reply + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mock =
            Self { host: listener.local_addr().unwrap().to_string(), requests: Arc::default() };
        let requests = Arc::clone(&mock.requests);
        tokio::spawn(async move {
            let mut lingering = Vec::new();
            while let Ok((mut stream, _)) = listener.accept().await {
                let Some(request) = read_request(&mut stream).await else { continue };
                let reply = answer(&request);
                requests.lock().push(request);
                // The client may hang up on a reply that it refuses.
                let _ = stream.write_all(&encode(&reply)).await;
                lingering.extend(reply.linger.then_some(stream));
            }
        });
        mock
    }

    pub fn requests(&self, part_of_path: &str) -> Vec<Request> {
        self.requests
            .lock()
            .iter()
            .filter(|request| request.path.contains(part_of_path))
            .cloned()
            .collect()
    }
}

async fn read_request(stream: &mut TcpStream) -> Option<Request> {
    let mut lines = BufReader::new(stream).lines();
    let path = lines.next_line().await.ok()??.split(' ').nth(1)?.to_owned();
    let mut request = Request { path, authorization: None, range_start: None };
    while let Some((name, value)) = lines.next_line().await.ok()??.split_once(": ") {
        match name {
            "authorization" => request.authorization = Some(value.into()),
            "range" => {
                request.range_start = value.trim_matches(|c: char| !c.is_numeric()).parse().ok()
            }
            _ => {}
        }
    }
    Some(request)
}

fn encode(reply: &Reply) -> Vec<u8> {
    let (status, length) = (reply.status, reply.body.len());
    let mut head =
        format!("HTTP/1.1 {status} X\r\nconnection: close\r\ncontent-length: {length}\r\n");
    head.extend(reply.headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")));
    [head.as_bytes(), b"\r\n", &reply.body[..reply.cut_at.unwrap_or(length).min(length)]].concat()
}
