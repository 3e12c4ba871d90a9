//! A gate on loopback, with the test playing the guest, the upstream resolver and the server.

use std::collections::HashMap;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use blastwall_protocol::rest::{BlockedProtocol, BlockedReason, EgressPolicy, EgressRule, Policy};
use hickory_proto::op::{Message, Query, ResponseCode};
use hickory_proto::rr::{Name, RData, Record, RecordType};
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket, TcpStream, UdpSocket};
use tokio_util::task::AbortOnDropHandle;

use super::overseer::Recorder;
use crate::egress::{BlockedWatch, Egress, Gate, Layers, Session, Settings};

pub const NAME: &str = "app.example.com";

pub fn strings(texts: &[&str]) -> Vec<String> {
    texts.iter().map(|text| text.to_string()).collect()
}

pub fn policy(allow: &[&str], deny: &[&str]) -> Policy {
    let rules = |texts: &[&str]| texts.iter().map(|text| (*text).into()).collect();
    let egress = EgressPolicy { allow: rules(allow), deny: rules(deny), ..Default::default() };
    Policy { egress, ..Default::default() }
}

pub async fn soon<T>(work: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(30), work).await.expect("nothing happened")
}

pub struct Rig {
    pub egress: Arc<Egress>,
    pub session: Arc<Session>,
    pub gate: Option<Gate>,
    pub server: TcpListener,
    pub port: u16,
    /// Every query that reached the upstream resolver.
    pub upstream: Arc<Mutex<Vec<Message>>>,
    pub dns: SocketAddr,
    proxy: SocketAddr,
    dialled: Arc<Mutex<HashMap<SocketAddr, SocketAddr>>>,
    pub overseer: Arc<Recorder>,
    pub watch: BlockedWatch,
    _resolver: AbortOnDropHandle<()>,
    _directory: tempfile::TempDir,
}

impl Rig {
    /// `PORT` in a rule stands for the server's port.
    pub async fn new(allow: &[&str], deny: &[&str]) -> Rig {
        let rig = Rig::closed().await;
        rig.set_policy(allow, deny).await;
        rig.gate.as_ref().unwrap().open(rig.session.clone());
        rig
    }

    pub async fn serving() -> Rig {
        Rig::new(&["app.example.com:PORT"], &[]).await
    }

    pub async fn closed() -> Rig {
        Rig::with(Settings::default()).await
    }

    pub async fn with(settings: Settings) -> Rig {
        let resolver = UdpSocket::bind("127.0.0.1:0").await.unwrap();
        let resolvers = vec![resolver.local_addr().unwrap().to_string()];
        let mut settings = Settings { resolvers, ..settings };
        settings.allow_private("*.example.com");
        settings.allow_private("127.0.0.1");
        let egress = Egress::new(&settings, Vec::new(), |_, _| {}).unwrap();
        let directory = tempfile::tempdir().unwrap();
        let sandbox = egress.compile(&policy(&["*", "127.0.0.1"], &[])).unwrap();
        let layers = Layers { ceilings: Vec::new(), sandbox };
        let overseer = Arc::new(Recorder::default());
        let session = egress
            .session("acme", layers, directory.path().join("names"), &[], overseer.clone())
            .unwrap();

        let dns = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
        let proxy = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let server = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let dialled = Arc::<Mutex<HashMap<_, _>>>::default();
        let upstream = Arc::<Mutex<Vec<_>>>::default();
        let destinations = dialled.clone();
        let destination = move |stream: &TcpStream| Ok(destinations.lock()[&stream.peer_addr()?]);
        Rig {
            dns: dns.local_addr().unwrap(),
            proxy: proxy.local_addr().unwrap(),
            gate: Some(Gate::with_destinations(dns, proxy, destination).unwrap()),
            port: server.local_addr().unwrap().port(),
            watch: session.watch_blocked(),
            _resolver: AbortOnDropHandle::new(tokio::spawn(resolve(resolver, upstream.clone()))),
            _directory: directory,
            egress,
            overseer,
            session,
            server,
            upstream,
            dialled,
        }
    }

    pub async fn set_policy(&self, allow: &[&str], deny: &[&str]) {
        let mut policy = policy(allow, deny);
        for rule in policy.egress.allow.iter_mut().chain(&mut policy.egress.deny) {
            if let EgressRule::Host(host) = rule {
                *host = host.replace("PORT", &self.port.to_string());
            }
        }
        let sandbox = self.egress.compile(&policy).unwrap();
        soon(self.session.set_layers(Layers { ceilings: Vec::new(), sandbox })).await;
    }

    /// Takes the `egress` of a policy, in which `HERE` is the server's name and port, and opens the gate.
    pub async fn set_egress(&self, egress: serde_json::Value) {
        let text = egress.to_string().replace("HERE", &format!("{NAME}:{}", self.port));
        let policy = Policy { egress: serde_json::from_str(&text).unwrap(), ..Policy::default() };
        let sandbox = self.egress.compile(&policy).unwrap();
        soon(self.session.set_layers(Layers { ceilings: Vec::new(), sandbox })).await;
        self.gate.as_ref().unwrap().open(self.session.clone());
    }

    pub async fn dial(&self, name: &str) -> TcpStream {
        self.try_dial(self.address_of(name).await, self.port).await.unwrap()
    }

