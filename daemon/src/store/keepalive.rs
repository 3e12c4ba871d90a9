//! Has the kernel end the connections to a PostgreSQL server that has vanished. A query that waits
//! for its answer would otherwise do so for ever.
//!
//! sqlx has no such option and keeps its sockets to itself, so they are found by their peer.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use rustix::process::{PidfdFlags, PidfdGetfdFlags, getpid, pidfd_getfd, pidfd_open};
use socket2::{SockRef, TcpKeepalive};
use sqlx::postgres::PgConnectOptions;
use url::Url;

const PROBE_INTERVAL: Duration = Duration::from_secs(5);
const SILENCE: Duration = Duration::from_secs(30);

/// Call it after each new connection.
pub(super) async fn watch(url: Arc<Url>) -> Result<()> {
    let options: PgConnectOptions = url.as_str().parse()?;
    if options.get_socket().is_some() || options.get_host().starts_with('/') {
        return Ok(());
    }
    let server = (options.get_host().trim_matches(['[', ']']), options.get_port());
    let peers: Vec<_> = tokio::net::lookup_host(server).await?.collect();
    tokio::task::spawn_blocking(move || watch_peers(&peers)).await?
}

fn watch_peers(peers: &[SocketAddr]) -> Result<()> {
    let this = pidfd_open(getpid(), PidfdFlags::empty())?;
    let probes = TcpKeepalive::new().with_time(PROBE_INTERVAL).with_interval(PROBE_INTERVAL);
    for entry in std::fs::read_dir("/proc/self/fd")? {
        let entry = entry?;
        // Closing the copy of a file's descriptor would drop this process's locks on that file.
        let is_socket =
            entry.path().read_link().is_ok_and(|to| to.to_string_lossy().starts_with("socket:"));
        let number = entry.file_name().to_string_lossy().parse()?;
        let Some(Ok(copy)) =
            is_socket.then(|| pidfd_getfd(&this, number, PidfdGetfdFlags::empty()))
        else {
            continue;
        };
        let socket = SockRef::from(&copy);
        if socket
            .peer_addr()
            .ok()
            .and_then(|peer| peer.as_socket())
            .is_some_and(|it| peers.contains(&it))
        {
            socket.set_tcp_keepalive(&probes)?;
            socket.set_tcp_user_timeout(Some(SILENCE))?;
        }
    }
    Ok(())
}
