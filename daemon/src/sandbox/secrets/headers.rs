//! Headers that the proxy adds to one sandbox's requests. Their values are sealed like secrets'.

use blastwall_protocol::rest::{self, Policy, SecretValue};

use crate::egress::policy::Scope as Destinations;
use crate::egress::secret::Added;
use crate::limits;
use crate::sandbox::{Caller, Error, Result, Scope, Service, check};
use crate::store::SealedHeader;

pub struct Header {
    /// As in a secret's `hosts`.
    pub host: String,
    pub name: String,
    pub value: SecretValue,
}

impl Service {
    /// Replaces both in one write. `policy` is given the sandbox's present one.
    pub async fn replace_policy_and_headers(
        &self,
        caller: &Caller,
        id: &str,
        policy: impl FnOnce(Policy) -> Policy + Send + 'static,
        headers: Vec<Header>,
    ) -> Result<rest::Sandbox> {
        caller.need_within(Scope::Policy)?;
        let (asking, headers) = (caller.clone(), self.seal_headers(&caller.tenant, headers)?);
        self.change(caller, id, move |owner| {
            Box::pin(async move {
                let mut record = owner.record();
                let policy = policy(record.settings.policy.clone());
                let compiled = owner.service.compile(&policy)?;
                owner.service.authorise(&asking, &policy, &record.settings.policy)?;
                (record.settings.policy, record.settings.headers) = (policy, headers);
                owner.take_up_policy(record, compiled).await
            })
        })
        .await
    }

    pub(in crate::sandbox) fn seal_headers(
        &self,
        tenant: &str,
        headers: Vec<Header>,
    ) -> Result<Vec<SealedHeader>> {
        let most = limits::ADDED_HEADERS;
        check::require(headers.len() <= most, || format!("at most {most} headers can be added"))?;
        let seal = |Header { host, name, value }| {
            self.added(&host, &name, &value.0).map_err(|why| {
                let (name, host) = (check::excerpt(&name), check::excerpt(&host));
                Error::Invalid(format!("the header `{name}` for `{host}`: {why}"))
            })?;
            let sealed = self.vault.seal(&purpose(tenant, &host, &name), &value.0);
            Ok(SealedHeader { host, name, sealed })
        };
        headers.into_iter().map(seal).collect()
    }

    pub(super) fn open_header(&self, tenant: &str, header: &SealedHeader) -> anyhow::Result<Added> {
        let SealedHeader { host, name, sealed } = header;
        let value = self.vault.open(&purpose(tenant, host, name), sealed)?;
        self.added(host, name, &value).map_err(anyhow::Error::msg)
    }

    fn added(&self, host: &str, name: &str, value: &str) -> Result<Added, String> {
        let scope = Destinations::compile(&[host.into()], None, None, self.egress.sets());
        Added::new(scope.map_err(|error| error.to_string())?, name, value)
    }
}

fn purpose(tenant: &str, host: &str, name: &str) -> String {
    format!("header {tenant} {host} {name}")
}
