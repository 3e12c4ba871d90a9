//! A compiled command policy, and its answer to what a submission was found to do.

use std::collections::{BTreeMap, HashSet};
use std::thread;

use blastwall_protocol::rest::{Action, CommandPolicy, Explanation};

use super::budget::Budget;
use super::index::{Narrow, Rule, Wide};
use super::pattern::{Pattern, tidy};
use super::reading::{Reading, Run};
use super::variables::Effect;
use super::word::show;
use super::{Doubt, Mistake, Submitted, quote};

pub const MAX_RULES: usize = 20_000;

/// The parser recurses as deep as `shell::parse` lets it. Only the pages that it touches are real.
const STACK_BYTES: usize = 64 << 20;

/// The default is open.
#[derive(Debug, Default)]
pub struct Rules {
    default: Action,
    /// For what cannot be judged. `Allow` only if the policy is open.
    in_doubt: Action,
    allow: Narrow,
    pub(super) ask: Wide,
    pub(super) deny: Wide,
    /// The variables that `allow` lets a command set.
    variables: HashSet<String>,
}

/// What decided one command.
#[derive(Clone, Copy)]
struct Verdict<'a> {
    action: Action,
    rule: Option<&'a Rule>,
    run: &'a Run,
}

impl Rules {
    pub fn compile(policy: &CommandPolicy) -> Result<Self, Mistake> {
        let CommandPolicy { default, allow, ask, deny } = policy;
        if allow.len() + ask.len() + deny.len() > MAX_RULES {
            let message = format!("a policy has at most {MAX_RULES} command rules");
            return Err(Mistake { field: "commands".into(), message });
        }
        // Never milder than the default, or hiding a command would be a way to improve its lot.
        let in_doubt = match default {
            Action::Allow if !ask.is_empty() => Action::Ask,
            Action::Allow if !deny.is_empty() => Action::Deny,
            _ => *default,
        };
        let mut rules = Self { default: *default, in_doubt, ..Self::default() };
        for (action, name, list) in lists(policy) {
            for (place, text) in list.iter().enumerate() {
                let field = || format!("commands.{name}[{place}]");
                rules.add(action, text).map_err(|message| Mistake { field: field(), message })?;
            }
        }
        Ok(rules)
    }

    fn add(&mut self, action: Action, text: &str) -> Result<(), String> {
        match (Pattern::parse(text)?, action) {
            (Pattern::Command(globs), Action::Allow) => self.allow.insert(tidy(text), &globs),
            (Pattern::Command(globs), Action::Ask) => self.ask.insert(tidy(text), &globs),
            (Pattern::Command(globs), Action::Deny) => self.deny.insert(tidy(text), &globs),
            (Pattern::Variable(name), Action::Allow) => drop(self.variables.insert(name)),
            (Pattern::Variable(_), _) => {
                return Err(format!("{} names a variable, as only `allow` can", quote(tidy(text))));
            }
        }
        Ok(())
    }

    /// Whether everything is allowed, so that `judge` answers at once.
    pub fn is_open(&self) -> bool {
        self.in_doubt == Action::Allow
    }

    /// `env` is the request's own. Blocks unless `is_open`: call it through `spawn_blocking`.
    pub fn judge(&self, submitted: Submitted, env: &BTreeMap<String, String>) -> Explanation {
        if self.is_open() {
            return unnamed(Action::Allow, "No rule restricts commands.".into());
        }
        // A thread of its own has a stack of known size, and contains the parser's panics.
        let answer = thread::scope(|scope| {
            let thread =
                thread::Builder::new().name("command-rules".into()).stack_size(STACK_BYTES);
            let judge = || self.answer(Reading::of(submitted, env));
            let thread = thread.spawn_scoped(scope, judge);
            let thread = thread.map_err(|error| format!("no thread could be started: {error}"))?;
            thread.join().map_err(|_| "the shell parser failed on it")?
        });
        answer.unwrap_or_else(|Doubt(cause)| {
            unnamed(self.in_doubt, format!("The command cannot be judged: {cause}."))
        })
    }

