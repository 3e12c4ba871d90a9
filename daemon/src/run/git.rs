//! A git source: what may be named, and what the sandbox that fetches it may reach.

use blastwall_protocol::rest::{EgressRule, GitSource, Policy, RequestRule};
use url::Url;

use crate::limits;
use crate::sandbox::check::{self, require};
use crate::sandbox::{Error, Result};

pub struct Remote(Url);

impl Remote {
    /// Checks all of the source. No error quotes the URL, which may hold a token.
    pub fn of(git: &GitSource) -> Result<Self> {
        check::not_empty("source.git.url", git.url.as_bytes(), limits::RUN_TEXT_BYTES)?;
        let web = |url: &Url| matches!(url.scheme(), "https" | "http");
        let url = Url::parse(git.url.trim()).ok().filter(web).ok_or_else(|| {
            Error::Invalid("`source.git.url` must be like https://git.example.com/app.git".into())
        })?;
        require(url.username().is_empty() && url.password().is_none(), || {
            "`source.git.url` cannot hold credentials; store the token, and name it in `secret`"
                .into()
        })?;
        // Its host and path become a rule, in which other characters could be wildcards.
        let plain = |text: &str, more: &str| {
            text.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c) || more.contains(c))
        };
        let bare = url.query().is_none() && url.fragment().is_none();
        let host = url.host_str().unwrap_or_default();
        require(bare && plain(host, "[]:") && plain(url.path(), "/~%+@"), || {
            "`source.git.url` takes a host and a plain path, with no query or wildcard".into()
        })?;
        require(git.secret.is_none() || url.scheme() == "https", || {
            "`source.git.secret` is sent only over https".into()
        })?;
        git.secret.iter().try_for_each(|name| check::name("source.git.secret", name))?;
        let fits = |name: &str| (1..=limits::USER_BYTES).contains(&name.len()) && plain(name, "@+");
        require(git.username.as_deref().is_none_or(fits), || {
            "`source.git.username` takes letters, digits and `._-@+`".into()
        })?;
        require(git.depth.is_none_or(|depth| i32::try_from(depth).is_ok()), || {
            "`source.git.depth` is too large; 0 fetches all history".into()
        })?;
        check_ref("source.git.ref", &git.reference)?;
        git.base.iter().try_for_each(|base| check_ref("source.git.base", base))?;
        Ok(Self(url))
    }

    pub fn url(&self) -> &str {
        self.0.as_str().trim_end_matches('/')
    }

    /// The two requests of a fetch, and no others. `secret` fills the variable `TOKEN`.
    pub fn policy(&self, secret: Option<&String>) -> Policy {
        let port = self.0.port_or_known_default().unwrap_or(443);
        let host = format!("{}:{port}", self.0.host_str().unwrap_or_default());
        let path = self.0.path().trim_end_matches('/');
        let rule = |method: &str, leaf: &str| {
            let mut paths = vec![format!("{path}/{leaf}")];
            // Some servers redirect to the name with `.git`.
            paths.extend(
                (!path.ends_with(".git") && !path.is_empty()).then(|| format!("{path}.git/{leaf}")),
            );
            let (host, methods, paths) = (host.clone(), Some(vec![method.into()]), Some(paths));
            EgressRule::Request(Box::new(RequestRule {
                host,
                methods,
                paths,
                ..Default::default()
            }))
        };
        let mut policy = Policy::default();
        policy.egress.allow = vec![rule("GET", "info/refs"), rule("POST", "git-upload-pack")];
        policy.secrets.extend(secret.map(|name| ("TOKEN".into(), name.clone())));
        policy
    }
}

/// Leaves nothing that git would read as an option, a refspec or a pattern.
fn check_ref(field: &str, name: &str) -> Result<()> {
    check::not_empty(field, name.as_bytes(), limits::RUN_TEXT_BYTES)?;
    let special = |c: char| c.is_control() || " ~^:?*[\\".contains(c);
    let plain = !name.starts_with(['-', '+']) && !name.contains(special);
    require(plain && !name.contains("..") && !name.contains("@{"), || {
        format!("`{field}` must be a branch, a tag, a full ref or a full commit id")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn remote(url: &str, reference: &str) -> Result<Remote> {
        Remote::of(&GitSource {
            url: url.into(),
            reference: reference.into(),
            ..Default::default()
        })
    }

    #[test]
    fn the_policy_allows_only_a_fetch_of_that_repository() {
        let remote = remote(" https://Git.example.com/a/b/ ", "refs/pull/1/head").unwrap();
        assert_eq!(remote.url(), "https://git.example.com/a/b");
        let rules: Vec<_> =
            remote.policy(None).egress.allow.iter().map(ToString::to_string).collect();
        assert_eq!(
            rules,
            [
                "GET git.example.com:443 /a/b/info/refs,/a/b.git/info/refs",
                "POST git.example.com:443 /a/b/git-upload-pack,/a/b.git/git-upload-pack"
            ]
        );
    }

    #[test]
    fn nothing_but_a_web_address_and_a_name_is_taken() {
        for url in [
            "git@example.com:a.git",
            "ext::sh -c x",
            "file:///a",
            "--upload-pack=x",
            "https://u:token@example.com/a",
            "https://*.example.com/a",
            "https://example.com/**",
            "https://example.com/a?b",
        ] {
            assert!(remote(url, "main").is_err_and(|error| !error.to_string().contains("token@")));
        }
        for name in ["", "--upload-pack=x", "+a", "a:b", "a b", "a\nb", "refs/*", "a..b", "a^"] {
            assert!(remote("https://example.com/a", name).is_err(), "{name}");
        }
    }
}
