//! `$name` and `${…}`, whose subscripts, offsets and operands can run commands.

use super::expansion::Cursor;
use super::pieces::{Piece, Value, is_number, literal};
use super::tokens::AMBIGUOUS;
use crate::commands::reading::Reading;
use crate::commands::variables::{is_name, name_at};
use crate::commands::{Doubt, quote};

const SPECIAL: [char; 7] = ['@', '*', '#', '?', '-', '$', '!'];

/// Reads what follows a `$` that opens no substitution.
pub fn read(cursor: &mut Cursor, reading: &mut Reading) -> Result<Piece, Doubt> {
    if cursor.eat("{") {
        return braced(cursor, reading);
    }
    let name = name(cursor, 1);
    let next = cursor.rest;
    let is_ambiguous = match name {
        "" => cursor.in_operand || next.starts_with('[') || next.starts_with("\\\n"),
        "$" => next.starts_with(['(', '{', '[', '\'']),
        // The name goes on in the next line.
        _ => next.strip_prefix("\\\n").is_some_and(|it| !it.starts_with([' ', '\t', '"', '/'])),
    };
    match name {
        _ if is_ambiguous => Err(AMBIGUOUS.into()),
        "" if cursor.in_quotes => Ok(Piece::Quoted('$')),
        "" => Ok(Piece::Bare('$')),
        _ => Ok(expanded(value(name), name == "@", cursor)),
    }
}

fn name<'a>(cursor: &mut Cursor<'a>, most_digits: usize) -> &'a str {
    let rest = cursor.rest;
    let digits = rest.bytes().take(most_digits).take_while(u8::is_ascii_digit).count();
    let name;
    (name, cursor.rest) =
        rest.split_at(name_at(rest).len().max(digits).max(rest.starts_with(SPECIAL).into()));
    name
}

fn value(name: &str) -> Value {
    match name {
        "#" | "?" | "$" => Value::Number,
        _ if is_name(name) => Value::Variable(name.into()),
        _ => Value::Text,
    }
}

fn expanded(value: Value, is_list: bool, cursor: &Cursor) -> Piece {
    Piece::Expanded { splits: value != Value::Number && (is_list || !cursor.in_quotes), value }
}

fn braced(cursor: &mut Cursor, reading: &mut Reading) -> Result<Piece, Doubt> {
    let is_prefixed = cursor.rest.get(1..).is_some_and(|rest| {
        rest.starts_with(|c: char| c.is_ascii_alphanumeric() || "_@*".contains(c))
    });
    let is_length = is_prefixed && cursor.eat("#");
    let is_indirect = is_prefixed && !is_length && cursor.eat("!");
    let name = name(cursor, usize::MAX);
    if name.is_empty() || name.starts_with(['!', '$']) && !cursor.rest.starts_with('}') {
        return Err(AMBIGUOUS.into());
    }
    let is_array = cursor.eat("[@]") || cursor.eat("[*]");
    if !is_array && cursor.eat("[") {
        cursor.arithmetic(reading, Some(']'))?;
    }
    let mut is_list = is_array || is_indirect || name == "@";
    if is_indirect && !(is_array && cursor.rest.starts_with('}')) {
        reading.evaluates(&quote(&format!("${{!{name}}}")));
    }
    if cursor.eat("}") {
        let value = if is_indirect { Value::Text } else { value(name) };
        return Ok(expanded(if is_length { Value::Number } else { value }, is_list, cursor));
    }
    if cursor.rest.starts_with("@P") {
        return Err("it expands a value as a prompt, which can run commands".into());
    }
    let has_colon = cursor.eat(":");
    let mut result = Value::Text;
    if has_colon && !cursor.rest.starts_with(['-', '=', '?', '+']) {
        cursor.arithmetic(reading, Some('}'))?;
    } else {
        let operator = cursor.next().filter(|c| "-=?+#%/^,@".contains(*c)).ok_or(AMBIGUOUS)?;
        let operand = operand(cursor, reading)?;
        is_list |= operand.iter().any(Piece::splits);
        match operator {
            '=' if is_indirect => return Err("it assigns to a computed name".into()),
            '=' => reading.assign(name, None, is_number(&operand)),
            '-' if is_number(&operand) && !is_indirect => result = value(name),
            '@' if literal(&operand).len() != 1 || operand[0] == Piece::Bare('P') => {
                return Err(AMBIGUOUS.into());
            }
            _ => {}
        }
    }
    Ok(expanded(result, is_list, cursor))
}

fn operand(cursor: &mut Cursor, reading: &mut Reading) -> Result<Vec<Piece>, Doubt> {
    let outside = std::mem::replace(&mut cursor.in_operand, true);
    let mut pieces = Vec::new();
    loop {
        match cursor.next().ok_or(AMBIGUOUS)? {
            '}' => break,
            c => cursor.unquoted(reading, c, &mut pieces)?,
        }
    }
    cursor.in_operand = outside;
    reading.note_text(&literal(&pieces));
    Ok(pieces)
}
