//! How fast the egress proxy passes bytes through, against socat.
//!
//! The client is native and all is on loopback, since an emulated guest would hide the cost. The
//! proxy is the daemon's own gate, on a runtime like the daemon's.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::process::{Child, Command};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, ensure};
use blastwall_daemon::egress::{Egress, Gate, Grounds, Layers, Overseer, Ruling, Settings};
use blastwall_protocol::rest::{EgressPolicy, EventKind, Policy, Subject};
use futures::future::BoxFuture;

use crate::Options;
use crate::series::Target::AtLeast;
use crate::series::{Sample, Series, Workload};

const WAYS: [Workload; 2] =
    [Workload::named("proxied upload"), Workload::named("proxied download")];
const SOCAT: &str = "socat";
const TUNED: &str = "socat -b 65536";
const SIZE_MIB: usize = 512;
const ANY_PORT: (Ipv4Addr, u16) = (Ipv4Addr::LOCALHOST, 0);
const PATIENCE: Duration = Duration::from_secs(60);

pub fn series(options: &Options) -> anyhow::Result<Vec<Series>> {
    if !WAYS.into_iter().any(|way| options.wants(way)) {
        return Ok(Vec::new());
    }
    let (server, names) = (TcpListener::bind(ANY_PORT)?, tempfile::tempdir()?);
    let runtime = tokio::runtime::Runtime::new()?;
    let entered = runtime.enter();
    let (_gate, proxy) = gate(server.local_addr()?, names.path())?;
    let mut series = Vec::new();
    for (index, way) in WAYS.into_iter().enumerate().filter(|(_, way)| options.wants(*way)) {
        let ours = way.series("proxy", "MiB/s").against(SOCAT, AtLeast(1.0)).against(TUNED, None);
        let mut rows = [way.series(SOCAT, "MiB/s"), way.series(TUNED, "MiB/s"), ours];
        for _ in 0..options.samples {
            for (row, buffer) in rows.iter_mut().zip([Some("8192"), Some("65536"), None]) {
                let socat =
                    buffer.map(|bytes| Socat::to(server.local_addr()?, bytes)).transpose()?;
                let relay = socat.as_ref().map_or(proxy, |socat| socat.1);
                row.record(carry(relay, &server, index == 0), true);
            }
        }
        series.extend(rows);
    }
    drop(entered);
    Ok(series)
}

struct Nobody;

impl Overseer for Nobody {
    fn report(&self, _: EventKind) {}

    fn ask(&self, _: Subject, _: Grounds) -> BoxFuture<'static, Ruling> {
        Box::pin(async { Ruling::Denied { why: "nobody is asked".into() } })
    }
}

/// Takes every connection to be meant for `server`.
fn gate(server: SocketAddr, dir: &std::path::Path) -> anyhow::Result<(Gate, SocketAddr)> {
    let dns = UdpSocket::bind(ANY_PORT)?;
    let mut settings =
        Settings { resolvers: vec![dns.local_addr()?.to_string()], ..Settings::default() };
    settings.allow_private(&server.to_string());
    let egress = Egress::new(&settings, Vec::new(), |_, _| {})?;
    let allowed =
        EgressPolicy { allow: vec![server.to_string().as_str().into()], ..Default::default() };
    let sandbox = egress.compile(&Policy { egress: allowed, ..Policy::default() })?;
    let layers = Layers { ceilings: Vec::new(), sandbox };
    let listener = TcpListener::bind(ANY_PORT)?;
    let address = listener.local_addr()?;
    let gate = Gate::with_destinations(dns, listener, move |_| Ok(server))?;
    gate.open(egress.session("benchmark", layers, dir.join("names"), &[], Arc::new(Nobody))?);
    Ok((gate, address))
}

/// Relays one connection.
struct Socat(Child, SocketAddr);

impl Socat {
    fn to(server: SocketAddr, buffer_bytes: &str) -> anyhow::Result<Self> {
        let address = TcpListener::bind(ANY_PORT)?.local_addr()?;
        let mut socat = Command::new(SOCAT);
        socat.args(["-t", "60", "-b", buffer_bytes]);
        socat.arg(format!("TCP4-LISTEN:{},bind=127.0.0.1", address.port()));
        Ok(Self(socat.arg(format!("TCP4:{server}")).spawn().context("cannot run socat")?, address))
    }
}

impl Drop for Socat {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).ok();
    }
}

fn patiently<T>(mut attempt: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        match attempt() {
            Err(_) if Instant::now() < deadline => std::thread::sleep(Duration::from_millis(5)),
            outcome => return outcome,
        }
    }
}

fn carry(relay: SocketAddr, server: &TcpListener, is_upload: bool) -> anyhow::Result<Sample> {
    let client = patiently(|| TcpStream::connect(relay))?;
    server.set_nonblocking(true)?;
    let (served, _) = patiently(|| server.accept())?;
    let (mut from, mut to) = if is_upload { (client, served) } else { (served, client) };
    from.set_write_timeout(Some(PATIENCE))?;
    to.set_read_timeout(Some(PATIENCE))?;
    let began = Instant::now();
    let sending = std::thread::spawn(move || {
        let chunk = vec![0; 1 << 20];
        (0..SIZE_MIB).try_for_each(|_| from.write_all(&chunk))?;
        from.shutdown(Shutdown::Write).map(|()| from)
    });
    let (mut buffer, mut received) = (vec![0; 1 << 20], 0);
    while let count @ 1.. = to.read(&mut buffer)? {
        received += count;
    }
    let time = began.elapsed();
    sending.join().map_err(|_| anyhow!("the sender panicked"))??;
    ensure!(received == SIZE_MIB << 20, "{received} bytes arrived");
    Ok((SIZE_MIB as f64 / time.as_secs_f64()).into())
}
