//! Removes the quotes of one token, and reads the commands that its expansions run.
//!
//! The parser's own word grammar is not used: it is exponential in nested expansions, and finds
//! the end of `$(…)` without regard to comments and here-documents. Here a substitution ends at
//! the first `)` at which the parser accepts it.

use brush_parser::ast::{Command, CompoundCommand, CompoundList, Program};

use super::parse::{Failure, parse};
use super::pieces::{Piece, Value, arithmetic, literal};
use super::tokens::AMBIGUOUS;
use super::{parameter, walk};
use crate::commands::Doubt;
use crate::commands::reading::Reading;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Word,
    /// The right of `=~`, in which operators are text.
    Regex,
    Document,
    Arithmetic,
}

/// The text that is left, and where it stands.
pub struct Cursor<'a> {
    pub rest: &'a str,
    pub in_quotes: bool,
    /// After the operator of a `${…}`, where bash removes quotes and then expands again.
    pub in_operand: bool,
}

pub fn read(reading: &mut Reading, text: &str, kind: Kind) -> Result<Vec<Piece>, Doubt> {
    reading.budget.spend(text.len())?;
    let in_quotes = matches!(kind, Kind::Document | Kind::Arithmetic);
    let cursor = &mut Cursor { rest: text, in_quotes, in_operand: false };
    let mut pieces = Vec::new();
    match kind {
        Kind::Document => cursor.quoted(reading, None, &mut pieces)?,
        Kind::Arithmetic => cursor.arithmetic(reading, None)?,
        Kind::Word | Kind::Regex => {
            while let Some(c) = cursor.next() {
                // The tokenizer took this for quoted, or it would have ended the word.
                if c == '\n' || kind == Kind::Word && " \t;&|()<>".contains(c) {
                    return Err(AMBIGUOUS.into());
                }
                cursor.unquoted(reading, c, &mut pieces)?;
            }
        }
    }
    reading.note_text(&literal(&pieces));
    Ok(pieces)
}

impl<'a> Cursor<'a> {
    pub fn next(&mut self) -> Option<char> {
        let c = self.rest.chars().next()?;
        self.rest = &self.rest[c.len_utf8()..];
        Some(c)
    }

    pub fn eat(&mut self, text: &str) -> bool {
        self.rest.strip_prefix(text).map(|rest| self.rest = rest).is_some()
    }

