//! Turns images into templates.

mod archive;
pub mod context;
mod follow;
mod logins;

pub use follow::{Printer, follow, read, succeeded};
pub use logins::RegistryOptions;

use anyhow::Result;
use blastwall_protocol::rest::{CreateTemplate, ImageConfig, Template};
use reqwest::Method;

use crate::client::{Client, named};
use crate::console;

/// A registry's image, or a local one, as a ready template. Progress goes to stderr.
pub async fn ensure(client: &Client, reference: &str) -> Result<Template> {
    ensure_with(client, reference, &RegistryOptions::default().request([reference]).await?).await
}

pub async fn ensure_with(
    client: &Client,
    reference: &str,
    request: &CreateTemplate,
) -> Result<Template> {
    let mut template = submit(client, reference, request.clone()).await?;
    if template.state.is_pending() {
        console::say(format!("Making a template of {}; this happens once", reference.trim()));
        template = follow(client, &template.id).await?;
    }
    succeeded(client, template).await
}

/// Starts the build of an image, or finds the one that has been done.
pub async fn submit(
    client: &Client,
    reference: &str,
    mut request: CreateTemplate,
) -> Result<Template> {
    if is_local(reference) {
        return archive::submit(client, reference.trim(), request).await;
    }
    request.image = Some(reference.trim().into());
    client.post("templates", &request).await
}

pub fn is_local(reference: &str) -> bool {
    archive::SCHEMES.iter().any(|scheme| reference.trim().starts_with(scheme))
}

/// For a request that names an upload, which the daemon no longer needs once it has answered.
pub async fn submit_upload(
    client: &Client,
    upload: &str,
    request: &CreateTemplate,
) -> Result<Template> {
    let template = client.post("templates", request).await;
    // It expires otherwise.
    let _ = client.send(client.bounded(Method::DELETE, &named("uploads", upload))).await;
    template
}

/// What `docker run` would run. Another entry point also drops the image's `CMD`.
pub fn command_line(
    image: &ImageConfig,
    entrypoint: Option<&str>,
    given: &[String],
) -> Vec<String> {
    let (start, default) = match entrypoint {
        None => (image.entrypoint.clone(), image.cmd.as_slice()),
        Some("") => (Vec::new(), &[][..]),
        Some(program) => (vec![program.to_owned()], &[][..]),
    };
    [start.as_slice(), if given.is_empty() { default } else { given }].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_command_replaces_cmd_and_follows_the_entry_point() {
        let words = |text: &str| text.split_whitespace().map(String::from).collect::<Vec<_>>();
        let image =
            ImageConfig { entrypoint: words("e -x"), cmd: words("c"), ..Default::default() };
        for (entrypoint, given, expected) in [
            (None, "", "e -x c"),
            (None, "a b", "e -x a b"),
            (Some("p"), "", "p"),
            (Some("p"), "a", "p a"),
            (Some(""), "a", "a"),
            (Some(""), "", ""),
        ] {
            assert_eq!(command_line(&image, entrypoint, &words(given)), words(expected));
        }
    }
}
