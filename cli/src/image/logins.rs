//! Registry credentials, from flags or Docker's configuration. The daemon gets only those for
//! registries that the build names.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use blastwall_oci::Reference;
use blastwall_protocol::rest::{CreateTemplate, RegistryLogin};
use serde::Deserialize;

use crate::{console, secret_value, text_file};

const PASSWORD: &str = "BLASTWALL_REGISTRY_PASSWORD";
/// `docker login` files an account's own tokens beside its login, under names that end so.
const ACCOUNT_TOKENS: [&str; 2] = ["/access-token", "/refresh-token"];

#[derive(Default, clap::Args)]
#[command(next_help_heading = "Image")]
pub struct RegistryOptions {
    /// Ask the registry again, even for an image that the daemon has
    #[arg(long)]
    pull: bool,
    /// Log in to the registry of --image, with the password in BLASTWALL_REGISTRY_PASSWORD or else
    /// on standard input [default: from ~/.docker/config.json]
    #[arg(long, value_name = "NAME", requires = "image")]
    registry_user: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct DockerConfig {
    auths: BTreeMap<String, Auth>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Auth {
    /// `USER:PASSWORD` in base64.
    auth: String,
    username: String,
    password: String,
}

impl RegistryOptions {
    /// A request with the credentials for those of `images` that are in a registry.
    pub async fn request<'a>(
        &self,
        images: impl IntoIterator<Item = &'a str>,
    ) -> Result<CreateTemplate> {
        let credentials = match &self.registry_user {
            Some(username) => {
                let password = match std::env::var(PASSWORD) {
                    Ok(password) if !password.is_empty() => password,
                    _ => {
                        secret_value::of_stdin()
                            .await
                            .context("--registry-user needs a password")?
                            .0
                    }
                };
                vec![RegistryLogin { registry: None, username: username.trim().into(), password }]
            }
            None => {
                let remote = images.into_iter().filter(|image| !super::is_local(image));
                stored(&remote.filter_map(registry_of).collect())
            }
        };
        Ok(CreateTemplate { credentials, pull: self.pull, ..CreateTemplate::default() })
    }
}

fn registry_of(image: &str) -> Option<String> {
    let reference = Some(image.trim()).filter(|image| *image != "scratch")?;
    Some(reference.parse::<Reference>().ok()?.registry().to_owned())
}

/// A file that cannot be used must not keep a public image from being pulled.
fn stored(wanted: &BTreeSet<String>) -> Vec<RegistryLogin> {
    let dir = std::env::var_os("DOCKER_CONFIG").filter(|dir| !dir.is_empty()).map(PathBuf::from);
    let path = dir.or_else(|| Some(std::env::home_dir()?.join(".docker")));
    let path = path.map(|dir| dir.join("config.json"));
    let Some(path) = path.filter(|path| !wanted.is_empty() && path.exists()) else {
        return Vec::new();
    };
    text_file::read(&path).and_then(|text| parse(&text, wanted)).unwrap_or_else(|error| {
        console::note("warning", format!("no login is taken from {}: {error:#}", path.display()));
        Vec::new()
    })
}

fn parse(text: &str, wanted: &BTreeSet<String>) -> Result<Vec<RegistryLogin>> {
    // The parser's own message could quote a password.
    let config: DockerConfig = serde_json::from_str(text)
        .map_err(|error| anyhow::anyhow!("line {} is not as Docker writes it", error.line()))?;
    let mut logins = Vec::new();
    for (key, Auth { auth, mut username, mut password }) in config.auths {
        let host = key.trim().rsplit("://").next().and_then(|rest| rest.split('/').next());
        let host = host.filter(|host| host.contains(['.', ':']) || *host == "localhost");
        let registry = host.and_then(|host| registry_of(&format!("{host}/image")));
        let is_wanted = registry.as_ref().is_some_and(|registry| wanted.contains(registry));
        if !is_wanted || ACCOUNT_TOKENS.iter().any(|end| key.ends_with(end)) {
            continue;
        }
        if !auth.is_empty() {
            let pair = BASE64_STANDARD.decode(auth.trim()).ok();
            let pair = pair.and_then(|bytes| String::from_utf8(bytes).ok()).unwrap_or_default();
            let (user, rest) = pair
                .split_once(':')
                .with_context(|| format!("`auth` for {key} is not USER:PASSWORD in base64"))?;
            (username, password) = (user.into(), rest.trim_end_matches(['\r', '\n']).into());
        }
        // An empty entry stands for one that a credential helper keeps.
        if !password.is_empty() {
            logins.push(RegistryLogin { registry, username, password });
        }
    }
    Ok(logins)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_logins_of_the_named_registries_are_taken() {
        let text = r#"{"credsStore": "x", "auths": {
            "https://A.example.com/v1/": {"auth": "dTpwOnEK"}, "b.example.com": {"auth": "!"},
            "https://a.example.com/v1/refresh-token": {"username": "u", "password": "token"},
            "c.example.com:5000": {"username": "v", "password": "w"}, "d.example.com": {}}}"#;
        let wanted = ["a.example.com", "c.example.com:5000", "d.example.com"].map(String::from);
        let logins = parse(text, &wanted.into()).unwrap();
        let pairs: Vec<_> = logins.iter().map(|it| (&*it.username, &*it.password)).collect();
        assert_eq!(pairs, [("v", "w"), ("u", "p:q")]);
        let error = parse(text, &["b.example.com".into()].into()).unwrap_err().to_string();
        assert!(error.contains("b.example.com"), "{error}");
    }
}