    fn answer(&self, reading: Reading) -> Result<Explanation, Doubt> {
        let verdict = self.strictest(&reading.runs)?;
        let stands = |verdict: &Verdict| match verdict.rule {
            Some(_) => verdict.action >= self.in_doubt,
            None => verdict.action > self.in_doubt,
        };
        Ok(match (verdict, self.doubt(&reading)) {
            (Some(verdict), None) => verdict.explain(reading.runs.len()),
            (Some(verdict), Some(_)) if stands(&verdict) => verdict.explain(reading.runs.len()),
            (_, Some(why)) => unnamed(self.in_doubt, why),
            (None, None) => unnamed(self.default, "It runs no command: the default holds.".into()),
        })
    }

    fn strictest<'a>(&'a self, runs: &'a [Run]) -> Result<Option<Verdict<'a>>, Doubt> {
        let budget = &mut Budget::default();
        let mut strictest: Option<Verdict> = None;
        // For each run, the rule that allows it and how many of its words that rule spells out.
        let mut allowed: Vec<Option<(&Rule, usize)>> = Vec::new();
        for run in runs {
            if let rule @ Some(_) = self.deny.find(&run.words, budget)? {
                return Ok(Some(Verdict { action: Action::Deny, rule, run }));
            }
            // `sudo apt-get update` allows the `apt-get update` in it. `sudo *` allows only sudo.
            let inherited = run.within.and_then(|within| {
                let (rule, spelled) = allowed[within.run]?;
                (spelled > within.word).then(|| (rule, spelled - within.word))
            });
            let own = self.allow.find(&run.words, budget)?.map(|rule| (rule, rule.spelled));
            let allowing = own.into_iter().chain(inherited).max_by_key(|(_, spelled)| *spelled);
            allowed.push(allowing);
            let (action, rule) = match (self.ask.find(&run.words, budget)?, allowing) {
                (Some(rule), _) => (Action::Ask, Some(rule)),
                (None, Some((rule, _))) => (Action::Allow, Some(rule)),
                (None, None) if run.needs_rule => (self.default, None),
                (None, None) => continue,
            };
            let rank = (action, rule.is_some());
            if strictest.is_none_or(|known| rank > (known.action, known.rule.is_some())) {
                strictest = Some(Verdict { action, rule, run });
            }
        }
        Ok(strictest)
    }

    fn doubt(&self, reading: &Reading) -> Option<String> {
        // A policy that allows by default lets any script run, so code from a file is no news.
        let is_closed = self.default != Action::Allow;
        let variable = reading.changed.iter().find(|(name, effect)| {
            (is_closed || **effect == Effect::ChoosesTheProgram) && !self.variables.contains(*name)
        });
        let variable = variable.map(|(name, _)| {
            format!("Setting {} cannot be judged: it changes what commands do.", quote(name))
        });
        let evaluation = reading.evaluation.clone().filter(|_| is_closed || reading.holds_code);
        reading.doubt.clone().or(variable).or(evaluation)
    }
}

impl Verdict<'_> {
    fn explain(self, parts: usize) -> Explanation {
        let Self { action, rule, run } = self;
        let (part, list) = (show(&run.words), name(action));
        let is_sure = action == Action::Allow || run.words.iter().all(|it| it.known().is_some());
        let matches = if is_sure { "matches" } else { "may match" };
        let mut why = match rule {
            Some(rule) => format!("{part} {matches} the {list} rule {}.", quote(&rule.text)),
            None => format!("No rule matches {part}, and the default is {list}."),
        };
        if action == Action::Allow && parts > 1 {
            why += " The other parts are allowed too.";
        }
        Explanation { action, rule: rule.map(|rule| rule.text.to_string()), why }
    }
}

fn unnamed(action: Action, why: String) -> Explanation {
    Explanation { action, rule: None, why }
}

fn name(action: Action) -> &'static str {
    match action {
        Action::Allow => "allow",
        Action::Ask => "ask",
        Action::Deny => "deny",
    }
}

pub fn lists(policy: &CommandPolicy) -> [(Action, &'static str, &[String]); 3] {
    [(Action::Allow, &policy.allow), (Action::Ask, &policy.ask), (Action::Deny, &policy.deny)]
        .map(|(action, list)| (action, name(action), list.as_slice()))
}
