//! Connections to a guest's ports, which go through its agent and not its network.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use blastwall_protocol::guest::{Channel, Control, Frame, MAX_DATA, Reply, Request};
use blastwall_protocol::rest;
use chrono::{DateTime, TimeDelta, Utc};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream, ReadBuf};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::activity::Activity;
use super::files::done;
use super::policy::check_interpreter;
use super::{
    Caller, Error, Hold, Idempotency, Result, Scope, Service, Slot, check, deadline, violation,
};
use crate::id::sha256;
use crate::store::PreviewRecord;
use crate::template::{INTERPRETER_PORT, starts_interpreter};

const DEFAULT_PREVIEW_SECONDS: u64 = 3600;
/// How long a guest has to take the last bytes of a client that is gone.
const LINGER: Duration = Duration::from_secs(10);

pub struct Tunnel {
    /// Reads as ended when the guest has closed its side, and also when the tunnel is cut.
    pub stream: Connection,
    /// Tells the two apart: it is cancelled before a cut shows on the stream.
    pub cut: CancellationToken,
    /// Keeps the sandbox awake until dropped. After that, only traffic does.
    pub hold: Hold,
    /// The tunnel is cut when this lapses.
    pub caller: Caller,
}

/// Dropping it closes the guest's end too. On the stream alone, that looks like a half-close.
pub struct Connection {
    stream: DuplexStream,
    _abandon: DropGuard,
    _slot: Slot,
}

impl AsyncRead for Connection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(cx, buffer)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, data)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

/// A preview's token is its origin's first label, and all that it takes to reach the port.
pub struct PreviewToken {
    pub token: String,
    pub expires_at: DateTime<Utc>,
}

impl Service {
    /// Refuses as `dial` would, and wakes nothing.
    pub async fn may_dial(&self, caller: &Caller, id: &str) -> Result<()> {
        caller.need(Scope::Use)?;
        self.control(caller, id).await.map(drop)
    }

    pub async fn dial(&self, caller: &Caller, id: &str, port: u16) -> Result<Tunnel> {
        caller.need(Scope::Use)?;
        self.dial_until(caller, id, port, None).await
    }

    async fn dial_until(
        &self,
        caller: &Caller,
        id: &str,
        port: u16,
        until: Option<DateTime<Utc>>,
    ) -> Result<Tunnel> {
        check_port(port)?;
        let sandbox = self.live(caller, id).await?;
        // The rules may have come since the sandbox was created.
        if port == INTERPRETER_PORT
            && let Ok(template) = sandbox.template()
            && starts_interpreter(&template)
        {
            let stack = sandbox.policy.borrow().clone();
            let own = sandbox.record.borrow().settings.policy.clone();
            check_interpreter(&template, &sandbox.account, &stack, &own).await?;
        }
        let _slot = sandbox.account.admit_connection()?;
        let (agent, _dialling) = sandbox.reach().await?;
        let mut channel = agent.open(&Request::Dial { port }).await.map_err(Error::on_channel)?;
        done(channel.recv().await).inspect_err(violation::check(&sandbox.journal, "a dial"))?;
        let ((stream, mut ours), cut) = (tokio::io::duplex(MAX_DATA), CancellationToken::new());
        let (activity, cutting) = (sandbox.activity.clone(), cut.clone());
        let abandoned = CancellationToken::new();
        let stream = Connection { stream, _abandon: abandoned.clone().drop_guard(), _slot };
        let lapsed = caller.lapsed();
        tokio::spawn(async move {
            let lingered = async {
                abandoned.cancelled().await;
                tokio::time::sleep(LINGER).await;
            };
            tokio::select! {
                _ = lapsed => cutting.cancel(),
                () = lingered => {}
                Ok(()) = relay(channel, &mut ours, &activity, &cutting) => {}
                () = deadline::reached(until) => cutting.cancel(),
            }
        });
        Ok(Tunnel { stream, cut, hold: sandbox.activity.hold(), caller: caller.clone() })
    }

    pub async fn create_preview(
        self: &Arc<Self>,
        caller: &Caller,
        id: &str,
        request: rest::CreatePreview,
        once: Option<Idempotency>,
    ) -> Result<PreviewToken> {
        caller.need(Scope::Use)?;
        check_port(request.port)?;
        let seconds = check::seconds("expires_in_seconds", request.expires_in_seconds)?
            .unwrap_or(DEFAULT_PREVIEW_SECONDS);
        let sandbox = self.live(caller, id).await?;
        let reserved = self.reserve_here(caller, once, 1).await?;
        // Derived, so that a repeated request gets the same one although only its hash is stored.
        let token = hex::encode(&self.vault.derive(&format!("preview {}", reserved.ids[0]))[..20]);
        let (hash, expires_at) =
            (sha256(token.as_bytes()), Utc::now() + TimeDelta::seconds(seconds as i64));
        let record = PreviewRecord {
            tenant: sandbox.tenant.clone(),
            key: caller.key.clone(),
            sandbox_id: sandbox.id,
            port: request.port,
            expires_at,
        };
        self.store.add_preview(&hash, &record).await?;
        let stored = self.store.preview(&hash).await?.ok_or(Error::PreviewNotFound)?;
        Ok(PreviewToken { token, expires_at: stored.expires_at })
    }

    /// The connection is cut when the preview expires, or its key stops working.
    pub async fn dial_preview(&self, token: &str) -> Result<Tunnel> {
        let preview = self.store.preview(&sha256(token.as_bytes())).await?;
        let preview = preview
            .filter(|preview| preview.expires_at > Utc::now())
            .ok_or(Error::PreviewNotFound)?;
        let caller = self.keys.by_id(&preview.key).ok_or(Error::PreviewNotFound)?;
        let id = preview.sandbox_id.to_string();
        let detail = serde_json::json!({"port": preview.port});
        self.audit.note(&preview.tenant, "preview.visited", &id, detail);
        match self.dial_until(&caller, &id, preview.port, Some(preview.expires_at)).await {
            Err(Error::Ended(_) | Error::SandboxNotFound(_) | Error::TenantSuspended) => {
                Err(Error::PreviewNotFound)
            }
            outcome => outcome,
        }
    }
}

fn check_port(port: u16) -> Result<()> {
    check::require(port > 0, || "`port` must be from 1 to 65535".into())
}

/// Carries bytes both ways until each side has finished, or either is gone.
async fn relay(
    channel: Channel,
    client: &mut DuplexStream,
    activity: &Activity,
    cut: &CancellationToken,
) -> io::Result<()> {
    let ((mut sender, mut receiver), (mut reader, mut writer)) =
        (channel.split(), tokio::io::split(client));
    let inward = async {
        let mut buffer = bytes::BytesMut::new();
        loop {
            buffer.reserve(16 * 1024);
            if reader.read_buf(&mut buffer).await? == 0 {
                sender.send(&Control::End).await.ok();
                return io::Result::Ok(());
            }
            activity.touch();
            // A guest that stops reading may still have an answer on its way.
            if sender.send_data(&buffer.split()).await.is_err() {
                return Ok(());
            }
        }
    };
    let outward = async {
        loop {
            match receiver.recv().await {
                Ok(Frame::Data(data)) => writer.write_all(&data).await?,
                Ok(Frame::Message(Reply::End)) => return writer.shutdown().await,
                _ => {
                    cut.cancel();
                    return Err(io::ErrorKind::ConnectionReset.into());
                }
            }
            activity.touch();
        }
    };
    // Either way the tunnel is over, and an error has nobody left to go to.
    tokio::try_join!(inward, outward).ok();
    Ok(())
}
