//! E2B's network settings as an egress policy and added headers.
//!
//! E2B starts from the open internet. Here the start is the operator's default, which is closed.

use std::collections::BTreeMap;
use std::net::IpAddr;

use axum::Extension;
use axum::extract::State;
use axum::http::{HeaderValue, StatusCode};
use blastwall_protocol::rest::{EgressPolicy, Policy, SecretValue};
use ipnet::IpNet;
use serde::Deserialize;
use serde_json::json;

use super::notes::{NETWORK, Note};
use super::{Others, refuse_others, unsupported};
use crate::api::Shared;
use crate::api::extract::{Input, Path};
use crate::api::problem::{Problem, Result};
use crate::limits;
use crate::sandbox::{Caller, Header, Notes, Scope, Service, check, excerpt};

const EVERYWHERE: &str = "0.0.0.0/0";

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Network {
    allow_out: Option<Vec<String>>,
    deny_out: Option<Vec<String>>,
    rules: Option<BTreeMap<String, Vec<Rule>>>,
    pub allow_public_traffic: Option<bool>,
    mask_request_host: Option<String>,
    /// Only where the settings are replaced.
    #[serde(rename = "allow_internet_access")]
    allow_internet_access: Option<bool>,
    /// Ports are always reached on the guest's loopback.
    #[serde(rename = "exposeLocalhostPorts")]
    expose_localhost_ports: Option<bool>,
    #[serde(flatten)]
    others: Others,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Rule {
    transform: Option<Transform>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Transform {
    #[serde(default)]
    headers: BTreeMap<String, SecretValue>,
}

/// The tenant's default. A key that is bound to a policy gets all the egress which that allows.
pub fn default_policy(service: &Service, caller: &Caller) -> Result<Policy> {
    let mut policy = service.default_policy(caller)?;
    if let Some(own) = caller.ceilings.last() {
        policy.egress = own.egress.clone();
    }
    Ok(policy)
}

impl Network {
    pub fn egress(&self, default: EgressPolicy, internet: Option<bool>) -> Result<EgressPolicy> {
        refuse_others(&self.others)?;
        if self.expose_localhost_ports == Some(false) {
            return Err(unsupported("a way to turn `exposeLocalhostPorts` off"));
        }
        let [allowed, denied] = [&self.allow_out, &self.deny_out]
            .map(|list| list.iter().flatten().map(|entry| entry.trim()).collect::<Vec<_>>());
        let most = limits::NETWORK_ENTRIES;
        check::require(allowed.len() + denied.len() <= most, || {
            format!("`allowOut` and `denyOut` may have {most} entries together")
        })?;
        let closes_all = internet == Some(false) || denied.contains(&EVERYWHERE);
        let mut egress = match closes_all {
            true => EgressPolicy { deny: default.deny, ..EgressPolicy::default() },
            false => default,
        };
        let opened: Vec<_> = allowed.iter().filter_map(|entry| range(entry)).collect();
        for entry in denied {
            let Some(closed) = range(entry) else {
                let problem = format!("`denyOut`: `{}` is no address or range", excerpt(entry));
                return Err(Problem::invalid(problem));
            };
            if closes_all {
                continue;
            }
            // There an exception wins, and here the denial would.
            if opened.iter().any(|open| closed.contains(open) || open.contains(&closed)) {
                return Err(unsupported(&format!(
                    "`allowOut` that overlaps `{closed}` in `denyOut`"
                )));
            }
            egress.deny.push(entry.into());
        }
        let names = allowed.contains(&EVERYWHERE).then_some("*");
        egress.allow.extend(allowed.into_iter().chain(names).map(Into::into));
        Ok(egress)
    }

    pub fn headers(&self) -> Result<Vec<Header>> {
        let mut headers = Vec::new();
        for (host, rules) in self.rules.iter().flatten() {
            for (name, value) in
                rules.iter().flat_map(|rule| &rule.transform).flat_map(|it| &it.headers)
            {
                if value.0.contains("${e2b.") {
                    return Err(unsupported("`${e2b.…}` in a header's value"));
                }
                headers.push(Header {
                    host: host.clone(),
                    name: name.clone(),
                    value: value.clone(),
                });
            }
        }
        Ok(headers)
    }

    pub fn masked_host(&self) -> Result<Option<String>> {
        let fits = |host: &String| host.len() <= 255 && HeaderValue::try_from(host).is_ok();
        check::require(self.mask_request_host.iter().all(fits), || {
            "`maskRequestHost` must be a host's name".into()
        })?;
        Ok(self.mask_request_host.clone())
    }

    /// What an inspection gives back.
    pub fn note_in(&self, notes: &mut Notes) {
        let mut fields = json!({
            "allowOut": self.allow_out,
            "denyOut": self.deny_out,
            "allowPublicTraffic": self.allow_public_traffic,
            "maskRequestHost": self.mask_request_host,
        });
        fields.as_object_mut().into_iter().for_each(|all| all.retain(|_, value| !value.is_null()));
        notes.insert(NETWORK.into(), fields.to_string());
    }
}

fn range(text: &str) -> Option<IpNet> {
    text.parse().ok().or_else(|| text.parse::<IpAddr>().ok().map(IpNet::from))
}

pub async fn replace(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
    Input(mut network, _): Input<Network>,
) -> Result<StatusCode> {
    caller.need_within(Scope::Policy)?;
    caller.need_within(Scope::Sandboxes)?;
    let service = &api.service;
    check::require(
        network.allow_public_traffic.is_none() && network.mask_request_host.is_none(),
        || {
            "`allowPublicTraffic` and `maskRequestHost` are given only when a sandbox is created"
                .into()
        },
    )?;
    let default = default_policy(service, &caller)?.egress;
    let egress = network.egress(default, network.allow_internet_access)?;
    let policy = |present| Policy { egress, ..present };
    service.replace_policy_and_headers(&caller, &id, policy, network.headers()?).await?;
    let note = Note::of(service, &id);
    network.allow_public_traffic = note.public_by.is_none().then_some(false);
    network.mask_request_host = note.masked_host;
    service.annotate(&caller, &id, move |notes| network.note_in(notes)).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn settings_narrow_or_add_to_the_default_and_none_is_ignored() {
        let default = json!({"allow": ["a.example.com"], "deny": ["b.example.com"]});
        let egress = |network: serde_json::Value, internet| {
            let network: Network = serde_json::from_value(network).unwrap();
            let egress = network.egress(serde_json::from_value(default.clone()).unwrap(), internet);
            egress.map(|egress| json!(egress)).map_err(|problem| problem.0.detail)
        };
        assert_eq!(egress(json!({"dnsServers": []}), Some(true)), Ok(default.clone()));
        assert_eq!(egress(json!({}), Some(false)).unwrap()["allow"], json!([]));
        let only = json!({"allowOut": ["c.example.com"], "denyOut": [EVERYWHERE]});
        assert_eq!(
            egress(only, None),
            Ok(json!({"allow": ["c.example.com"], "deny": ["b.example.com"]}))
        );
        let less = egress(json!({"denyOut": ["192.0.2.0/24"]}), None).unwrap();
        assert_eq!(less["deny"], json!(["b.example.com", "192.0.2.0/24"]));
        for (network, words) in [
            (json!({"dnsServers": ["192.0.2.1"]}), "`dnsServers`"),
            (json!({"denyOut": ["example.com"]}), "no address"),
            (json!({"allowOut": ["192.0.2.1"], "denyOut": ["192.0.2.0/24"]}), "overlaps"),
        ] {
            assert!(egress(network, None).unwrap_err().contains(words), "{words}");
        }
    }
}
