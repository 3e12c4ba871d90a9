//! The daemon's own requests to a host that a tenant names, such as a registry.
//!
//! They keep to the rules for a sandbox's addresses and to the operator's `deny` rules. The client
//! resolves nothing itself: it dials only the addresses that `vet` has cleared for a name.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use reqwest::dns::{Addrs, Resolve, Resolving};
use rustls::pki_types::CertificateDer;
use url::Url;

use super::name::{Host, Name};
use super::policy::{Decision, Judge, Refusal};
use super::route::looks_private;
use super::{Egress, Layer, Layers};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);

/// The error says why a name has none.
type Addresses = Result<Vec<IpAddr>, String>;

/// The way out for one build.
#[derive(Clone)]
pub struct Pull {
    egress: Arc<Egress>,
    tenant: Arc<str>,
    /// By name.
    cleared: Arc<Mutex<HashMap<String, Addresses>>>,
}

impl Pull {
    pub fn new(egress: Arc<Egress>, tenant: &str) -> Self {
        Self { egress, tenant: tenant.into(), cleared: Arc::default() }
    }

    /// It follows no redirect. Each URL must pass `vet` before it is requested.
    pub fn client(&self, roots: &[CertificateDer<'static>]) -> reqwest::Result<reqwest::Client> {
        let mut usable = rustls::RootCertStore::empty();
        let mut builder = reqwest::Client::builder()
            .user_agent(concat!("blastwall/", env!("CARGO_PKG_VERSION")))
            .redirect(reqwest::redirect::Policy::none())
            .connect_timeout(CONNECT_TIMEOUT)
            .dns_resolver(Arc::new(self.clone()))
            .tls_built_in_root_certs(false)
            .no_proxy();
        for root in roots.iter().filter(|root| usable.add((*root).clone()).is_ok()) {
            builder = builder.add_root_certificate(reqwest::Certificate::from_der(root)?);
        }
        if let Some(parent) = self.egress.parent.clone() {
            let credentials = parent.credentials.clone();
            let mut proxy = reqwest::Proxy::custom(move |url| {
                let (host, port) = destination(url).ok()?;
                parent.carries(&host, port).then(|| match parent.host {
                    Host::Literal(address) => {
                        format!("http://{}", SocketAddr::new(address, parent.port))
                    }
                    Host::Name(ref name) => format!("http://{name}:{}", parent.port),
                })
            });
            if let Some(credentials) = credentials {
                proxy = proxy.custom_http_auth(credentials);
            }
            builder = builder.proxy(proxy);
        }
        builder.build()
    }

    /// The error says why the URL may not be requested.
    pub async fn vet(&self, url: &Url) -> Result<(), String> {
        let (egress, (host, port)) = (&self.egress, destination(url)?);
        let open = Layer::compile(None, &[], &egress.sets).map_err(|error| error.to_string())?;
        let layers = Layers { ceilings: Vec::new(), sandbox: Arc::new(open) };
        let judge = Judge { operator: egress.operator(), layers: &layers };
        let denied = || format!("the operator's rules deny {host}");
        let private = || {
            format!(
                "{host} has no public address, and neither `[[egress.private]]` nor --allow-private names it"
            )
        };
        if let Decision::Deny(Refusal { rule: Some(_), .. }) = judge.admit(&host, port) {
            return Err(denied());
        }
        let parent = egress.parent.as_ref().filter(|parent| parent.carries(&host, port));
        let found = match &host {
            Host::Literal(address) => vec![*address],
            Host::Name(name) if parent.is_some_and(|it| it.resolves(name, Some(port))) => {
                return if looks_private(name) { Err(private()) } else { Ok(()) };
            }
            Host::Name(name) => match self.addresses_of(name).await {
                Ok(found) => found,
                // The proxy would find an address that nothing has checked.
                Err(why) if parent.is_some() => return Err(why),
                Err(why) => {
                    self.cleared.lock().insert(name.to_string(), Err(why));
                    return Ok(());
                }
            },
        };
        let local = egress.private.host_addresses().map_err(|error| error.to_string())?;
        let (mut cleared, mut refusal) = (Vec::new(), None);
        for address in found {
            let to = SocketAddr::new(address.to_canonical(), port);
            match judge.address(to) {
                Err(_) => refusal = Some(denied()),
                Ok(()) if egress.private.permits(&self.tenant, &host, to, &local) => {
                    cleared.push(to.ip());
                }
                Ok(()) => refusal = Some(private()),
            }
        }
        // The proxy is given the name, and may pick any of its addresses.
        if let Some(why) = refusal.filter(|_| cleared.is_empty() || parent.is_some()) {
            return Err(why);
        }
        cleared.sort_by_key(IpAddr::is_ipv6);
        self.cleared.lock().insert(host.to_string(), Ok(cleared));
        Ok(())
    }

    async fn addresses_of(&self, name: &Name) -> Addresses {
        match self.egress.resolver.resolve(name).await {
            Ok(found) if found.is_empty() => Err(format!("{name} has no address")),
            found => found.map_err(|error| format!("cannot resolve {name}: {error}")),
        }
    }
}

impl Resolve for Pull {
    fn resolve(&self, name: reqwest::dns::Name) -> Resolving {
        let this = self.clone();
        Box::pin(async move {
            let name = Name::parse(name.as_str())?;
            let proxy = this.egress.parent.as_ref().map(|parent| &parent.host);
            let cleared = this.cleared.lock().get(name.as_str()).cloned();
            let found = match cleared {
                Some(cleared) => cleared?,
                None if proxy == Some(&Host::Name(name.clone())) => {
                    this.addresses_of(&name).await?
                }
                None => return Err(format!("{name} has not been cleared").into()),
            };
            Ok(Box::new(found.into_iter().map(|address| SocketAddr::new(address, 0))) as Addrs)
        })
    }
}

fn destination(url: &Url) -> Result<(Host, u16), String> {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    let host = Host::parse(host).map_err(|error| format!("the host is not usable: {error}"))?;
    Ok((host, url.port_or_known_default().ok_or("the URL has no port")?))
}
