//! Finds the template that a request names, and the size that it asks for.

use std::sync::Arc;

use blastwall_protocol::rest::CreateSandbox;

use super::{Caller, Error, Result, Service, check};
use crate::config::Shape;
use crate::template::{self, BuiltIn, Fault, Template, Variant};

/// How many of the tenant's templates a hint names.
const NAMES_SHOWN: usize = 20;

impl Service {
    pub(super) async fn template_origin(
        &self,
        caller: &Caller,
        request: &CreateSandbox,
    ) -> Result<(Variant, Shape, u32)> {
        check::require(!request.boot, || "`boot` needs `snapshot_id`".into())?;
        let config = self.current();
        let name = request.template.as_deref().unwrap_or(template::BASE);
        let memory_mib = request.memory_mib.or(BuiltIn::memory_mib(name, &config));
        let shape = config.shape(request.vcpus, memory_mib).map_err(Error::Invalid)?;
        let disk_mib = config
            .shapes
            .check_disk(request.disk_mib.unwrap_or(config.defaults.disk_mib))
            .map_err(Error::Invalid)?;
        let template = self.find_template(caller, name).await?;
        Ok((self.templates.variant(template, shape, Some(disk_mib)), shape, disk_mib))
    }

    /// A ready one, by name or id. Another tenant's does not exist.
    pub async fn find_template(&self, caller: &Caller, name: &str) -> Result<Arc<Template>> {
        let found = self.closing.run_until_cancelled(self.templates.find(&caller.tenant, name));
        found.await.ok_or(Error::ShuttingDown)??.ok_or_else(|| self.no_template(caller, name))
    }

    pub fn no_template(&self, caller: &Caller, name: &str) -> Error {
        let own = self.templates.select(|template| template.lineage.tenant == caller.tenant);
        let own = own.iter().take(NAMES_SHOWN).map(|template| template.info.name.as_str());
        let known: Vec<_> = template::BUILT_IN.iter().map(|it| it.name).chain(own).collect();
        Error::TemplateNotFound { name: check::excerpt(name), known: known.join(", ") }
    }
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        match fault {
            Fault::Template(why) => Self::TemplateFailed(why),
            Fault::Host(error) => error.into(),
        }
    }
}
