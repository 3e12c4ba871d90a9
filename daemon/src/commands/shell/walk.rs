//! Visits every command and every word of a parsed line.
//!
//! A word that cannot be read is a doubt and the walk goes on, so that a denied command is still
//! found beside it.

use brush_parser::ast::{
    self, BinaryPredicate, Command, CompoundCommand, CompoundList, ExtendedTestExpr, RedirectList,
    SubshellCommand, UnaryPredicate,
};

use super::expansion::{self, Kind};
use super::parse::parse;
use super::pieces::{self, Piece};
use super::simple;
use super::tokens::AMBIGUOUS;
use crate::commands::reading::{Reading, Run};
use crate::commands::variables::is_name;
use crate::commands::word::Word;
use crate::commands::{Doubt, quote};

pub fn read(reading: &mut Reading, script: &str) {
    let program = parse(script, &mut reading.budget).map_err(Doubt::from);
    let walked = program
        .and_then(|program| program.complete_commands.iter().try_for_each(|it| list(reading, it)));
    if let Err(doubt) = walked {
        reading.doubt(&quote(script), doubt);
    }
}

pub fn list(reading: &mut Reading, list: &CompoundList) -> Result<(), Doubt> {
    let pipelines = list.0.iter().flat_map(|item| item.0.iter());
    let mut commands = pipelines.flat_map(|(_, pipeline)| &pipeline.seq);
    commands.try_for_each(|it| reading.nested(|reading| command(reading, it)))
}

pub fn expand(reading: &mut Reading, text: &str, kind: Kind) -> Vec<Piece> {
    expansion::read(reading, text, kind).unwrap_or_else(|doubt| {
        reading.doubt(&quote(text), doubt);
        vec![Piece::Expanded { value: pieces::Value::Text, splits: true }]
    })
}

fn command(reading: &mut Reading, command: &Command) -> Result<(), Doubt> {
    let redirects = match command {
        Command::Simple(command) => return simple::command(reading, command),
        Command::Compound(command, redirects) => {
            compound(reading, command)?;
            redirects
        }
        Command::Function(function) => {
            expand(reading, &function.fname.value, Kind::Word);
            compound(reading, &function.body.0)?;
            &function.body.1
        }
        Command::ExtendedTest(command, redirects) => {
            test(reading, &command.expr);
            redirects
        }
    };
    let mut redirects = redirects.iter().flat_map(|RedirectList(all)| all);
    redirects.try_for_each(|redirect| simple::redirect(reading, redirect))
}

fn compound(reading: &mut Reading, compound: &CompoundCommand) -> Result<(), Doubt> {
    match compound {
        CompoundCommand::BraceGroup(group) => list(reading, &group.list),
        CompoundCommand::Subshell(inner) => subshell(reading, inner),
        CompoundCommand::WhileClause(clause) | CompoundCommand::UntilClause(clause) => {
            list(reading, &clause.0)?;
            list(reading, &clause.1.list)
        }
        CompoundCommand::IfClause(clause) => {
            let others = clause.elses.iter().flatten();
            let others = others.flat_map(|other| other.condition.iter().chain([&other.body]));
            let mut lists = [&clause.condition, &clause.then].into_iter().chain(others);
            lists.try_for_each(|it| list(reading, it))
        }
        CompoundCommand::ForClause(clause) => {
            let mut is_number = clause.values.is_some();
            for value in clause.values.iter().flatten() {
                is_number &= pieces::is_number(&simple::word(reading, value).1);
            }
            if !is_name(&clause.variable_name) {
                return Err(AMBIGUOUS.into());
            }
            reading.assign(&clause.variable_name, None, is_number);
            list(reading, &clause.body.list)
        }
        CompoundCommand::CaseClause(clause) => {
            expand(reading, &clause.value.value, Kind::Word);
            for item in &clause.cases {
                for pattern in &item.patterns {
                    // To bash it is the end of the `case`.
                    if pattern.value == "esac" {
                        return Err(AMBIGUOUS.into());
                    }
                    expand(reading, &pattern.value, Kind::Word);
                }
                item.cmd.iter().try_for_each(|it| list(reading, it))?;
            }
            Ok(())
        }
        CompoundCommand::Arithmetic(command) => {
            as_subshells(reading, &command.expr.value);
            arithmetic(reading, &command.expr)
        }
        CompoundCommand::ArithmeticForClause(clause) => {
            let parts = [&clause.initializer, &clause.condition, &clause.updater];
            parts.into_iter().flatten().try_for_each(|part| arithmetic(reading, part))?;
            list(reading, &clause.body.list)
        }
        CompoundCommand::Coprocess(coprocess) => {
            reading.doubt("`coproc`", "shells differ on which word is the command".into());
            reading.nested(|reading| command(reading, &coprocess.body))
        }
    }
}

