//! Shows a build's log. All of its text may come from an image, a registry or a guest.

use std::io::IsTerminal;

use anyhow::{Result, anyhow};
use blastwall_protocol::rest::{BuildEvent, BuildFailureReason as Reason, Template, TemplateState};
use indicatif::{HumanBytes, ProgressBar};
use reqwest::Method;
use rustix::stdio::stderr;
use serde::Deserialize;

use crate::ci::inert;
use crate::client::{ApiError, Backoff, Client, Lines, named};
use crate::console;
use crate::failure::hinted;

/// A longer line is shown in pieces.
const LINE_BYTES: usize = 16 << 10;

/// Writes the log to stderr, and gives the template as its build left it.
pub async fn follow(client: &Client, template: &str) -> Result<Template> {
    let mut printer = Printer::default();
    read(client, template, |event| {
        for line in printer.lines(event) {
            let _ = console::write(stderr(), line.as_bytes());
        }
        Ok(())
    })
    .await
}

/// Goes on where it was after a lost connection. `template` must be an id for that to be exact.
pub async fn read(
    client: &Client,
    template: &str,
    mut show: impl FnMut(&BuildEvent) -> Result<()>,
) -> Result<Template> {
    let (route, mut seen, mut backoff) = (named("templates", template), 0, Backoff::default());
    loop {
        let request = client.request(Method::GET, &format!("{route}/logs?skip={seen}"));
        let error = match Lines::open(client, request).await {
            Err(error) => error,
            Ok(mut lines) => loop {
                let line = match lines.next::<serde_json::Value>().await {
                    Ok(Some(line)) if line["type"] == "keepalive" => continue,
                    Ok(Some(line)) => line,
                    Ok(None) => break ApiError::Cut("the log stopped before its end".into()),
                    Err(error) => break error,
                };
                (seen, backoff) = (seen + 1, Backoff::default());
                let event = BuildEvent::deserialize(line)?;
                show(&event)?;
                if let BuildEvent::End { template } = event {
                    return Ok(*template);
                }
            },
        };
        if !client.may_resume(&error) {
            return Err(error.into());
        }
        backoff.wait(error).await?;
    }
}

/// The ready template that an ended build has led to, or why there is none.
pub async fn succeeded(client: &Client, template: Template) -> Result<Template> {
    let Some(failure) = &template.failure else {
        return Ok(match template.state {
            TemplateState::Replaced => client.get(&named("templates", &template.name)).await?,
            _ => template,
        });
    };
    let detail = inert::output(failure.detail.replace('\n', " | ").as_bytes(), false);
    let message = format!("cannot build the template: {detail}");
    Err(match failure.reason {
        Reason::Unauthorized => hinted(
            message,
            "give --registry-user, or put a login under `auths` in ~/.docker/config.json",
        ),
        Reason::RegistryUnavailable => hinted(
            message,
            "try again; a registry without TLS must be in the daemon's `plain_http_registries`",
        ),
        Reason::Interrupted => hinted(message, "try again"),
        _ => anyhow!(message),
    })
}

/// Turns events into lines that can steer neither a terminal nor a CI runner.
#[derive(Default)]
pub struct Printer {
    unfinished: String,
    bar: Option<ProgressBar>,
}

impl Printer {
    pub fn lines(&mut self, event: &BuildEvent) -> Vec<String> {
        if let BuildEvent::Progress { done_bytes, total_bytes } = event {
            if std::io::stderr().is_terminal() {
                let bar = self.bar.get_or_insert_with(ProgressBar::new_spinner);
                let (done, total) = (HumanBytes(*done_bytes), HumanBytes(*total_bytes));
                bar.set_message(format!("{done} of {total}"));
                bar.tick();
            }
            return Vec::new();
        }
        self.bar.take().inspect(ProgressBar::finish_and_clear);
        let whole = match event {
            BuildEvent::Output { text } => {
                self.unfinished.push_str(text);
                let end = self.unfinished.rfind('\n').map_or(0, |at| at + 1);
                if self.unfinished.len() - end > LINE_BYTES { self.unfinished.len() } else { end }
            }
            _ => self.unfinished.len(),
        };
        let output: String = self.unfinished.drain(..whole).collect();
        let mut lines: Vec<_> = output.lines().map(|line| format!("  {line}")).collect();
        if let BuildEvent::Step { text, .. } = event {
            lines.push(console::escape(text));
        }
        lines.iter().map(|line| inert::output(line.as_bytes(), false) + "\n").collect()
    }
}