    /// The text before the next `end` that no backslash escapes.
    fn escaped_until(&mut self, end: char) -> Result<&'a str, Doubt> {
        let start = self.rest;
        loop {
            match self.next().ok_or(AMBIGUOUS)? {
                '\\' => drop(self.next()),
                c if c == end => return Ok(&start[..start.len() - self.rest.len() - 1]),
                _ => {}
            }
        }
    }

    /// Reads what starts with `c`, outside of double quotes or in the operand of a `${…}`.
    pub fn unquoted(
        &mut self,
        reading: &mut Reading,
        c: char,
        pieces: &mut Vec<Piece>,
    ) -> Result<(), Doubt> {
        match c {
            '\\' => pieces.extend(self.next().filter(|c| *c != '\n').map(Piece::Quoted)),
            '\'' => {
                let text;
                (text, self.rest) = self.rest.split_once('\'').ok_or(AMBIGUOUS)?;
                self.single_quoted(text, pieces)?;
            }
            '$' if reading.for_sh && self.rest.starts_with(['\'', '"']) => {
                return Err(AMBIGUOUS.into());
            }
            '$' if self.eat("'") => match decode(self.escaped_until('\'')?)? {
                Some(text) => self.single_quoted(&text, pieces)?,
                None if self.in_operand => return Err(AMBIGUOUS.into()),
                None => pieces.push(Piece::Expanded { value: Value::Text, splits: false }),
            },
            '$' if !self.in_operand && self.rest.starts_with('"') => {}
            '"' => {
                let outside = std::mem::replace(&mut self.in_quotes, true);
                self.quoted(reading, Some('"'), pieces)?;
                self.in_quotes = outside;
            }
            '$' | '`' => pieces.push(self.expansion(reading, c)?),
            '<' | '>' if self.rest.starts_with(['(', '\\']) => return Err(AMBIGUOUS.into()),
            _ => pieces.push(Piece::Bare(c)),
        }
        Ok(())
    }

    fn single_quoted(&self, text: &str, pieces: &mut Vec<Piece>) -> Result<(), Doubt> {
        // In `"${a:-'…'}"`, whether they quote depends on the operator and the shell.
        if self.in_quotes && text.contains(['$', '`', '"', '\'', '\\', '}', '(']) {
            return Err(AMBIGUOUS.into());
        }
        pieces.extend(text.chars().map(Piece::Quoted));
        Ok(())
    }

    fn quoted(
        &mut self,
        reading: &mut Reading,
        end: Option<char>,
        pieces: &mut Vec<Piece>,
    ) -> Result<(), Doubt> {
        loop {
            match self.next() {
                c if c == end => return Ok(()),
                None => return Err(AMBIGUOUS.into()),
                Some('\\') if self.eat("\n") => {}
                Some('\\') if self.rest.starts_with(['$', '`', '\\', end.unwrap_or('$')]) => {
                    pieces.extend(self.next().map(Piece::Quoted));
                }
                Some(c @ ('$' | '`')) => pieces.push(self.expansion(reading, c)?),
                Some(c) => pieces.push(Piece::Quoted(c)),
            }
        }
    }

    /// Reads an expression and the `end` that follows it.
    pub fn arithmetic(&mut self, reading: &mut Reading, end: Option<char>) -> Result<(), Doubt> {
        let (source, outside) = (self.rest, std::mem::replace(&mut self.in_quotes, true));
        let (mut pieces, mut open) = (Vec::new(), 0_usize);
        loop {
            match self.next() {
                c if c == end && open == 0 => break,
                None | Some('\'' | '\\' | ';' | '{' | '}') => return Err(AMBIGUOUS.into()),
                Some('"') => self.quoted(reading, Some('"'), &mut pieces)?,
                Some(c @ ('$' | '`')) => pieces.push(self.expansion(reading, c)?),
                Some(c) => {
                    open += usize::from("([".contains(c));
                    open = open.checked_sub(usize::from(")]".contains(c))).ok_or(AMBIGUOUS)?;
                    pieces.push(Piece::Bare(c));
                }
            }
        }
        // A subscript is expanded twice, and `$((a #))` may be a subshell with a comment.
        let text = literal(&pieces);
        if text.contains(['$', '`', '\'', '\\']) || text.contains(" #") {
            return Err(AMBIGUOUS.into());
        }
        self.in_quotes = outside;
        let length = source.len() - self.rest.len() - end.map_or(0, char::len_utf8);
        arithmetic(reading, &pieces, source[..length].trim());
        Ok(())
    }

    /// Reads what follows a `$` or a backquote.
    fn expansion(&mut self, reading: &mut Reading, opener: char) -> Result<Piece, Doubt> {
        let splits = !self.in_quotes;
        reading.nested(|reading| {
            if opener == '`' {
                self.backquoted(reading)?;
            } else if self.eat("((") {
                self.arithmetic(reading, Some(')'))?;
                let number = Piece::Expanded { value: Value::Number, splits: false };
                return self.eat(")").then_some(number).ok_or_else(|| AMBIGUOUS.into());
            } else if self.eat("(") {
                self.substitution(reading)?;
            } else {
                return parameter::read(self, reading);
            }
            Ok(Piece::Expanded { value: Value::Text, splits })
        })
    }

    fn backquoted(&mut self, reading: &mut Reading) -> Result<(), Doubt> {
        let mut chars = self.escaped_until('`')?.chars().peekable();
        let mut script = String::new();
        while let Some(c) = chars.next() {
            match (c, chars.peek()) {
                ('\\', Some('"' | '\n')) => return Err(AMBIGUOUS.into()),
                ('\\', Some('$' | '`' | '\\')) => script.extend(chars.next()),
                _ => script.push(c),
            }
        }
        walk::read(reading, &script);
        Ok(())
    }

    fn substitution(&mut self, reading: &mut Reading) -> Result<(), Doubt> {
        if let Some(rest) = self.rest.trim_start_matches([' ', '\t', '\n']).strip_prefix(')') {
            self.rest = rest;
            return Ok(());
        }
        // `$(\` and a line that starts with `(` make `$((`.
        if self.rest.starts_with("\\\n")
            && self.rest.trim_start_matches(['\\', '\n']).starts_with('(')
        {
            return Err(AMBIGUOUS.into());
        }
        let mut from = 0;
        while let Some(found) = self.rest[from..].find(')') {
            from += found + 1;
            match parse(&format!("(\n{}", &self.rest[..from]), &mut reading.budget) {
                Ok(program) => {
                    self.rest = &self.rest[from..];
                    return walk::list(reading, only_subshell(&program).ok_or(AMBIGUOUS)?);
                }
                Err(Failure::Syntax { awaited: Some(delimiter), .. }) => {
                    from += self.rest[from..].find(&format!("{delimiter}\n")).unwrap_or(0);
                }
                Err(Failure::Syntax { .. }) => {}
                Err(Failure::Refused(doubt)) => return Err(doubt),
            }
        }
        Err("a substitution in it does not parse".into())
    }
}

fn only_subshell(program: &Program) -> Option<&CompoundList> {
    let [CompoundList(items)] = program.complete_commands.as_slice() else { return None };
    let [item] = items.as_slice() else { return None };
    match (item.0.first.seq.as_slice(), item.0.additional.is_empty()) {
        ([Command::Compound(CompoundCommand::Subshell(subshell), None)], true) => {
            Some(&subshell.list)
        }
        _ => None,
    }
}

/// The value of `$'…'`, unless it has an escape whose result depends on the locale or the version.
fn decode(text: &str) -> Result<Option<String>, Doubt> {
    // A shell without `$'…'` ends the quote there.
    if text.contains('\'') {
        return Err(AMBIGUOUS.into());
    }
    let (mut decoded, mut rest) = (String::new(), text);
    while let Some((before, escape)) = rest.split_once('\\') {
        let number = |skip: usize, most: usize, radix: u32| {
            let digits = escape[skip..].chars().take(most).take_while(|c| c.is_digit(radix));
            let end = skip + digits.count();
            let code = u8::from_str_radix(&escape[skip..end], radix).ok();
            code.filter(|code| (2..127).contains(code)).map(|code| (char::from(code), end))
        };
        let found = match escape.chars().next() {
            Some('n') => Some(('\n', 1)),
            Some('t') => Some(('\t', 1)),
            Some('r') => Some(('\r', 1)),
            Some(c @ ('\\' | '"')) => Some((c, 1)),
            Some('x') => number(1, 2, 16),
            _ => number(0, 3, 8),
        };
        let Some((c, length)) = found else { return Ok(None) };
        decoded += before;
        decoded.push(c);
        rest = &escape[length..];
    }
    Ok(Some(decoded + rest))
}
