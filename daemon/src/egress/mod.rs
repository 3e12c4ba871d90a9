//! Everything that leaves a sandbox: the policy, the DNS firewall and the transparent proxy.
//!
//! The socket that a packet arrives on identifies the sandbox; nothing in the packet does. Names are
//! authorised, never addresses learned from them, and a denied name causes no packet on the host.
//! This module imports nothing from the rest of the daemon.

mod address;
mod blocked;
mod dns;
#[doc(hidden)]
pub mod fuzz;
mod gate;
mod http;
pub mod inspect;
mod leaves;
mod ledger;
mod name;
mod opening;
mod oversight;
mod pace;
mod parent;
mod permit;
pub mod policy;
mod private;
mod proxy;
mod proxy_url;
mod pull;
mod relay;
mod report;
mod route;
pub mod secret;
mod session;
mod settings;
mod synthetic;
#[cfg(test)]
mod tests;
mod ticket;
mod tls;
mod upstream;

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};

use blastwall_protocol::rest::{self, BlockedProtocol, BlockedReason};
use rustls::pki_types::CertificateDer;

pub use blocked::BlockedWatch;
pub use gate::Gate;
pub use oversight::{Grounds, Overseer, Ruling};
pub use policy::rule::PolicyError;
pub use policy::{Layer, Layers};
pub use pull::Pull;
pub use session::Session;
pub use settings::{Private, Settings};

/// What all sandboxes share: the operator's rules and the way out.
pub struct Egress {
    sets: policy::index::Sets,
    operator: Layer,
    private: private::PrivateAccess,
    resolver: Arc<upstream::Resolver>,
    parent: Option<Arc<parent::Parent>>,
    tls: OnceLock<tls::Tls>,
    /// While set, no sandbox gets anything new through.
    pub fenced: AtomicBool,
    on_blocked: Box<dyn Fn(BlockedProtocol, BlockedReason) + Send + Sync>,
}

impl Egress {
    /// Checks the settings and reads the host's resolver files. Needs no runtime.
    pub fn new(
        settings: &Settings,
        own_listeners: Vec<SocketAddr>,
        on_blocked: impl Fn(BlockedProtocol, BlockedReason) + Send + Sync + 'static,
    ) -> anyhow::Result<Arc<Egress>> {
        let explain = |error: PolicyError| anyhow::anyhow!(error.with_hint());
        let sets = policy::index::Sets::parse(&settings.sets).map_err(explain)?;
        let resolver = Arc::new(upstream::Resolver::new(&settings.resolvers)?);
        Ok(Arc::new(Egress {
            operator: Layer::compile(settings.allow.as_deref(), &settings.deny, &sets)
                .map_err(explain)?,
            private: private::PrivateAccess::new(&settings.private, &sets, own_listeners)?,
            parent: parent::Parent::of(settings, &sets, resolver.clone())?.map(Arc::new),
            resolver,
            tls: OnceLock::new(),
            fenced: AtomicBool::new(false),
            sets,
            on_blocked: Box::new(on_blocked),
        }))
    }

    /// Takes the authority that guests trust, and the roots that servers are verified against. Until
    /// then, TLS to a host whose requests must be seen is refused.
    pub fn set_trust(
        &self,
        certificate_pem: &str,
        key_pem: &str,
        roots: &[CertificateDer<'static>],
    ) -> anyhow::Result<()> {
        let tls = tls::Tls::new(certificate_pem, key_pem, roots)?;
        self.tls.set(tls).map_err(|_| anyhow::anyhow!("the proxy has an authority already"))
    }

    pub fn sets(&self) -> &policy::index::Sets {
        &self.sets
    }

    pub fn operator(&self) -> &Layer {
        &self.operator
    }

    pub fn compile(&self, policy: &rest::Policy) -> Result<Arc<Layer>, PolicyError> {
        Layer::of(&policy.egress, &self.sets).map(Arc::new)
    }

    /// The egress state of one sandbox.
    ///
    /// `names_file` is loaded if it exists. Otherwise it starts with `inherited`, and is created as
    /// soon as there is a name to keep.
    pub fn session(
        self: &Arc<Self>,
        tenant: &str,
        layers: Layers,
        names_file: PathBuf,
        inherited: &[String],
        overseer: Arc<dyn Overseer>,
    ) -> io::Result<Arc<Session>> {
        let names = synthetic::Names::open(names_file, inherited)?;
        Ok(Arc::new(Session::new(self.clone(), tenant, layers, names, overseer)))
    }
}
