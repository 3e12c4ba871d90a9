//! A tunnel from the host to a TCP port in the guest. Each direction ends on its own.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::pin::pin;
use std::time::Duration;

use blastwall_protocol::guest::{
    Channel, Control, Frame, MAX_DATA, Receiver, Reply, Sender, addresses,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::net::tcp::{ReadHalf, WriteHalf};

use crate::failure;

const OWN_ADDRESSES: [IpAddr; 3] = [
    IpAddr::V4(Ipv4Addr::LOCALHOST),
    IpAddr::V6(Ipv6Addr::LOCALHOST),
    IpAddr::V4(addresses::GUEST),
];
/// A listener with a full backlog neither accepts nor refuses.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const FIRST_BUFFER: usize = 4096;

pub async fn serve(channel: Channel, port: u16) {
    // An error here means that the host has left, so there is nobody to tell.
    let _ = tunnel(channel, &OWN_ADDRESSES, port).await;
}

async fn tunnel(mut channel: Channel, addresses: &[IpAddr], port: u16) -> io::Result<()> {
    let mut socket = match connect(addresses, port).await {
        Ok(socket) => socket,
        Err(error) => {
            let failure = failure::from_io(format_args!("connect to port {port}"), &error);
            return channel.send(&Reply::Failed(failure)).await;
        }
    };
    socket.set_nodelay(true)?;
    channel.send(&Reply::Done).await?;
    let (sender, mut receiver) = channel.split();
    let (from_server, to_server) = socket.split();
    let mut download = pin!(download(from_server, sender, port));
    {
        let mut upload = pin!(upload(&mut receiver, to_server));
        tokio::select! {
            outcome = &mut upload => outcome?,
            outcome = &mut download => return if outcome? { upload.await } else { Ok(()) },
        }
    }
    tokio::select! {
        outcome = download => outcome.map(drop),
        _closed = receiver.recv::<Control>() => Ok(()),
    }
}

/// Of several errors, gives the first address's.
async fn connect(addresses: &[IpAddr], port: u16) -> io::Result<TcpStream> {
    let mut first = None;
    for &address in addresses {
        match tokio::time::timeout(CONNECT_TIMEOUT, TcpStream::connect((address, port))).await? {
            Ok(socket) => return Ok(socket),
            Err(error) => first = first.or(Some(error)),
        }
    }
    Err(first.unwrap_or_else(|| io::ErrorKind::AddrNotAvailable.into()))
}

async fn upload(receiver: &mut Receiver, mut server: WriteHalf<'_>) -> io::Result<()> {
    // A server may answer and close before it has read everything. Its answer must still arrive.
    let mut listening = true;
    while let Frame::Data(data) = receiver.recv::<Control>().await? {
        listening = listening && server.write_all(&data).await.is_ok();
    }
    let _ = server.shutdown().await;
    Ok(())
}

/// Whether the server ended its side in good order.
async fn download(mut server: ReadHalf<'_>, mut sender: Sender, port: u16) -> io::Result<bool> {
    let mut buffer = vec![0; FIRST_BUFFER];
    loop {
        match server.read(&mut buffer).await {
            Ok(0) => return sender.send(&Reply::End).await.map(|()| true),
            Ok(count) => {
                sender.send_data(&buffer[..count]).await?;
                if count == buffer.len() {
                    buffer.resize(MAX_DATA, 0);
                }
            }
            Err(error) => {
                let failure = failure::from_io(format_args!("read from port {port}"), &error);
                return sender.send(&Reply::Failed(failure)).await.map(|()| false);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use blastwall_protocol::guest::FailureKind;
    use tokio::net::{TcpListener, TcpSocket};

    use super::*;
    use crate::files::tests::{Host, message, read_to_end};

    const LOOPBACK: [IpAddr; 2] =
        [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V4(Ipv4Addr::new(127, 0, 0, 2))];

    #[tokio::test]
    async fn either_side_can_end_first_on_a_later_address() {
        let mut host = Host::new().await;
        let listener = TcpListener::bind((LOOPBACK[1], 0)).await.unwrap();
        let port = listener.local_addr().unwrap().port();
        for server_first in [false, true] {
            let (mut ours, theirs) = host.pair().await;
            let served = tokio::spawn(tunnel(theirs, &LOOPBACK, port));
            let (mut server, _) = listener.accept().await.unwrap();
            assert_eq!(message(&mut ours).await, Reply::Done);
            for servers_turn in [server_first, !server_first] {
                if servers_turn {
                    server.write_all(b"answer").await.unwrap();
                    server.shutdown().await.unwrap();
                    assert_eq!(read_to_end(&mut ours).await, b"answer");
                } else {
                    ours.send_data(b"question").await.unwrap();
                    ours.send(&Control::End).await.unwrap();
                    let mut heard = Vec::new();
                    server.read_to_end(&mut heard).await.unwrap();
                    assert_eq!(heard, b"question");
                }
            }
            served.await.unwrap().unwrap();
        }
    }

    #[tokio::test]
    async fn a_port_without_a_listener_is_refused() {
        let reserved = TcpSocket::new_v4().unwrap();
        reserved.bind((LOOPBACK[0], 0).into()).unwrap();
        let mut host = Host::new().await;
        let (mut ours, theirs) = host.pair().await;
        tunnel(theirs, &LOOPBACK[..1], reserved.local_addr().unwrap().port()).await.unwrap();
        let Reply::Failed(failure) = message(&mut ours).await else { panic!("it connected") };
        assert_eq!(failure.kind, FailureKind::ConnectionRefused);
    }
}
