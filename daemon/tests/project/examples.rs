//! The daemon accepts every example of its configuration.

use std::path::Path;

use blastwall_daemon::config::Config;
use blastwall_daemon::egress::Egress;

use crate::{in_project, read};

fn accept(file: &Path) -> anyhow::Result<Config> {
    let config = Config::load(Some(file))?;
    config.check()?;
    Egress::new(&config.egress, Vec::new(), |_, _| ())?;
    Ok(config)
}

fn accept_text(text: &str) {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    accept(file.path()).unwrap_or_else(|error| panic!("{error:#}, in:\n{text}"));
}

#[test]
fn the_example_file_holds_the_defaults() {
    let example = accept(&in_project("deploy/config.example.toml")).unwrap();
    assert_eq!(format!("{example:#?}"), format!("{:#?}", Config::default()));
}

#[test]
fn the_example_file_is_accepted_with_its_optional_keys_too() {
    let text = read(&in_project("deploy/config.example.toml"));
    // Remarks have a space after the `#`, and keys that are left out have none.
    let enable = |line: &str| match line.strip_prefix('#') {
        Some(key) if !key.starts_with(' ') => format!("{key}\n"),
        _ => format!("{line}\n"),
    };
    let enabled: String = text.lines().map(enable).collect();
    assert_ne!(enabled, text);
    accept_text(&enabled);
}

#[test]
fn the_manuals_examples_are_accepted() {
    let page = read(&in_project("docs/configuration.md"));
    let examples: Vec<_> = page.split("```").filter_map(|b| b.strip_prefix("toml\n")).collect();
    assert!(!examples.is_empty(), "no example was found");
    examples.into_iter().for_each(accept_text);
}
