//! The request rules of one list, in one automaton, so that a match costs the same however many
//! there are. Each host and port has a root, from which a rule is spelled as
//!
//! ```text
//! [ONLY_SECRETS] kind (ANYWHERE | START path END) method END [[operation] name END]
//! ```

use std::sync::Arc;

use blastwall_protocol::rest::{Act, GraphqlOperation};

use super::automaton::{Automaton, END, FIRST_MARK, STAR, START, State, Text, Token};
use super::index::{Index, Purpose};
use super::probe::{GitCall, Probe};
use super::reading::{self, Width};
use super::request_rule::{Body, RequestRule};
use super::rule::{Fault, Rule};
use crate::egress::name::Host;

/// Bounds the time and memory that a list takes to compile, since a rule's lists multiply.
const MAX_TOKENS: usize = 2_000_000;

const ONLY_SECRETS: Token = FIRST_MARK;
const ANYWHERE: Token = FIRST_MARK + 1;
const PLAIN: Token = FIRST_MARK + 2;
const GRAPHQL: Token = FIRST_MARK + 3;
const GIT: Token = FIRST_MARK + 4;

fn operation_token(operation: GraphqlOperation) -> Token {
    FIRST_MARK + 5 + operation as Token
}

#[derive(Debug, Default)]
pub struct Requests {
    pub roots: Index<State>,
    width: Width,
    automaton: Automaton,
    texts: Vec<Arc<str>>,
    tokens: usize,
}

/// What a list says about a request before its body is known.
pub struct Matches<'a> {
    requests: &'a Requests,
    probe: &'a Probe<'a>,
    /// A rule that matches whatever the body holds.
    pub plain: Option<&'a Arc<str>>,
    /// Whether a rule other than a `graphql` one singles out this path.
    pub names_path: bool,
    /// A `graphql` rule whose endpoint this is.
    pub graphql: Option<&'a Arc<str>>,
    /// A `graphql` rule that names no endpoint, while this request could be for one.
    pub graphql_guess: Option<&'a Arc<str>>,
    /// A `git_push` rule for this repository.
    pub git: Option<(GitCall, &'a Arc<str>)>,
    before_field: Vec<State>,
    before_reference: Vec<State>,
}

impl Requests {
    pub fn new(width: Width) -> Requests {
        Requests { width, ..Requests::default() }
    }

    pub fn add(&mut self, hosts: &[Rule], rule: &RequestRule, text: &str) -> Result<(), Fault> {
        let number = self.texts.len() as u32;
        self.texts.push(text.into());
        let purpose = if self.width == Width::Narrow { Purpose::Allow } else { Purpose::Select };
        let roots = hosts.iter().map(|host| {
            *self.roots.get_or_insert(host, purpose, || self.automaton.add_root(number))
        });
        let mut states: Vec<_> = roots.collect();
        for choices in self.spell(rule) {
            self.tokens += states.len() * choices.iter().map(Vec::len).sum::<usize>();
            if self.tokens > MAX_TOKENS {
                return Err(Fault::new(format!(
                    "the list's request rules come to more than {MAX_TOKENS} characters, \
                     with each combination of host, path, method and name counted"
                ))
                .hint("use wildcards in place of long lists"));
            }
            let pairs = states.iter().flat_map(|from| choices.iter().map(move |c| (*from, c)));
            states =
                pairs.map(|(from, choice)| self.automaton.insert(from, choice, number)).collect();
        }
        Ok(())
    }

    /// The parts of a rule in order, each with its choices.
    fn spell(&self, rule: &RequestRule) -> Vec<Vec<Vec<Token>>> {
        let words = |words: &Option<Vec<String>>| match words {
            Some(words) => words.iter().map(|word| word_tokens(&self.cased(word))).collect(),
            None => vec![word_tokens("*")],
        };
        let paths = match (&rule.paths, &rule.body, self.width) {
            (None, _, _) => vec![vec![ANYWHERE]],
            (Some(paths), Body::GitPush { .. }, Width::Narrow) => {
                let both = paths.iter().flat_map(|path| [path.clone(), path.of_repository()]);
                both.map(|path| path.tokens(Width::Narrow)).collect()
            }
            (Some(paths), Body::GitPush { .. }, Width::Wide) => {
                paths.iter().map(|p| p.of_repository().and_below().tokens(Width::Wide)).collect()
            }
            (Some(paths), _, width) => paths.iter().map(|path| path.tokens(width)).collect(),
        };
        let mut parts = Vec::from_iter(rule.only_secrets.then(|| vec![vec![ONLY_SECRETS]]));
        match &rule.body {
            Body::Any => parts.extend([vec![vec![PLAIN]], paths, words(&rule.methods)]),
            Body::Graphql { operations, fields } => {
                let usual = || vec!["GET".to_owned(), "POST".to_owned()];
                // Which methods carry a mutation is the server's choice, so a denial takes all.
                let methods = (self.width == Width::Narrow)
                    .then(|| rule.methods.clone().unwrap_or_else(usual));
                let operations = operations.iter().map(|o| vec![operation_token(*o)]).collect();
                parts.extend([
                    vec![vec![GRAPHQL]],
                    paths,
                    words(&methods),
                    operations,
                    words(fields),
                ]);
            }
            Body::GitPush { references } => {
                parts.extend([vec![vec![GIT]], paths, words(&None), words(references)]);
            }
        }
        parts
    }

