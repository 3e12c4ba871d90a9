//! `[templates]`.

use anyhow::{Context, ensure};
use blastwall_oci::Reference;
use serde::Deserialize;

use crate::limits;

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Templates {
    /// Asked in place of Docker Hub: a host, and optionally a path before the repository's.
    pub default_registry: Option<String>,
    pub plain_http_registries: Vec<String>,
    pub layer_cache_mib: u32,
    /// Unpacked.
    pub max_image_mib: u32,
    pub concurrent_builds: u16,
    pub concurrent_builds_per_tenant: u16,
    pub build_timeout_seconds: u64,
}

impl Default for Templates {
    fn default() -> Self {
        Self {
            default_registry: None,
            plain_http_registries: Vec::new(),
            layer_cache_mib: 10240,
            max_image_mib: 20480,
            concurrent_builds: 4,
            concurrent_builds_per_tenant: 2,
            build_timeout_seconds: 3600,
        }
    }
}

impl Templates {
    pub(super) fn check(&self) -> anyhow::Result<()> {
        let mirror = self.default_registry.iter().map(|text| {
            let text = text.trim().trim_end_matches('/');
            ("default_registry", text, text.split('/').next().unwrap_or_default())
        });
        let plain = self.plain_http_registries.iter().map(|text| text.trim());
        for (key, text, host) in mirror.chain(plain.map(|it| ("plain_http_registries", it, it))) {
            let reference = format!("{text}/image").parse::<Reference>().ok();
            reference.filter(|it| it.registry().eq_ignore_ascii_case(host)).with_context(|| {
                format!(
                    "[templates]: `{key}`: {text:?} is not a registry such as \"registry.example.com:5000\""
                )
            })?;
        }
        for (key, value) in [
            ("max_image_mib", self.max_image_mib.into()),
            ("concurrent_builds", self.concurrent_builds.into()),
            ("concurrent_builds_per_tenant", self.concurrent_builds_per_tenant.into()),
            ("build_timeout_seconds", self.build_timeout_seconds),
        ] {
            let most = limits::SECONDS;
            ensure!((1..=most).contains(&value), "[templates]: `{key}` must be from 1 to {most}");
        }
        Ok(())
    }

    /// Where the image is to be pulled from.
    pub fn locate(&self, reference: &Reference) -> blastwall_oci::Result<Reference> {
        let implied = "image".parse::<Reference>()?;
        let written = reference.to_string();
        match (&self.default_registry, written.split_once('/')) {
            (Some(mirror), Some((_, rest))) if reference.registry() == implied.registry() => {
                format!("{}/{rest}", mirror.trim().trim_end_matches('/')).parse()
            }
            _ => Ok(reference.clone()),
        }
    }

    pub fn is_plain_http(&self, registry: &str) -> bool {
        self.plain_http_registries.iter().any(|it| it.trim().eq_ignore_ascii_case(registry))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_mirror(mirror: &str) -> Templates {
        Templates { default_registry: Some(mirror.into()), ..Templates::default() }
    }

    #[test]
    fn only_short_names_go_to_the_default_registry() {
        let settings = with_mirror(" Mirror.example.com/hub/ ");
        settings.check().unwrap();
        let located = |text: &str| settings.locate(&text.parse().unwrap()).unwrap().to_string();
        assert_eq!(located("python:3"), "mirror.example.com/hub/library/python:3");
        assert_eq!(located("other.example.com/app:1"), "other.example.com/app:1");
    }

    #[test]
    fn a_registry_that_would_be_read_as_a_repository_is_refused() {
        for mirror in ["mirror", "https://mirror.example.com", ""] {
            let error = with_mirror(mirror).check().unwrap_err().to_string();
            assert!(error.contains("default_registry"), "{error}");
        }
    }
}
