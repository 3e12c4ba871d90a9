//! The edges that leave one node of an index, found by a word without trying each.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;

use super::pattern::Glob;
use super::word::Word;

#[derive(Debug, Default)]
pub struct Table {
    /// Each glob and the node that it leads to, by the glob's head.
    edges: BTreeMap<String, Vec<(Glob, usize)>>,
    /// The lengths of the heads that a star follows.
    lengths: BTreeSet<usize>,
}

impl Table {
    /// Where `glob` leads, which is `fresh` if it is new here.
    pub fn insert(&mut self, glob: &Glob, fresh: usize) -> usize {
        let edges = self.edges.entry(glob.head().into()).or_default();
        if let Some((_, node)) = edges.iter().find(|(known, _)| known == glob) {
            return *node;
        }
        if glob.as_literal().is_none() {
            self.lengths.insert(glob.head().len());
        }
        edges.push((glob.clone(), fresh));
        fresh
    }

    pub fn is_empty(&self) -> bool {
        self.edges.is_empty()
    }

    /// The edges whose head agrees with how `word` starts.
    pub fn candidates<'a>(&'a self, word: &'a Word) -> impl Iterator<Item = &'a (Glob, usize)> {
        let prefix = word.prefix();
        let shorter = self.lengths.range(..prefix.len());
        let shorter = shorter.filter_map(|&length| self.edges.get(prefix.get(..length)?));
        let others = self.edges.range::<str, _>((Bound::Included(prefix), Bound::Unbounded));
        let others = others.take_while(move |(head, _)| match word {
            Word::Known(text) => *head == text,
            Word::Unknown(_) => head.starts_with(prefix),
        });
        others.map(|(_, edges)| edges).chain(shorter).flatten()
    }
}
