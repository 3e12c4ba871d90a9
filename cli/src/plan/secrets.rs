//! `--secret`. People put a value where its name belongs, so a message repeats nothing of a flag
//! but a variable's name, and not even that if it is some variable's value.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result};
use blastwall_protocol::rest::{Action, CheckPolicy, CreateSecret, EgressRule, Policy, Secret};
use reqwest::Method;

use crate::client::{ApiError, Client, named, random_token};
use crate::console::note;
use crate::failure::hinted;
use crate::secret_value::{self, Environment};

const PREFIX: &str = "tmp-";
const RANDOM_DIGITS: usize = 16;
/// A shorter value could be in a command by chance.
const DISTINCT_BYTES: usize = 8;
const DELETE_LIMIT: Duration = Duration::from_secs(10);
const FORMS: &str = "write NAME@HOST to take the value from your variable NAME, or NAME=STORED \
                     for a secret that `blastwall secret ls` shows";

/// Both maps are by variable.
#[derive(Default)]
pub struct Secrets {
    temporary: BTreeMap<String, CreateSecret>,
    stored: BTreeMap<String, String>,
    /// How many of the temporary ones the daemon may have.
    sent: Cell<usize>,
}

impl Secrets {
    pub fn of(flags: &[String], environment: &Environment) -> Result<Self> {
        let mut secrets = Self::default();
        flags.iter().try_for_each(|flag| secrets.add(flag.trim(), environment))?;
        Ok(secrets)
    }

    fn add(&mut self, flag: &str, environment: &Environment) -> Result<()> {
        let (name, rest) = flag.split_at(flag.find(['@', '=']).unwrap_or(flag.len()));
        let name = name.trim_end();
        if !secret_value::is_variable(name) || rest.len() < 2 {
            return Err(hinted("--secret takes NAME@HOST or NAME=STORED", FORMS));
        }
        let twice = || hinted(format!("--secret gives {name} two values"), FORMS);
        let (is_stored, rest) = (rest.starts_with('='), rest[1..].trim());
        if is_stored {
            let known = self.stored.entry(name.to_owned()).or_insert_with(|| rest.to_owned());
            let clashes = *known != rest || self.temporary.contains_key(name);
            return if clashes { Err(twice()) } else { Ok(()) };
        }
        if self.stored.contains_key(name) {
            return Err(twice());
        }
        let secret = CreateSecret {
            name: temporary_name(name)?,
            value: secret_value::of_variable(name, environment).context("cannot use --secret")?,
            hosts: Vec::new(),
            methods: None,
            paths: None,
            temporary: true,
        };
        let hosts = &mut self.temporary.entry(name.to_owned()).or_insert(secret).hosts;
        hosts.extend(rest.split(',').map(|host| host.trim().to_owned()));
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.temporary.is_empty() && self.stored.is_empty()
    }

    /// Refuses variables and words that would show the sandbox what it is not to see.
    pub fn keep_out_of<'a>(
        &self,
        env: &'a BTreeMap<String, String>,
        words: impl IntoIterator<Item = &'a String>,
    ) -> Result<()> {
        let mut names = self.temporary.keys().chain(self.stored.keys());
        if let Some(name) = names.find(|name| env.contains_key(*name)) {
            return Err(hinted(
                format!("both --secret and --env set {name}"),
                "leave out the --env: --secret sets the variable, to a placeholder",
            ));
        }
        for text in env.values().chain(words) {
            for (name, CreateSecret { value, .. }) in &self.temporary {
                if value.0.len() >= DISTINCT_BYTES && text.contains(&value.0) {
                    return Err(hinted(
                        format!("the command or an --env holds the value of {name}"),
                        format!("keep your shell from expanding it, as in -c '… ${name}'"),
                    ));
                }
            }
        }
        Ok(())
    }

    /// Stores the temporary ones, and adds all of them and their hosts to the policy.
    pub async fn attach(&self, client: &Client, policy: &mut Policy) -> Result<()> {
        if !self.stored.is_empty() {
            // Listed, since a lookup would send what may be a value in a URL.
            let known: Vec<Secret> = client.all("secrets").await?;
            for (variable, name) in &self.stored {
                let secret = known.iter().find(|secret| secret.name == *name).ok_or_else(|| {
                    hinted(format!("what follows --secret {variable}= is no stored secret"), FORMS)
                })?;
                grant(client, policy, (variable, name), &secret.hosts).await;
            }
        }
        for (index, (variable, secret)) in self.temporary.iter().enumerate() {
            let stored = client.post::<Secret>("secrets", secret).await;
            let refusal = stored.as_ref().err().and_then(|error| error.downcast_ref::<ApiError>());
            // The name is ours alone, so it exists only if an earlier attempt got through.
            if !refusal.is_some_and(|refusal| refusal.is("secret_exists")) {
                stored.with_context(|| format!("cannot use --secret {variable}"))?;
            }
            self.sent.set(index + 1);
            grant(client, policy, (variable, &secret.name), &secret.hosts).await;
        }
        Ok(())
    }

    pub async fn discard(&self, client: &Client) {
        for CreateSecret { name, .. } in self.temporary.values().take(self.sent.take()) {
            let request = client.request(Method::DELETE, &named("secrets", name));
            match client.send(request.timeout(DELETE_LIMIT)).await {
                Err(error) if !error.is("secret_not_found") => {
                    note("warning", format!("the secret {name} is left to expire: {error}"));
                }
                _ => {}
            }
        }
    }
}