    pub async fn send_query(&self, query: &[u8]) -> Message {
        let socket = UdpSocket::bind("127.0.0.1:0").await.unwrap();
        socket.send_to(query, self.dns).await.unwrap();
        let mut buffer = [0; 512];
        let length = soon(socket.recv(&mut buffer)).await.unwrap();
        Message::from_vec(&buffer[..length]).unwrap()
    }

    pub async fn ask(&self, name: &str, kind: RecordType) -> Message {
        self.send_query(&query(name, kind).to_vec().unwrap()).await
    }

    pub async fn address_of(&self, name: &str) -> Ipv4Addr {
        match &self.ask(name, RecordType::A).await.answers[..] {
            [Record { data: RData::A(address), .. }] => address.0,
            other => panic!("{name} has the answers {other:?}"),
        }
    }

    /// Connects to the gate, which is told that the guest dialled `address`.
    pub async fn try_dial(&self, address: Ipv4Addr, port: u16) -> io::Result<TcpStream> {
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
        self.dialled.lock().insert(socket.local_addr().unwrap(), (address, port).into());
        let stream = socket.connect(self.proxy).await?;
        stream.set_nodelay(true)?;
        Ok(stream)
    }

    pub async fn assert_refused(&self, address: Ipv4Addr, port: u16) {
        match self.try_dial(address, port).await {
            Ok(mut stream) => assert_reset(&mut stream).await,
            Err(error) => assert_eq!(error.kind(), io::ErrorKind::ConnectionReset),
        }
    }

    /// The guest's and the server's ends of a connection to `name`.
    pub async fn connect(&self, name: &str) -> (TcpStream, TcpStream) {
        (self.dial(name).await, self.accept().await)
    }

    pub async fn accept(&self) -> TcpStream {
        soon(self.server.accept()).await.unwrap().0
    }

    /// The server's queue is in order, so a connection made now comes first only if it is alone.
    pub async fn assert_server_untouched(&self) {
        let marker = TcpStream::connect(self.server.local_addr().unwrap()).await.unwrap();
        assert_eq!(self.accept().await.peer_addr().unwrap(), marker.local_addr().unwrap());
    }

    pub fn blocked(&self) -> Vec<(String, BlockedProtocol, BlockedReason, u64)> {
        self.watch.take().into_iter().map(|b| (b.host, b.protocol, b.reason, b.count)).collect()
    }

    #[track_caller]
    pub fn assert_blocked(&self, host: &str, protocol: BlockedProtocol, reason: BlockedReason) {
        assert_eq!(self.blocked(), [(host.to_owned(), protocol, reason, 1)]);
    }
}

pub fn query(name: &str, kind: RecordType) -> Message {
    let mut message = Message::query();
    let name = Name::from_labels(name.split('.').map(str::as_bytes)).unwrap();
    message.add_query(Query::query(name, kind));
    message
}

/// Every name but `missing.*` is an alias of a name at 127.0.0.1, with a TTL of zero.
async fn resolve(socket: UdpSocket, seen: Arc<Mutex<Vec<Message>>>) {
    let mut buffer = [0; 1500];
    while let Ok((length, from)) = socket.recv_from(&mut buffer).await {
        let query = Message::from_vec(&buffer[..length]).unwrap();
        let question = query.queries[0].clone();
        let mut reply = Message::response(query.metadata.id, query.metadata.op_code);
        if question.name.to_ascii().starts_with("missing.") {
            reply.metadata.response_code = ResponseCode::NXDomain;
        } else if question.query_type == RecordType::A {
            let target = Name::from_ascii("shared.example.net.").unwrap();
            let alias = RData::CNAME(hickory_proto::rr::rdata::CNAME(target.clone()));
            reply.add_answer(Record::from_rdata(question.name.clone(), 0, alias));
            reply.add_answer(Record::from_rdata(target, 0, RData::A(Ipv4Addr::LOCALHOST.into())));
        }
        reply.add_query(question);
        seen.lock().push(query);
        socket.send_to(&reply.to_vec().unwrap(), from).await.unwrap();
    }
}

/// Writes `bytes` at one end and expects exactly them at the other.
pub async fn pass(from: &mut TcpStream, to: &mut TcpStream, bytes: impl AsRef<[u8]>) {
    let (sent, ()) = tokio::join!(from.write_all(bytes.as_ref()), expect(to, bytes.as_ref()));
    sent.unwrap();
}

pub async fn expect(stream: &mut TcpStream, bytes: impl AsRef<[u8]>) {
    let mut received = vec![0; bytes.as_ref().len()];
    soon(stream.read_exact(&mut received)).await.unwrap();
    let start = &received[..received.len().min(300)];
    assert!(received == bytes.as_ref(), "received {}", start.escape_ascii());
}

pub async fn read_to_end(stream: &mut TcpStream) -> String {
    let mut text = String::new();
    soon(stream.read_to_string(&mut text)).await.unwrap();
    text
}

/// The connection is reset, with nothing before the reset.
pub async fn assert_reset(stream: &mut TcpStream) {
    let outcome = soon(stream.read(&mut [0; 64])).await;
    assert_eq!(outcome.map_err(|error| error.kind()), Err(io::ErrorKind::ConnectionReset));
}
