//! Checks a request for a template, and names what it asks for.

use blastwall_oci::Reference;
use blastwall_protocol::rest::{
    ArchiveSource, CommandLine, CreateTemplate, DockerfileSource, RegistryLogin, TemplateSource,
};

use crate::id::{self, Id};
use crate::limits;
use crate::sandbox::{Caller, Error, Result, Scope, check};
use crate::snapshot::Commands;
use crate::template::BuiltIn;

/// No name that a user gives holds it, so none can pass for an image's.
const DERIVED: char = '@';

/// A request that has passed every check which needs no lookup.
pub struct Order {
    pub name: Option<String>,
    pub source: Source,
    pub logins: Vec<RegistryLogin>,
    pub pull: bool,
    pub commands: Commands,
}

pub enum Source {
    Scratch,
    Image(Reference),
    Archive(ArchiveSource),
    Dockerfile(Box<DockerfileSource>),
    Template(String),
}

/// Whoever may start sandboxes or runs may start them from an image.
pub fn may_use_images(caller: &Caller) -> Result<()> {
    let others = [Scope::Templates, Scope::Runs];
    if others.into_iter().any(|scope| caller.has(scope)) {
        return Ok(());
    }
    caller.need(Scope::Sandboxes)
}

pub fn is_derived(name: &str) -> bool {
    name.contains(DERIVED)
}

impl Order {
    pub fn check(caller: &Caller, request: CreateTemplate) -> Result<Self> {
        let CreateTemplate { name, start, ready, after_clone, pull, .. } = request;
        let commands = Commands { start, ready, after_clone };
        // A template's commands, and a Dockerfile's, run whenever it is used, by whichever key.
        let plain = name.is_none() && commands == Commands::default();
        if plain && request.dockerfile.is_none() && request.template.is_none() {
            may_use_images(caller)?;
        } else {
            caller.need(Scope::Templates)?;
        }
        if let Some(name) = &name {
            check::name("name", name)?;
            check::require(BuiltIn::named(name).is_none(), || {
                format!("`name`: `{name}` is built in; choose another")
            })?;
        }
        check_commands(&commands)?;
        let source = match (request.image, request.archive, request.dockerfile, request.template) {
            (Some(image), None, None, None) => Source::image(image.trim())?,
            (None, Some(archive), None, None) => Source::Archive(check_archive(archive)?),
            (None, None, Some(dockerfile), None) => Source::Dockerfile(dockerfile.into()),
            (None, None, None, Some(template)) => Source::Template(template),
            _ => {
                let problem = "give one of `image`, `archive`, `dockerfile` and `template`";
                return Err(Error::Invalid(problem.into()));
            }
        };
        let logins = check_logins(request.credentials, &source)?;
        Ok(Self { name, source, logins, pull, commands })
    }

    /// Whether its name follows from its image, so that an earlier build of it will do.
    pub fn is_reusable(&self) -> bool {
        let image = matches!(self.source, Source::Scratch | Source::Image(_) | Source::Archive(_));
        image && self.name.is_none() && self.commands == Commands::default()
    }

    /// An archive's `sha256` must be known by now.
    pub fn name(&self, build: Id) -> String {
        if !self.is_reusable() {
            return self.name.clone().unwrap_or_else(|| format!("build{DERIVED}{build}"));
        }
        let stem = match &self.source {
            Source::Image(reference) => {
                let last = reference.repository().rsplit('/').next().unwrap_or_default();
                [last].into_iter().chain(reference.tag()).collect::<Vec<_>>().join("-")
            }
            Source::Scratch => "scratch".into(),
            _ => "archive".into(),
        };
        let digest = id::sha256(self.source.reference().unwrap_or_default().as_bytes());
        format!("{}{DERIVED}{}", stem.chars().take(40).collect::<String>(), &digest[..16])
    }

