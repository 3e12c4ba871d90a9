//! Writes each event as one line on standard error, with the fields of the spans around it.
//!
//! Messages and fields may hold a tenant's or a guest's text, so nothing in them can end the line
//! or steer a terminal.

use std::fmt::{Debug, Write as _};
use std::io::Write as _;
use std::sync::atomic::{AtomicBool, Ordering};

use chrono::{SecondsFormat, Utc};
use serde_json::{Map, Value};
use tracing::field::{Field, Visit};
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::Layer;
use tracing_subscriber::layer::Context;
use tracing_subscriber::registry::LookupSpan;

use crate::config::LogFormat;

static JSON: AtomicBool = AtomicBool::new(false);

pub fn set_format(format: LogFormat) {
    JSON.store(format == LogFormat::Json, Ordering::Relaxed);
}

pub struct Lines {
    /// For a person who waits: no time, level or request.
    pub private: bool,
}

#[derive(Default)]
struct Fields {
    message: String,
    named: Vec<(&'static str, Value)>,
}

impl Fields {
    fn set(&mut self, field: &Field, value: Value) {
        match (field.name(), value) {
            ("message", Value::String(text)) => self.message = text,
            // These are for the trace, or say where in a library the line was written.
            (name, _) if name.contains('.') => {}
            (name, value) => self.named.push((name, value)),
        }
    }

    fn text(&self) -> String {
        let mut line = escape(&self.message, |c| c.escape_default().to_string());
        for (name, value) in &self.named {
            write!(line, " {name}={}", json(value)).ok();
        }
        line
    }

    fn json(self, time: String, level: &Level) -> String {
        let mut all: Map<_, _> = self.named.into_iter().map(|(k, v)| (k.to_owned(), v)).collect();
        let level = level.as_str().to_ascii_lowercase();
        let own = [("time", time), ("level", level), ("message", self.message)];
        all.extend(own.map(|(name, text)| (name.into(), text.into())));
        json(&all.into())
    }
}

/// JSON itself escapes only the ASCII controls.
fn json(value: &Value) -> String {
    escape(&value.to_string(), |c| format!("\\u{:04x}", u32::from(c)))
}

fn escape(text: &str, spell: impl Fn(char) -> String) -> String {
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        match c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            true => escaped.push_str(&spell(c)),
            false => escaped.push(c),
        }
    }
    escaped
}

impl Visit for Fields {
    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        self.set(field, format!("{value:?}").into());
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.set(field, value.into());
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.set(field, value.into());
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.set(field, value.into());
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.set(field, value.into());
    }
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Lines {
    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        let mut fields = Fields::default();
        attributes.record(&mut fields);
        if let Some(span) = context.span(id) {
            span.extensions_mut().insert(fields);
        }
    }

    fn on_record(&self, id: &Id, values: &Record<'_>, context: Context<'_, S>) {
        if let Some(span) = context.span(id)
            && let Some(fields) = span.extensions_mut().get_mut::<Fields>()
        {
            values.record(fields);
        }
    }

    fn on_event(&self, event: &Event<'_>, context: Context<'_, S>) {
        let mut fields = Fields::default();
        event.record(&mut fields);
        for span in context.event_scope(event).into_iter().flatten().filter(|_| !self.private) {
            if let Some(outer) = span.extensions().get::<Fields>() {
                fields.named.extend(outer.named.iter().cloned());
            }
        }
        let time = Utc::now().to_rfc3339_opts(SecondsFormat::Micros, true);
        let level = event.metadata().level();
        let line = match (self.private, JSON.load(Ordering::Relaxed)) {
            (true, _) => fields.text(),
            (false, false) => format!("{time} {level:>5} {}", fields.text()),
            (false, true) => fields.json(time, level),
        };
        // A client that has gone takes the pipe to standard error with it.
        std::io::stderr().write_all((line + "\n").as_bytes()).ok();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_text_starts_a_line_or_steers_a_terminal() {
        let forged = "a\n2026-01-01 ERROR \"b\"\r\u{1b}[2J\u{85}\u{2028}";
        let named = vec![("path", forged.into()), ("level", "error".into())];
        let fields = Fields { message: forged.into(), named };
        let (text, json) = (fields.text(), fields.json("now".into(), &Level::INFO));
        assert!([&text, &json].iter().all(|line| line.bytes().all(|c| (32..127).contains(&c))));
        let read: Value = serde_json::from_str(&json).unwrap();
        assert_eq!([&read["message"], &read["path"], &read["level"]], [forged, forged, "info"]);
    }
}