pub fn subshell(reading: &mut Reading, outer: &SubshellCommand) -> Result<(), Doubt> {
    let first = outer.list.0.first().and_then(|item| item.0.first.seq.first());
    // To bash, `((a; b))` is arithmetic, in which single quotes do not stop a substitution.
    if let Some(Command::Compound(CompoundCommand::Subshell(inner), _)) = first
        && inner.loc.length() + 2 == outer.loc.length()
    {
        return Err(AMBIGUOUS.into());
    }
    list(reading, &outer.list)
}

fn arithmetic(reading: &mut Reading, text: &ast::UnexpandedArithmeticExpr) -> Result<(), Doubt> {
    // The tokenizer may have seen a comment or a here-document, which bash does not.
    if text.value.contains('\n') {
        return Err(AMBIGUOUS.into());
    }
    expand(reading, &text.value, Kind::Arithmetic);
    Ok(())
}

/// Where the image has no bash, `((reboot))` is two subshells and a command.
fn as_subshells(reading: &mut Reading, text: &str) {
    if reading.for_sh {
        reading.doubt("`((`", "`sh` may read it as two subshells".into());
    }
    for command in text.split(['&', '|', '(', ')']) {
        let words: Vec<Word> = command.split_whitespace().map(Word::from).collect();
        if !words.is_empty() {
            reading.runs.push(Run { words, needs_rule: true, within: None });
        }
    }
}

fn test(reading: &mut Reading, whole: &ExtendedTestExpr) {
    use BinaryPredicate::*;
    if reading.for_sh {
        reading.doubt("`[[`", "`sh` may read it as a list of commands".into());
    }
    let mut pending = vec![whole];
    while let Some(expression) = pending.pop() {
        match expression {
            ExtendedTestExpr::And(left, right) | ExtendedTestExpr::Or(left, right) => {
                pending.extend([&**right, &**left]);
            }
            ExtendedTestExpr::Not(inner) | ExtendedTestExpr::Parenthesized(inner) => {
                pending.push(inner);
            }
            ExtendedTestExpr::UnaryTest(predicate, operand) => {
                expand(reading, &operand.value, Kind::Word);
                let names = matches!(predicate, UnaryPredicate::ShellVariableIsSetAndAssigned);
                if names && !is_name(&operand.value) {
                    reading.evaluates(&quote(&format!("-v {}", operand.value)));
                }
            }
            ExtendedTestExpr::BinaryTest(StringMatchesRegex | StringContainsSubstring, a, b) => {
                expand(reading, &a.value, Kind::Word);
                expand(reading, &b.value, Kind::Regex);
            }
            ExtendedTestExpr::BinaryTest(predicate, left, right) => {
                let compares_numbers = matches!(
                    predicate,
                    ArithmeticEqualTo
                        | ArithmeticNotEqualTo
                        | ArithmeticLessThan
                        | ArithmeticLessThanOrEqualTo
                        | ArithmeticGreaterThan
                        | ArithmeticGreaterThanOrEqualTo
                );
                for operand in [&left.value, &right.value] {
                    let pieces = expand(reading, operand, Kind::Word);
                    if compares_numbers {
                        pieces::arithmetic(reading, &pieces, operand);
                    }
                }
            }
        }
    }
}