    /// Requests with the same fingerprint can share a build. `upload` is the hash of its bytes.
    pub fn fingerprint(&self, caller: &Caller, upload: Option<&str>) -> String {
        // A Dockerfile's steps run with the key's ceiling and secrets.
        let steps = match &self.source {
            Source::Dockerfile(source) => {
                let source = DockerfileSource { upload_id: String::new(), ..(**source).clone() };
                Some((&caller.key, source))
            }
            _ => None,
        };
        let Self { name, source, logins, pull, commands } = self;
        let (tenant, kind, reference) = (&caller.tenant, source.kind(), source.reference());
        let all = serde_json::json!([
            tenant, name, kind, reference, upload, steps, logins, pull, commands
        ]);
        id::sha256(all.to_string().as_bytes())
    }
}

impl Source {
    fn image(text: &str) -> Result<Self> {
        if text == "scratch" {
            return Ok(Self::Scratch);
        }
        text.parse().map(Self::Image).map_err(|error| Error::Invalid(format!("`image`: {error}")))
    }

    pub fn kind(&self) -> TemplateSource {
        match self {
            Self::Scratch | Self::Image(_) => TemplateSource::Image,
            Self::Archive(_) => TemplateSource::Archive,
            Self::Dockerfile(_) => TemplateSource::Dockerfile,
            Self::Template(_) => TemplateSource::Template,
        }
    }

    pub fn reference(&self) -> Option<String> {
        match self {
            Self::Scratch => Some("scratch".into()),
            Self::Image(reference) => Some(reference.to_string()),
            Self::Archive(ArchiveSource { sha256, tag, .. }) => {
                let tag = tag.as_ref().map(|tag| format!(" {tag}")).unwrap_or_default();
                sha256.as_ref().map(|hash| format!("sha256:{hash}{tag}"))
            }
            Self::Dockerfile(_) => None,
            Self::Template(name) => Some(name.clone()),
        }
    }

    /// The names of those in a policy that the request gives in full.
    pub fn secrets(&self) -> Vec<String> {
        let Self::Dockerfile(dockerfile) = self else { return Vec::new() };
        dockerfile.policy.iter().flat_map(|policy| policy.secrets.values().cloned()).collect()
    }

    pub fn upload(&self) -> Option<&str> {
        match self {
            Self::Archive(archive) => archive.upload_id.as_deref(),
            Self::Dockerfile(dockerfile) => Some(&dockerfile.upload_id),
            _ => None,
        }
    }
}

fn check_archive(mut archive: ArchiveSource) -> Result<ArchiveSource> {
    check::require(archive.upload_id.is_some() || archive.sha256.is_some(), || {
        "`archive` needs `upload_id` or `sha256`".into()
    })?;
    if let Some(hash) = &mut archive.sha256 {
        *hash = hash.trim().to_ascii_lowercase().trim_start_matches("sha256:").into();
        check::require(hash.len() == 64 && hex::decode(&hash).is_ok(), || {
            "`archive.sha256` must be 64 hex digits".into()
        })?;
    }
    if let Some(tag) = &archive.tag {
        check::not_empty("archive.tag", tag.as_bytes(), limits::LABEL_VALUE_BYTES)?;
    }
    Ok(archive)
}

fn check_commands(Commands { start, ready, after_clone }: &Commands) -> Result<()> {
    let probe = ready.as_ref().and_then(|ready| ready.command.as_ref());
    for (field, line) in
        [("start", start.as_ref()), ("ready.command", probe), ("after_clone", after_clone.as_ref())]
    {
        match line {
            None => {}
            Some(CommandLine::Shell(line)) => {
                check::not_empty(field, line.trim().as_bytes(), limits::ARGUMENT_BYTES)?;
            }
            Some(CommandLine::Argv(argv)) => {
                check::require(argv.first().is_some_and(|name| !name.is_empty()), || {
                    format!("`{field}` names no program")
                })?;
                check::arguments(field, argv)?;
            }
        }
    }
    let Some(ready) = ready else { return Ok(()) };
    check::require(start.is_some(), || "`ready` needs `start`".into())?;
    check::require(ready.command.is_some() != ready.port.is_some(), || {
        "`ready` takes either `command` or `port`".into()
    })?;
    check::require(ready.port != Some(0), || "`ready.port` must be from 1 to 65535".into())?;
    let most = limits::READY_SECONDS;
    check::require(ready.timeout_seconds.is_none_or(|it| (1..=most).contains(&it)), || {
        format!("`ready.timeout_seconds` must be from 1 to {most}")
    })
}

