//! Reads a line as bash does.
//!
//! `brush-parser` finds the tokens and the grammar. It was made to run trusted scripts, so `parse`
//! bounds its work, and `tokens` and `expansion` check its reading against the text: where the
//! two differ, bash might differ too, and the line is not judged.

mod expansion;
mod parameter;
mod parse;
mod pieces;
mod simple;
mod tokens;
mod walk;

pub use pieces::arithmetic_text;
pub use walk::read;
