//! Which keys a running daemon can take up, and which keys differ between two files.

use std::collections::{BTreeMap, BTreeSet};

use toml::{Table, Value};

use super::{Config, File};

/// One list gives both the keys' names and the code that copies them.
macro_rules! reloadable {
    ($($($part:ident).+,)*) => {
        const RELOADABLE: &[&[&str]] = &[$(&[$(stringify!($part)),+]),*];

        impl Config {
            /// This configuration, with what can change while the daemon runs taken from `new`.
            pub fn reloaded_from(&self, new: &Self) -> Self {
                let mut merged = self.clone();
                $(merged$(.$part)+.clone_from(&new$(.$part)+);)*
                merged
            }
        }
    };
}

reloadable! {
    cors_origins,
    agent_timeout_seconds,
    defaults.ttl_seconds,
    capacity.wait_seconds,
    retention,
    approvals.timeout_seconds,
    audit,
    log,
    webhooks,
}

/// `renews_tls` says that TLS was on at the start and still is.
pub fn is_reloadable(key: &str, renews_tls: bool) -> bool {
    let parts: Vec<_> = key.split('.').collect();
    match parts[..] {
        ["tls", name] => renews_tls && name.ends_with("_file"),
        _ => RELOADABLE.iter().any(|listed| parts.starts_with(listed)),
    }
}

/// The dotted keys that only one file has, or that have another value in each.
pub fn changed_keys(old: &File, new: &File) -> anyhow::Result<Vec<String>> {
    let (old, new) = (flatten(old.parse()?), flatten(new.parse()?));
    let keys: BTreeSet<_> = old.keys().chain(new.keys()).collect();
    Ok(keys.into_iter().filter(|key| old.get(*key) != new.get(*key)).cloned().collect())
}

fn flatten(table: Table) -> BTreeMap<String, Value> {
    let mut flat = BTreeMap::new();
    for (name, value) in table {
        match value {
            Value::Table(inner) => flat.extend(
                flatten(inner).into_iter().map(|(key, value)| (format!("{name}.{key}"), value)),
            ),
            value => flat.extend([(name, value)]),
        }
    }
    flat
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_is_named_by_its_key_however_the_file_is_laid_out() {
        let file = |text: &str| File::of(text.into()).unwrap();
        let old = file("spare_slots = 1\n[defaults]\nvcpus = 1\nmemory_mib = 512\n");
        let new = file("cors_origins = ['*']\r\ndefaults = {memory_mib = 512, vcpus = 2}\r\n");
        let changed = changed_keys(&old, &new).unwrap();
        assert_eq!(changed, ["cors_origins", "defaults.vcpus", "spare_slots"]);

        let merged = old.parse::<Config>().unwrap().reloaded_from(&new.parse().unwrap());
        assert_eq!((merged.cors_origins.len(), merged.defaults.vcpus), (1, 1));
    }

    #[test]
    fn tls_is_renewed_but_not_switched_by_a_reload() {
        assert!(is_reloadable("tls.key_file", true) && is_reloadable("cors_origins", false));
        assert!(!is_reloadable("tls.key_file", false) && !is_reloadable("tls.local_listen", true));
    }
}
