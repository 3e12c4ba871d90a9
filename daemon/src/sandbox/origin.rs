//! Finds the template that a request names, and the size that it asks for.

use blastwall_protocol::rest::CreateSandbox;

use super::{Caller, Error, Result, Service, check};
use crate::config::Shape;
use crate::template::{self, Variant};

impl Service {
    pub(super) async fn template_origin(
        &self,
        _caller: &Caller,
        request: &CreateSandbox,
    ) -> Result<(Variant, Shape, u32)> {
        check::require(!request.boot, || "`boot` needs `snapshot_id`".into())?;
        let config = &self.config;
        let shape = config.shape(request.vcpus, request.memory_mib).map_err(Error::Invalid)?;
        let disk_mib = config
            .shapes
            .check_disk(request.disk_mib.unwrap_or(config.defaults.disk_mib))
            .map_err(Error::Invalid)?;
        let name = request.template.as_deref().unwrap_or(template::BASE);
        let missing = || Error::TemplateNotFound {
            name: check::excerpt(name),
            known: self.templates.names().join(", "),
        };
        let variant = self.templates.variant(name, shape, disk_mib).ok_or_else(missing)?;
        Ok((variant, shape, disk_mib))
    }
}
