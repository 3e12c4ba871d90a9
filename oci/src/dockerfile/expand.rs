//! Quotes, escapes and variables in an instruction's words. They look like a shell's, but no word
//! is split, and the escape character can be chosen.

use std::iter::Peekable;
use std::str::Chars;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::pattern::Wildcard;
use crate::error::{printable, quote};

const MAX_NESTING: usize = 16;
/// Of a value that a pattern is cut from.
const MAX_TRIMMED_BYTES: usize = 4096;
const PATTERN_COST: usize = 64 << 10;

type Outcome<T> = Result<T, String>;
type Input<'a> = Peekable<Chars<'a>>;

/// How many more bytes a Dockerfile may expand to. A few lines could otherwise double a value
/// until it fills the host's memory.
#[derive(Debug)]
pub(super) struct Budget(AtomicUsize);

impl Budget {
    pub fn new() -> Self {
        Self(AtomicUsize::new(32 << 20))
    }

    pub fn spend(&self, bytes: usize) -> Outcome<()> {
        let left = self.0.load(Relaxed).checked_sub(bytes).ok_or("the variables expand too far")?;
        self.0.store(left, Relaxed);
        Ok(())
    }
}

/// Splits at spaces that are neither quoted nor escaped, and keeps the quotes and escapes.
pub(super) fn split_words(text: &str, escape: char) -> Vec<&str> {
    let (mut open, mut escaped) = (None, false);
    let words = text.split(|character: char| {
        match character {
            _ if std::mem::take(&mut escaped) => {}
            _ if character == escape && open != Some('\'') => escaped = true,
            _ if open == Some(character) => open = None,
            '"' | '\'' if open.is_none() => open = Some(character),
            _ => return open.is_none() && character.is_whitespace(),
        }
        false
    });
    words.filter(|word| !word.is_empty()).collect()
}

pub(super) struct Expander<'a> {
    pub escape: char,
    pub lookup: &'a dyn Fn(&str) -> Option<&'a str>,
    pub budget: &'a Budget,
}

impl Expander<'_> {
    pub fn word(&self, text: &str) -> Outcome<String> {
        Ok(self.until(&mut text.chars().peekable(), &[], 0)?.0)
    }

    /// For a here-document, in which quotes are only text.
    pub fn document(&self, text: &str) -> Outcome<String> {
        let (mut input, mut output) = (text.chars().peekable(), String::new());
        while let Some(character) = input.next() {
            match character {
                '$' => output += &self.variable(&mut input, 0)?,
                '\\' => output.push(input.next_if(|next| "$\\".contains(*next)).unwrap_or('\\')),
                _ => output.push(character),
            }
        }
        Ok(output)
    }

    /// Reads through the first of `stops`, which it returns too, or to the end if there are none.
    fn until(&self, input: &mut Input, stops: &[char], depth: usize) -> Outcome<(String, char)> {
        let mut output = String::new();
        while let Some(character) = input.next() {
            match character {
                _ if stops.contains(&character) => return Ok((output, character)),
                _ if character == self.escape => output.extend(input.next()),
                '$' => output += &self.variable(input, depth)?,
                '\'' | '"' => output += &self.quoted(input, character, depth)?,
                _ => output.push(character),
            }
        }
        if stops.is_empty() { Ok((output, '\n')) } else { Err("a `${` has no `}`".into()) }
    }

    fn quoted(&self, input: &mut Input, mark: char, depth: usize) -> Outcome<String> {
        let mut output = String::new();
        loop {
            match input.next().ok_or_else(|| format!("a quote ({mark}) is not closed"))? {
                character if character == mark => return Ok(output),
                character if mark == '\'' => output.push(character),
                '$' => output += &self.variable(input, depth)?,
                character if character == self.escape => {
                    let special = input.next_if(|next| ['"', '$', self.escape].contains(next));
                    output.push(special.unwrap_or(character));
                }
                character => output.push(character),
            }
        }
    }

    /// Starts after the `$`.
    fn variable(&self, input: &mut Input, depth: usize) -> Outcome<String> {
        let braced = input.next_if_eq(&'{').is_some();
        let in_name = |next: &char| next.is_alphanumeric() || *next == '_';
        let name: String = std::iter::from_fn(|| input.next_if(in_name)).collect();
        let value = match (braced, name.is_empty()) {
            (false, true) => "$".to_owned(),
            (false, false) => (self.lookup)(&name).unwrap_or_default().to_owned(),
            (true, true) => return Err("a `${` is not followed by a variable's name".into()),
            (true, false) if depth == MAX_NESTING => return Err("`${` is nested too deeply".into()),
            (true, false) => self.modified(input, &name, depth + 1)?,
        };
        self.budget.spend(value.len()).map(|()| value)
    }

    /// Starts after `${NAME`.
    fn modified(&self, input: &mut Input, name: &str, depth: usize) -> Outcome<String> {
        let value = (self.lookup)(name);
        let colon = input.next_if_eq(&':').is_some();
        let set = value.filter(|value| !(colon && value.is_empty()));
        let value = value.unwrap_or_default();
        let operator = input.next().ok_or("a `${` has no `}`")?;
        let doubled = "#%/".contains(operator) && input.next_if_eq(&operator).is_some();
        let operand = |input: &mut Input| Ok::<_, String>(self.until(input, &['}'], depth)?.0);
        match operator {
            '}' if !colon => Ok(value.into()),
            '-' => operand(input).map(|default| set.map_or(default, String::from)),
            '+' => operand(input).map(|other| if set.is_some() { other } else { String::new() }),
            '?' => {
                let message = operand(input)?;
                let unset = || format!("{} is not set. {}", quote(name), printable(message));
                set.map(String::from).ok_or_else(unset)
            }
            '#' | '%' if !colon => self.trim(value, &operand(input)?, operator == '#', doubled),
            '/' if !colon => {
                let (old, stop) = self.until(input, &['/', '}'], depth)?;
                let new = if stop == '/' { operand(input)? } else { String::new() };
                self.replace(value, &old, &new, doubled)
            }
            _ => Err(format!("this form of `${{{}…}}` is not supported", printable(name))),
        }
    }

    fn trim(&self, value: &str, pattern: &str, prefix: bool, longest: bool) -> Outcome<String> {
        if value.len() > MAX_TRIMMED_BYTES {
            return Err(format!("a pattern is cut from a value of over {MAX_TRIMMED_BYTES} bytes"));
        }
        self.budget.spend(PATTERN_COST + value.len() * value.len() / 16)?;
        let pattern = Wildcard::for_text(pattern)?;
        let cuts = (0..=value.len()).filter_map(|at| value.split_at_checked(at));
        let cuts = cuts.map(|(front, back)| if prefix { (front, back) } else { (back, front) });
        let rests = cuts.filter(|(cut, _)| pattern.matches(cut)).map(|(_, rest)| rest);
        let length = |rest: &&str| rest.len();
        let rest = if longest { rests.min_by_key(length) } else { rests.max_by_key(length) };
        Ok(rest.unwrap_or(value).into())
    }

    fn replace(&self, value: &str, old: &str, new: &str, all: bool) -> Outcome<String> {
        if old.is_empty() || old.contains(['*', '?']) {
            return Err("`${NAME/old/new}` is supported only for an `old` of plain text".into());
        }
        let count = if all { value.matches(old).count() } else { 1 };
        self.budget.spend(value.len() + count * new.len())?;
        Ok(value.replacen(old, new, count))
    }
}
