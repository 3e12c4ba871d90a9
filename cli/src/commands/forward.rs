//! `blastwall forward`. Each local connection gets a tunnel of its own. One that fails is reset,
//! never closed, so that its client cannot take a part of the data for the whole.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use blastwall_protocol::rest::{Sandbox, SocketControl};
use bytes::BytesMut;
use futures::stream::{self, FuturesUnordered};
use futures::{SinkExt, StreamExt};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::protocol::frame::coding::CloseCode;

use crate::client::{ApiError, Client, text_message, unless_silent};
use crate::connection::Connection;
use crate::console::{self, note};
use crate::failure::hinted;

/// Further connections wait in the listener's queue.
const MAX_CONNECTIONS: usize = 256;
const CHUNK: usize = 64 << 10;

const HELP: &str = "\
Examples:
  blastwall forward ID 5432             the same port here
  blastwall forward ID 8080:80 0:6379   another port, and any free one

Prints each local address, in order, and runs until it is interrupted.";

#[derive(clap::Args)]
#[command(after_help = HELP)]
pub struct Args {
    /// The sandbox's id, or a unique start or end of it
    id: String,
    /// A port in the sandbox, after the local one if that differs
    #[arg(value_name = "[LOCAL:]PORT", required = true, value_parser = ports)]
    ports: Vec<(u16, u16)>,
    /// The local address to listen on
    #[arg(long, value_name = "IP", default_value = "127.0.0.1")]
    bind: IpAddr,
    /// Print each address and its port as a line of JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connection: Connection,
}

fn ports(text: &str) -> Result<(u16, u16), &'static str> {
    let (local, remote) = text.split_once(':').unwrap_or((text, text));
    match (local.trim().parse(), remote.trim().parse()) {
        (Ok(local), Ok(remote @ 1..)) => Ok((local, remote)),
        _ => Err("expected PORT or LOCAL:PORT, from 1 to 65535; LOCAL may be 0 for any free port"),
    }
}

pub async fn main(args: Args) -> Result<u8> {
    let client = args.connection.client().await?;
    let id = client.resolve(&args.id).await?;
    let sandbox: Sandbox = client.get(&format!("sandboxes/{id}")).await?;
    if let Some(ended) = sandbox.ended {
        bail!("the sandbox has ended ({})", console::wire_name(ended.reason));
    }
    let mut listeners = Vec::new();
    for &(local, port) in &args.ports {
        let address = SocketAddr::new(args.bind, local);
        let listener = TcpListener::bind(address).await.map_err(|error| {
            let hint = format!("write it as LOCAL:{port}, or 0:{port} for any free port");
            hinted(format!("cannot listen on {address}: {error}"), hint)
        })?;
        listeners.push((listener, port));
    }
    if !args.bind.is_loopback() {
        note("warning", format!("whoever can reach {} needs no key for these ports", args.bind));
    }
    for (listener, port) in &listeners {
        let address = listener.local_addr()?.to_string();
        if args.json {
            console::print_json_line(&serde_json::json!({"address": address, "port": port}))?;
        } else {
            console::print(&address)?;
        }
    }

    let mut arrivals = stream::select_all(listeners.iter().map(|(listener, port)| {
        stream::poll_fn(move |context| listener.poll_accept(context).map(|new| Some((new, *port))))
    }));
    let mut open = FuturesUnordered::new();
    loop {
        tokio::select! {
            Some((accepted, port)) = arrivals.next(), if open.len() < MAX_CONNECTIONS => {
                let (local, _) = accepted.context("cannot accept a connection")?;
                open.push(serve(&client, &id, port, local));
            }
            Some(served) = open.next() => served?,
        }
    }
}

/// Fails only when no later connection could succeed.
async fn serve(client: &Client, sandbox: &str, port: u16, mut local: TcpStream) -> Result<()> {
    let route = format!("sandboxes/{sandbox}/tunnels/{port}");
    let Err(error) = carry(client, &route, &mut local).await else { return Ok(()) };
    let _ = rustix::net::sockopt::set_socket_linger(&local, Some(Duration::ZERO));
    if error.downcast_ref::<ApiError>().is_some_and(|error| error.is("sandbox_ended")) {
        return Err(error);
    }
    // A local client that hangs up is no news.
    if !error.is::<std::io::Error>() {
        note("warning", format!("a connection to port {port} failed: {error:#}"));
    }
    Ok(())
}

async fn carry(client: &Client, route: &str, local: &mut TcpStream) -> Result<()> {
    local.set_nodelay(true)?;
    let (mut sink, mut messages) =
        client.retrying(async || client.socket(route).await).await?.split();
    let (mut reader, mut writer) = local.split();
    let inward = async {
        let mut buffer = BytesMut::with_capacity(CHUNK);
        while reader.read_buf(&mut buffer).await? > 0 {
            sink.send(Message::Binary(buffer.split().freeze())).await.map_err(ApiError::from)?;
            buffer.reserve(CHUNK);
        }
        Ok(sink.send(text_message(&SocketControl::Eof)).await.map_err(ApiError::from)?)
    };
    // Reads on to the daemon's close, which says that all that was sent has reached the guest.
    let outward = async {
        let mut ended = false;
        loop {
            // The daemon's pings stop with the guest's half of the connection.
            let next = messages.next();
            let message = if ended { next.await } else { unless_silent(next).await? };
            match message.transpose().map_err(ApiError::from)? {
                Some(Message::Binary(bytes)) => writer.write_all(&bytes).await?,
                Some(Message::Text(text)) => {
                    if serde_json::from_str(&text).ok() == Some(SocketControl::Eof) {
                        ended = true;
                        writer.shutdown().await?;
                    }
                }
                Some(Message::Close(Some(frame))) => {
                    ensure!(frame.code == CloseCode::Normal && ended, "{}", frame.reason);
                    return Ok(());
                }
                Some(Message::Close(None)) | None => return Err(anyhow!("the tunnel was cut")),
                Some(_) => {}
            }
        }
    };
    tokio::try_join!(inward, outward).map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn port_pairs() {
        for (text, pair) in [("80", (80, 80)), ("8080:80", (8080, 80)), ("0:80", (0, 80))] {
            assert_eq!(ports(text), Ok(pair));
        }
        for text in ["", "0", "80:0", "65536", "1:2:3", "http"] {
            assert!(ports(text).is_err(), "{text}");
        }
    }
}
