//! Turns TOML and JSON into one kind of tree, and notes the line of each of its fields.
//! Keys and keywords lose their case here. A key that is given twice is refused, since the second
//! would silently drop the first one's rules.

use std::cell::Cell;
use std::collections::HashMap;
use std::{fmt, io};

use serde::de::{DeserializeSeed, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use crate::text_file::LineStarts;

/// By field, such as `egress.allow[2]`.
pub type Lines = HashMap<String, usize>;

pub struct Mistake {
    pub line: usize,
    pub cause: String,
}

/// Both parsers bound its depth.
struct Node {
    offset: usize,
    shape: Shape,
}

enum Shape {
    Plain(Value),
    List(Vec<Node>),
    Table(Vec<(String, Node)>),
}

pub fn of_toml(text: &str) -> Result<(Value, Lines), Mistake> {
    let table = DeTable::parse(text).map_err(|error| Mistake {
        line: LineStarts::of(text).line(error.span().map_or(0, |span| span.start)),
        cause: error.message().trim().to_owned(),
    })?;
    tidy(toml_node(&Spanned::new(table.span(), DeValue::Table(table.into_inner()))), text)
}

fn toml_node(value: &Spanned<DeValue>) -> Node {
    let shape = match value.get_ref() {
        DeValue::String(text) => Shape::Plain(text.as_ref().into()),
        DeValue::Boolean(flag) => Shape::Plain((*flag).into()),
        // No field takes a number or a date, so these only ever reach an error.
        DeValue::Integer(number) => Shape::Plain(number.as_str().parse().unwrap_or(0_i64).into()),
        DeValue::Float(number) => Shape::Plain(number.as_str().parse().unwrap_or(0.0_f64).into()),
        DeValue::Datetime(date) => Shape::Plain(date.to_string().into()),
        DeValue::Array(items) => Shape::List(items.iter().map(toml_node).collect()),
        DeValue::Table(table) => {
            let mut entries: Vec<_> = table
                .iter()
                .map(|(key, value)| (key.get_ref().to_string(), toml_node(value)))
                .collect();
            entries.sort_by_key(|(_, node)| node.offset);
            Shape::Table(entries)
        }
    };
    Node { offset: value.span().start, shape }
}

pub fn of_json(text: &str) -> Result<(Value, Lines), Mistake> {
    let taken = Cell::new(0);
    let mut parser = serde_json::Deserializer::from_reader(Counted(text.as_bytes(), &taken));
    let root = JsonNode(&taken).deserialize(&mut parser).and_then(|root| {
        parser.end()?;
        Ok(root)
    });
    let root = root.map_err(|error| {
        let message = error.to_string();
        let cause = message.rsplit_once(" at line ").map_or(&*message, |(cause, _)| cause);
        Mistake { line: error.line(), cause: cause.to_owned() }
    })?;
    tidy(root, text)
}

/// `serde_json` gives no positions, but it reads no more than one byte ahead.
struct Counted<'a>(&'a [u8], &'a Cell<usize>);

impl io::Read for Counted<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect(|length| self.1.set(self.1.get() + length))
    }
}

#[derive(Clone, Copy)]
struct JsonNode<'a>(&'a Cell<usize>);

impl JsonNode<'_> {
    fn offset(self) -> usize {
        self.0.get().saturating_sub(1)
    }

    fn plain<E>(self, value: impl Into<Value>) -> Result<Node, E> {
        Ok(Node { offset: self.offset(), shape: Shape::Plain(value.into()) })
    }
}

impl<'de> DeserializeSeed<'de> for JsonNode<'_> {
    type Value = Node;

    fn deserialize<D: serde::Deserializer<'de>>(self, parser: D) -> Result<Node, D::Error> {
        parser.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for JsonNode<'_> {
    type Value = Node;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a JSON value")
    }

    fn visit_unit<E>(self) -> Result<Node, E> {
        self.plain(())
    }

    fn visit_bool<E>(self, value: bool) -> Result<Node, E> {
        self.plain(value)
    }

    fn visit_i64<E>(self, value: i64) -> Result<Node, E> {
        self.plain(value)
    }

    fn visit_u64<E>(self, value: u64) -> Result<Node, E> {
        self.plain(value)
    }

    fn visit_f64<E>(self, value: f64) -> Result<Node, E> {
        self.plain(value)
    }

    fn visit_str<E>(self, value: &str) -> Result<Node, E> {
        self.plain(value)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Node, A::Error> {
        let (offset, mut items) = (self.offset(), Vec::new());
        while let Some(item) = list.next_element_seed(self)? {
            items.push(item);
        }
        Ok(Node { offset, shape: Shape::List(items) })
    }

    fn visit_map<A: MapAccess<'de>>(self, mut table: A) -> Result<Node, A::Error> {
        let (offset, mut entries) = (self.offset(), Vec::new());
        while let Some(key) = table.next_key()? {
            entries.push((key, table.next_value_seed(self)?));
        }
        Ok(Node { offset, shape: Shape::Table(entries) })
    }
}

fn tidy(root: Node, text: &str) -> Result<(Value, Lines), Mistake> {
    let mut tidier = Tidier { starts: LineStarts::of(text), lines: Lines::new() };
    Ok((tidier.value(root, "")?, tidier.lines))
}

struct Tidier {
    starts: LineStarts,
    lines: Lines,
}

/// Far above any real field's length. Without it, one long key would be copied for each item below.
const MAX_FIELD_BYTES: usize = 512;

impl Tidier {
    fn value(&mut self, node: Node, field: &str) -> Result<Value, Mistake> {
        let line = self.starts.line(node.offset);
        if field.len() > MAX_FIELD_BYTES {
            return Err(Mistake { line, cause: "a key is too long, or nested too deeply".into() });
        }
        if self.lines.insert(field.to_owned(), line).is_some() {
            return Err(Mistake { line, cause: format!("`{field}` is given twice") });
        }
        match node.shape {
            Shape::Table(entries) => {
                let mut table = Map::new();
                for (key, node) in entries {
                    let key = if field == "secrets" { key } else { keyword(&key) };
                    let dot = if field.is_empty() { "" } else { "." };
                    let value = self.value(node, &format!("{field}{dot}{key}"))?;
                    table.insert(key, value);
                }
                Ok(table.into())
            }
            // Serde would fill a table's fields from a list, in order.
            Shape::List(_) if is_table(field) => {
                Err(Mistake { line, cause: format!("`{field}` must be a table, not a list") })
            }
            Shape::List(items) => {
                let items = items.into_iter().enumerate();
                items.map(|(index, item)| self.value(item, &format!("{field}[{index}]"))).collect()
            }
            Shape::Plain(Value::String(text)) if takes_keyword(field) => Ok(keyword(&text).into()),
            Shape::Plain(value) => Ok(value),
        }
    }
}

fn keyword(text: &str) -> String {
    text.trim().to_lowercase().replace('-', "_")
}

fn is_table(field: &str) -> bool {
    matches!(field, "egress" | "commands" | "filesystem" | "violations")
        || field.ends_with("].graphql")
        || field.ends_with("].git_push")
}

fn takes_keyword(field: &str) -> bool {
    matches!(field, "egress.mode" | "egress.default" | "commands.default")
        || field.starts_with("violations.")
        || field.contains("].graphql.operations[")
}
