//! The `[egress]` table of the configuration file, as written. `Egress::new` checks it.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::Deserialize;

use super::proxy_url::ProxyUrl;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// Addresses, each with an optional port. Empty means the host's own configuration.
    pub resolvers: Vec<String>,
    /// Certificate authorities to trust on top of the host's.
    pub ca_files: Vec<PathBuf>,
    pub private: Vec<Private>,
    /// Lists of rules that a policy names as `@name`.
    pub sets: BTreeMap<String, Vec<String>>,
    /// The operator's ceiling. Absent, it limits nothing.
    pub allow: Option<Vec<String>>,
    pub deny: Vec<String>,
    /// An HTTP proxy that connections go through, once they have passed the policy.
    pub proxy: Option<ProxyUrl>,
    /// Rules for the hosts that are dialled directly all the same.
    pub no_proxy: Vec<String>,
    /// Gives the proxy names, unresolved. It must then keep sandboxes from private addresses itself.
    pub proxy_resolves: bool,
}

/// Permission to reach non-public addresses. Each key that is present narrows it.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Private {
    /// Absent: address literals in `networks`, and no name.
    pub hosts: Option<Vec<String>>,
    /// Absent: any private or loopback address, but no link-local or metadata address.
    pub networks: Option<Vec<String>>,
    pub ports: Option<Vec<u16>>,
    pub tenants: Option<Vec<String>>,
}

impl Settings {
    /// Lets `host` (a name, wildcard, address or range, with an optional port) be non-public.
    pub fn allow_private(&mut self, host: &str) {
        self.private.push(Private { hosts: Some(vec![host.to_owned()]), ..Private::default() });
    }
}