/// Writes each registry as a reference does.
fn check_logins(mut logins: Vec<RegistryLogin>, source: &Source) -> Result<Vec<RegistryLogin>> {
    let most = limits::REGISTRY_LOGINS;
    check::require(logins.len() <= most, || format!("`credentials` has more than {most} entries"))?;
    for login in &mut logins {
        let Some(registry) = &mut login.registry else {
            check::require(matches!(source, Source::Image(_)), || {
                "`credentials`: only with `image` can `registry` be left out".into()
            })?;
            continue;
        };
        // A lone word would be read as a repository on Docker Hub, which would get the password.
        let host = registry.trim().to_ascii_lowercase();
        let is_host = !host.contains('/') && (host.contains(['.', ':']) || host == "localhost");
        let parsed = format!("{host}/image").parse::<Reference>().ok().filter(|_| is_host);
        let problem = "`credentials`: `registry` is a host, such as registry.example.com:5000";
        *registry = parsed.ok_or_else(|| Error::Invalid(problem.into()))?.registry().into();
    }
    Ok(logins)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn order(caller: &Caller, request: Value) -> Result<Order> {
        Order::check(caller, serde_json::from_value(request).unwrap())
    }

    #[test]
    fn only_a_plain_image_needs_no_templates_scope() {
        let mut caller = Caller::admin("t");
        caller.scopes = [Scope::Runs].into();
        let image = "registry.example.com/app";
        assert!(order(&caller, json!({"image": image})).unwrap().is_reusable());
        for request in [
            json!({"image": image, "name": "app"}),
            json!({"image": image, "after_clone": "x"}),
            json!({"template": "base"}),
            json!({"dockerfile": {}}),
        ] {
            assert!(matches!(order(&caller, request), Err(Error::ScopeMissing(Scope::Templates))));
        }
    }

    #[test]
    fn a_derived_name_follows_the_reference_and_is_no_name_that_a_user_can_give() {
        let caller = Caller::admin("t");
        let name = |image| order(&caller, json!({"image": image})).unwrap().name(Id::generate());
        let app = name("a.example.com/team/app");
        assert_eq!(app, name(" a.example.com/team/app:latest"));
        assert_ne!(app, name("b.example.com/team/app"));
        assert!(app.starts_with("app-latest@") && check::name("name", &app).is_err(), "{app}");
    }

    #[test]
    fn a_bad_request_names_its_field() {
        let login =
            |registry: Value| json!([{"registry": registry, "username": "u", "password": "p"}]);
        for (request, words) in [
            (json!({}), "give one of"),
            (json!({"image": "UPPER CASE"}), "`image`"),
            (json!({"template": "base", "name": "node"}), "built in"),
            (json!({"template": "base", "start": []}), "`start`"),
            (json!({"template": "base", "ready": {"port": 1}}), "needs `start`"),
            (json!({"template": "base", "start": "x", "ready": {}}), "either"),
            (json!({"archive": {"sha256": "abc"}}), "`archive.sha256`"),
            (json!({"dockerfile": {}, "credentials": login(Value::Null)}), "left out"),
            (json!({"dockerfile": {}, "credentials": login("word".into())}), "is a host"),
        ] {
            let error = order(&Caller::admin("t"), request).err().unwrap().to_string();
            assert!(error.contains(words), "{error}");
        }
    }
}