async fn grant(
    client: &Client,
    policy: &mut Policy,
    (variable, secret): (&str, &str),
    hosts: &[String],
) {
    policy.secrets.insert(variable.to_owned(), secret.to_owned());
    for host in hosts {
        let rule = EgressRule::from(host);
        if !policy.egress.allow.contains(&rule) && !is_narrowed(client, policy, host).await {
            policy.egress.allow.push(rule);
        }
    }
}

/// Whether the policy allows some of the host's requests. A rule for the whole host would undo that.
async fn is_narrowed(client: &Client, policy: &Policy, host: &str) -> bool {
    let mut narrowed = Policy::default();
    for rule in &policy.egress.allow {
        if let EgressRule::Request(rule) = rule {
            narrowed.egress.allow.push(rule.host.as_str().into());
        }
    }
    if narrowed.egress.allow.is_empty() {
        return false;
    }
    let (policy, host) = (Some(narrowed), Some(host.to_owned()));
    match client.check_policy(&CheckPolicy { policy, host, ..CheckPolicy::default() }).await {
        Ok(checked) => checked.decision.is_none_or(|decision| decision.action == Action::Allow),
        // The daemon judges single hosts, and this may be a wildcard or a set.
        Err(_) => {
            note(
                "note",
                "--secret allows no host that may widen the policy's request rules; --allow does",
            );
            true
        }
    }
}

/// Holds the variable's name, by which a reader of events and receipts knows it.
fn temporary_name(variable: &str) -> Result<String> {
    let label = variable.to_lowercase().replace('_', "-");
    Ok(format!("{PREFIX}{label:.32}-{}", &random_token()?[..RANDOM_DIGITS]))
}

fn is_temporary(name: &str) -> bool {
    let random = name.strip_prefix(PREFIX).and_then(|rest| rest.rsplit_once('-'));
    random.is_some_and(|(_, digits)| {
        digits.len() == RANDOM_DIGITS && digits.bytes().all(|byte| byte.is_ascii_hexdigit())
    })
}

/// Takes out the secrets that `--secret NAME@HOST` made, which will be gone when the policy is used.
pub fn drop_temporary(policy: &mut Policy) {
    for (variable, _) in policy.secrets.extract_if(.., |_, name| is_temporary(name)) {
        note("note", format!("the policy leaves out {variable}; give its --secret again"));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const VALUE: &str = "ghp_0123456789";

    fn parse(flags: &[&str]) -> Result<Secrets> {
        let environment =
            [("TOKEN".into(), format!("{VALUE}\r\n").into()), ("B".into(), VALUE.into())];
        let flags: Vec<_> = flags.iter().map(ToString::to_string).collect();
        Secrets::of(&flags, &environment.into())
    }

    #[test]
    fn one_name_gathers_its_hosts() {
        let secrets = parse(&["TOKEN@a.test", "TOKEN@b.test:8443, @set", "KEY=prod"]).unwrap();
        let secret = &secrets.temporary["TOKEN"];
        assert_eq!(secret.hosts, ["a.test", "b.test:8443", "@set"]);
        assert_eq!(secret.value.0, VALUE);
        assert!(is_temporary(&secret.name) && !is_temporary("tmp-token"));
        assert_eq!(secrets.stored["KEY"], "prod");
    }

    #[test]
    fn no_refusal_repeats_a_value() {
        let expanded = format!("{VALUE}@a.test");
        for flags in [&[VALUE][..], &[&expanded], &["@a.test"], &["TOKEN@"], &["B@a.test", "B=b"]] {
            let error = format!("{:#}", parse(flags).err().unwrap());
            assert!(error.contains("--secret") && !error.contains(VALUE), "{error}");
        }
    }

    #[test]
    fn a_value_is_kept_out_of_the_command() {
        let (secrets, none) = (parse(&["TOKEN@a.test"]).unwrap(), BTreeMap::new());
        assert!(secrets.keep_out_of(&none, [&"echo $TOKEN".to_owned()]).is_ok());
        assert!(secrets.keep_out_of(&none, [&format!("echo {VALUE}")]).is_err());
        assert!(secrets.keep_out_of(&[("TOKEN".into(), "x".into())].into(), []).is_err());
        assert!(secrets.keep_out_of(&[("OTHER".into(), VALUE.into())].into(), []).is_err());
    }
}