    fn cased(&self, word: &str) -> String {
        if self.width == Width::Wide { reading::fold(word) } else { word.to_owned() }
    }

    /// The first of the rules that name this host and port most closely.
    pub fn naming(&self, host: &Host, port: u16) -> Option<&Arc<str>> {
        self.text(&[*self.roots.find(host, Some(port))?])
    }

    /// `*` allows no address, but whoever denies or asks for `*` means everything.
    pub fn roots_of(&self, host: &Host, port: u16) -> Vec<State> {
        let is_wide_literal = self.width == Width::Wide && matches!(host, Host::Literal(_));
        let star = self.roots.any_name_on(port).filter(|_| is_wide_literal);
        self.roots.all(host, port).chain(star).copied().collect()
    }

    pub fn matches<'a>(&'a self, probe: &'a Probe<'a>, foreign_credential: bool) -> Matches<'a> {
        let (asked, automaton) = (&probe.asked, &self.automaton);
        let mut roots = self.roots_of(asked.host, asked.port);
        if !foreign_credential {
            roots.extend(automaton.mark(&roots, ONLY_SECRETS, probe.budget));
        }
        let kind = |token| automaton.mark(&roots, token, probe.budget);
        let (at_path, anywhere) = self.locate(&kind(PLAIN), probe, &[]);
        let names_path = !at_path.is_empty();
        let plain = self.text(&at_path).or(self.text(&anywhere));

        let (mut before_field, pathless) = self.locate(&kind(GRAPHQL), probe, &[]);
        let (mut graphql, mut graphql_guess) = (self.text(&before_field), None);
        if !pathless.is_empty() && (self.width == Width::Wide || asked.is_at_usual_graphql_path()) {
            if probe.resembles_graphql_path() {
                graphql = graphql.or(self.text(&pathless));
            } else if asked.could_carry_graphql() {
                graphql_guess = self.text(&pathless);
            }
            before_field.extend(pathless);
        }

        let (call, before_reference) = self.locate_git(&kind(GIT), probe).unzip();
        let before_reference = before_reference.unwrap_or_default();
        let git = call.zip(self.text(&before_reference));
        Matches {
            requests: self,
            probe,
            plain,
            names_path: names_path || git.is_some(),
            graphql,
            graphql_guess,
            git,
            before_field,
            before_reference,
        }
    }

    /// The states after the method, of the rules with paths and of those without.
    fn locate(&self, from: &[State], probe: &Probe, also: &[Text]) -> (Vec<State>, Vec<State>) {
        if from.is_empty() {
            return Default::default();
        }
        let (automaton, budget) = (&self.automaton, probe.budget);
        let start = automaton.mark(from, START, budget);
        let mut at_path = Vec::new();
        if !start.is_empty() {
            for text in probe.readings(self.width).iter().chain(also) {
                at_path.extend(automaton.path(start.clone(), text, budget));
            }
        }
        let method = self.cased(probe.asked.method);
        let anywhere = automaton.mark(from, ANYWHERE, budget);
        (automaton.word(at_path, &method, budget), automaton.word(anywhere, &method, budget))
    }

    fn locate_git(&self, from: &[State], probe: &Probe) -> Option<(GitCall, Vec<State>)> {
        from.first()?;
        let (call, also) = match self.width {
            Width::Wide if probe.could_be_push() => (GitCall::Push, Vec::new()),
            Width::Wide => (probe.asked.git_call().filter(|c| c.0 == GitCall::Prepare)?.0, vec![]),
            Width::Narrow => {
                let (call, repository) = probe.asked.git_call()?;
                let names = [repository, repository.strip_suffix(".git").unwrap_or(repository)];
                (call, names.map(|name| reading::narrow(name.split('/').skip(1))).into())
            }
        };
        let (at_path, anywhere) = self.locate(from, probe, &also);
        Some((call, [at_path, anywhere].concat()))
    }

    fn text(&self, states: &[State]) -> Option<&Arc<str>> {
        self.texts.get(self.automaton.rule(states)?)
    }
}

impl<'a> Matches<'a> {
    /// The `git_push` rule for the repository, if this is such a call.
    pub fn git_on(&self, call: GitCall) -> Option<&'a Arc<str>> {
        self.git.filter(|(made, _)| *made == call).map(|(_, rule)| rule)
    }

    /// The `graphql` or `git_push` rule that matches `act`.
    pub fn act(&self, act: &Act) -> Option<&'a Arc<str>> {
        let (requests, budget) = (self.requests, self.probe.budget);
        let (states, name) = match act {
            Act::Graphql { operation, field } => {
                let token = operation_token(*operation);
                (requests.automaton.mark(&self.before_field, token, budget), field)
            }
            Act::GitPush { reference, .. } => {
                let rule = self.git_on(GitCall::Push)?;
                // `HEAD` or a short name could stand for any branch.
                if requests.width == Width::Wide && !reference.starts_with("refs/") {
                    return Some(rule);
                }
                (self.before_reference.clone(), reference)
            }
            Act::Unknown => return None,
        };
        requests.text(&requests.automaton.word(states, &requests.cased(name), budget))
    }
}

fn word_tokens(word: &str) -> Vec<Token> {
    let token = |byte| if byte == b'*' { STAR } else { Token::from(byte) };
    let mut tokens: Vec<_> = word.bytes().map(token).chain([END]).collect();
    tokens.dedup_by(|a, b| *a == STAR && *b == STAR);
    tokens
}
