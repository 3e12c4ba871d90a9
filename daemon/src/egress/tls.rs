//! Both TLS connections of a host whose requests are seen: the guest's, and the one to the server.
//!
//! The server's certificate is always verified, for the name that the guest looked up. Neither side
//! resumes sessions, so nothing links one connection, or one sandbox, to another.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use blastwall_protocol::rest::{BlockedProtocol, BlockedReason};
use rustls::client::Resumption;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::server::NoServerSessionStorage;
use rustls::sign::SingleCertAndKey;
use rustls::{
    AlertDescription, CertificateError, ClientConfig, ConfigBuilder, RootCertStore, ServerConfig,
};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::timeout;
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};

use super::leaves::Mint;
use super::name::Host;
use super::relay::Stream;
use super::ticket::Ticket;

pub const H2: &[u8] = b"h2";
pub const HTTP_11: &[u8] = b"http/1.1";
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Tls {
    pub mint: Mint,
    server: ConfigBuilder<ServerConfig, rustls::server::WantsServerCert>,
    client: ClientConfig,
}

impl Tls {
    pub fn new(
        certificate_pem: &str,
        key_pem: &str,
        roots: &[CertificateDer<'static>],
    ) -> anyhow::Result<Tls> {
        #[allow(deprecated, reason = "it lacks post-quantum key exchange, which no peer requires")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let mut trusted = RootCertStore::empty();
        trusted.add_parsable_certificates(roots.iter().cloned());
        let mut client = ClientConfig::builder_with_provider(provider.clone())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(trusted)
            .with_no_client_auth();
        client.resumption = Resumption::disabled();
        let mint = Mint::new(certificate_pem, key_pem, &provider)?;
        let server = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .with_no_client_auth();
        Ok(Tls { mint, server, client })
    }

    /// Answers a ClientHello whose server name has been checked.
    pub async fn accept(&self, guest: Stream, ticket: &Ticket) -> io::Result<Secured> {
        let leaf = ticket.session.leaves.get(&ticket.host, &self.mint).map_err(io::Error::other)?;
        let leaf =
            leaf.ok_or_else(|| ticket.refuse(BlockedProtocol::Tls, BlockedReason::LimitReached))?;
        let mut config =
            self.server.clone().with_cert_resolver(Arc::new(SingleCertAndKey::from(leaf)));
        config.alpn_protocols = [H2, HTTP_11, b"http/1.0"].map(Vec::from).into();
        config.session_storage = Arc::new(NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
        match timeout(HANDSHAKE_TIMEOUT, TlsAcceptor::from(Arc::new(config)).accept(guest)).await? {
            Ok(stream) => Ok(Secured(stream.into())),
            // The client distrusts the leaf, or wants a protocol other than HTTP.
            Err(error) if cause(&error).is_some() => {
                Err(ticket.refuse(BlockedProtocol::Tls, BlockedReason::Malformed))
            }
            Err(error) => Err(error),
        }
    }

    pub async fn connect(
        &self,
        server: Stream,
        host: &Host,
        offer: &[&[u8]],
    ) -> io::Result<Secured> {
        let name = ServerName::try_from(host.to_string()).map_err(io::Error::other)?;
        let mut config = self.client.clone();
        config.alpn_protocols = offer.iter().map(|protocol| protocol.to_vec()).collect();
        let connecting = TlsConnector::from(Arc::new(config)).connect(name, server);
        Ok(Secured(timeout(HANDSHAKE_TIMEOUT, connecting).await??.into()))
    }
}

fn cause(error: &io::Error) -> Option<&rustls::Error> {
    error.get_ref()?.downcast_ref()
}

/// Whether the server speaks none of the protocols that it was offered.
pub fn wants_another_protocol(error: &io::Error) -> bool {
    cause(error) == Some(&rustls::Error::AlertReceived(AlertDescription::NoApplicationProtocol))
}

/// What is wrong with the server's certificate, if that is why `connect` failed.
pub fn certificate_fault(error: &io::Error) -> Option<String> {
    match cause(error)? {
        rustls::Error::InvalidCertificate(CertificateError::UnknownIssuer) => {
            Some("its issuer is unknown; the operator can add one to `egress.ca_files`".to_owned())
        }
        rustls::Error::InvalidCertificate(fault) => Some(fault.to_string()),
        _ => None,
    }
}

/// A TLS stream that may end without `close_notify`, as many do. HTTP's own framing shows whether a
/// message is whole.
pub struct Secured(TlsStream<Stream>);

impl Secured {
    pub fn is_h2(&self) -> bool {
        self.0.get_ref().1.alpn_protocol() == Some(H2)
    }
}

impl AsyncRead for Secured {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Poll::Ready(match ready!(Pin::new(&mut self.0).poll_read(cx, buffer)) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(()),
            outcome => outcome,
        })
    }
}

impl AsyncWrite for Secured {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(cx)
    }
}
