//! A build's steps, as a Dockerfile.

use axum::Extension;
use axum::extract::State;
use axum::http::StatusCode;
use blastwall_protocol::rest::{
    CommandLine, CreateTemplate, DockerfileSource, ReadyCheck, RegistryLogin,
};
use serde::Deserialize;
use serde_json::json;

use super::{SIZE_VARIABLES, context, unknown, untagged};
use crate::api::Shared;
use crate::api::e2b::{Others, network, refuse_others, unsupported};
use crate::api::extract::{Input, Path};
use crate::api::problem::{Problem, Result};
use crate::sandbox::{Caller, check, excerpt};

/// What the SDKs name when they are given no image.
const BASE_IMAGE: &str = "e2bdev/base";
/// E2B gives every image this user, and starts in its home.
const PROVISION: &str = "USER root
RUN id user || useradd --create-home --shell /bin/bash user || adduser -D user
USER user
WORKDIR /home/user
";

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Steps {
    from_image: Option<String>,
    from_template: Option<String>,
    from_image_registry: Option<Login>,
    force: Option<bool>,
    steps: Vec<Step>,
    start_cmd: Option<String>,
    ready_cmd: Option<String>,
    #[serde(flatten)]
    others: Others,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Login {
    #[serde(rename = "type")]
    kind: String,
    username: String,
    password: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Step {
    #[serde(rename = "type")]
    kind: String,
    args: Vec<String>,
    files_hash: Option<String>,
    force: Option<bool>,
}

pub async fn start(
    State(api): State<Shared>,
    Extension(caller): Extension<Caller>,
    Path((_, id)): Path<(String, String)>,
    Input(asked, _): Input<Steps>,
) -> Result<StatusCode> {
    let (service, builds) = (&api.service, &api.e2b.builds);
    let build = builds.with(&caller, &id, |build| build.clone())?;
    build.started.is_none().then_some(()).ok_or_else(unknown)?;
    refuse_others(&asked.others)?;
    let image =
        asked.from_image.as_deref().filter(|image| image.split(':').next() != Some(BASE_IMAGE));
    let (mut text, user) = match image {
        Some(image) => (format!("FROM {}\n{PROVISION}", word(image)?), "user".to_owned()),
        None => {
            let name = untagged(asked.from_template.as_deref().unwrap_or("base"))?;
            let user = service.find_template(&caller, name).await?.info.user.clone();
            (format!("FROM template:{}\n", word(name)?), user)
        }
    };
    text += &instructions(&asked.steps, user)?;
    for (name, value) in SIZE_VARIABLES.iter().zip(build.size) {
        text.extend(value.map(|value| format!("ENV {name}={value}\n")));
    }
    let credentials =
        asked.from_image_registry.map(|login| credential(login, image)).transpose()?;
    let policy = Some(network::default_policy(service, &caller)?);

    let uploaded = |hash| build.uploads.get(hash).cloned();
    let parts = asked.steps.iter().flat_map(|step| &step.files_hash).map(uploaded);
    let parts: Option<Vec<_>> = parts.collect();
    let parts = parts.ok_or_else(|| Problem::invalid("a step's files were not uploaded"))?;
    let upload_id = context::join(service, &caller, &parts).await?;
    let line = |line: Option<String>| line.filter(|line| !line.is_empty()).map(shell);
    let request = CreateTemplate {
        name: Some(build.name),
        dockerfile: Some(DockerfileSource {
            upload_id: upload_id.clone(),
            text: Some(text),
            no_cache: asked
                .steps
                .iter()
                .map(|step| step.force)
                .chain([asked.force])
                .any(|it| it == Some(true)),
            policy,
            vcpus: build.size[0],
            memory_mib: build.size[1],
            ..DockerfileSource::default()
        }),
        credentials: credentials.into_iter().collect(),
        start: line(asked.start_cmd).map(CommandLine::Argv),
        ready: line(asked.ready_cmd).map(|argv| ReadyCheck {
            command: Some(CommandLine::Argv(argv)),
            ..Default::default()
        }),
        ..CreateTemplate::default()
    };
    let template = api.builds.create(&caller, request, None).await;
    // A build keeps what it needs. After a refusal the parts stay, for another try.
    let parts: Vec<_> = build.uploads.values().filter(|_| template.is_ok()).collect();
    for upload in parts.into_iter().chain([&upload_id]) {
        service.delete_upload(&caller, upload).await.ok();
    }
    let started = Some(template?.id);
    builds.with(&caller, &id, |build| build.started = started)?;
    Ok(StatusCode::ACCEPTED)
}

fn credential(login: Login, image: Option<&str>) -> Result<RegistryLogin> {
    if login.kind != "registry" {
        return Err(unsupported(&format!("logins of the type `{}`", excerpt(&login.kind))));
    }
    let image = image.and_then(|image| image.parse::<blastwall_oci::Reference>().ok());
    let image =
        image.ok_or_else(|| Problem::invalid("`fromImageRegistry` needs a valid `fromImage`"))?;
    let Login { username, password, .. } = login;
    Ok(RegistryLogin { registry: Some(image.registry().into()), username, password })
}

fn shell(line: String) -> Vec<String> {
    vec!["/bin/bash".into(), "-l".into(), "-c".into(), line]
}

fn instructions(steps: &[Step], mut user: String) -> Result<String> {
    let mut text = String::new();
    for Step { kind, args, .. } in steps {
        let given = |index: usize| args.get(index).filter(|argument| !argument.is_empty());
        text += &match (kind.as_str(), &args[..]) {
            ("RUN", [line, ..]) => {
                let run = format!("RUN {}\n", json!(shell(line.clone())));
                match given(1) {
                    Some(other) => format!("USER {}\n{run}USER {user}\n", word(other)?),
                    None => run,
                }
            }
            ("COPY", [from, to, ..]) => {
                let owner = word(given(2).unwrap_or(&user))?;
                let mode = given(3).map(|mode| word(mode)).transpose()?;
                let mode = mode.map(|mode| format!(" --chmod={mode}")).unwrap_or_default();
                format!("COPY --chown={owner}{mode} {}\n", json!([literal(from), literal(to)]))
            }
            ("ENV", pairs) if pairs.len() % 2 == 0 => {
                let one = |pair: &[String]| {
                    Ok(format!("ENV {}={}\n", word(&pair[0])?, quoted(&pair[1])?))
                };
                pairs.chunks(2).map(one).collect::<Result<String>>()?
            }
            ("WORKDIR", [path]) => format!("WORKDIR {}\n", quoted(path)?),
            ("USER", [name, ..]) => {
                user = word(name)?.into();
                format!("USER {user}\n")
            }
            _ => {
                return Err(unsupported(&format!(
                    "the step `{}` with these arguments",
                    excerpt(kind)
                )));
            }
        };
    }
    Ok(text)
}

/// Text that means nothing to a Dockerfile's reader.
fn word(text: &str) -> Result<&str> {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"._-:/@".contains(&byte);
    check::require(!text.is_empty() && text.bytes().all(is_plain), || {
        format!("`{}` cannot be an image, a user, a mode or a variable's name", excerpt(text))
    })?;
    Ok(text)
}

/// Variables in it are expanded, as by E2B.
fn quoted(text: &str) -> Result<String> {
    if text.contains(['\n', '\r']) {
        return Err(unsupported("line breaks in a template's variables and directory"));
    }
    Ok(format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\"")))
}

/// `COPY` reads quotes and variables in its paths, even in JSON.
fn literal(path: &str) -> String {
    let escaped = |c| "\\\"'$".contains(c).then_some('\\').into_iter().chain([c]);
    path.chars().flat_map(escaped).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn text(steps: serde_json::Value) -> Result<String> {
        instructions(&serde_json::from_value::<Vec<Step>>(steps).unwrap(), "user".into())
    }

    #[test]
    fn an_argument_cannot_become_an_instruction() {
        let run = text(json!([{"type": "RUN", "args": ["a\nFROM b", "root"]}])).unwrap();
        assert_eq!(run, "USER root\nRUN [\"/bin/bash\",\"-l\",\"-c\",\"a\\nFROM b\"]\nUSER user\n");
        for (kind, args) in [
            ("USER", vec!["a\nFROM b"]),
            ("ENV", vec!["A", "a\nFROM b"]),
            ("ENV", vec!["A=1 B", "2"]),
            ("COPY", vec!["a", "b", "user --from=c"]),
            ("FROM", vec!["b"]),
        ] {
            assert!(text(json!([{"type": kind, "args": args}])).is_err(), "{kind} {args:?}");
        }
    }
}
