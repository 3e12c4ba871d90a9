//! Overwrites secrets in a stream of bytes, wherever its chunks are cut.
//!
//! What comes out is as long as what went in, so lengths and binary framing stay right. Only a tail
//! that could still become a match is held back. Each byte is looked at once for each secret.

use std::collections::HashMap;
use std::mem;
use std::ops::Range;
use std::sync::Arc;

use aho_corasick::Anchored;
use aho_corasick::automaton::{Automaton, StateID};
use aho_corasick::nfa::contiguous::NFA;
use bytes::{Bytes, BytesMut};

use super::forms;
use super::framing::Framing;

const MASK: u8 = b'*';

/// Finds the forms of one value.
pub struct Finder {
    automaton: NFA,
    start: StateID,
    /// How many bytes of a form have been seen in each state.
    depths: HashMap<StateID, usize>,
}

impl Finder {
    pub fn new(value: &str) -> Finder {
        let forms = forms::of(value);
        let automaton = NFA::builder().ascii_case_insensitive(true).prefilter(false).build(&forms);
        let automaton = automaton.expect("a value's forms are far below the limit of 2^31 states");
        let start = automaton.start_state(Anchored::No).expect("an NFA searches unanchored");
        let mut depths = HashMap::from([(start, 0)]);
        for form in &forms {
            let mut state = start;
            for (index, byte) in form.bytes().enumerate() {
                state = automaton.next_state(Anchored::No, state, byte);
                depths.insert(state, index + 1);
            }
        }
        Finder { automaton, start, depths }
    }

    /// Adds what to mask to `found`, counting from `offset` bytes before `chunk`.
    fn scan(
        &self,
        state: &mut StateID,
        chunk: &[u8],
        offset: usize,
        found: &mut Vec<Range<usize>>,
    ) {
        let nfa = &self.automaton;
        for (index, byte) in chunk.iter().enumerate() {
            *state = nfa.next_state(Anchored::No, *state, *byte);
            if !nfa.is_match(*state) {
                continue;
            }
            let lengths =
                (0..nfa.match_len(*state)).map(|n| nfa.pattern_len(nfa.match_pattern(*state, n)));
            let end = offset + index + 1;
            let mut start = end - lengths.max().unwrap_or_default();
            // Joined, so that a value that overlaps itself is not written over again and again.
            while let Some(last) = found.pop_if(|last| start <= last.end) {
                start = start.min(last.start);
            }
            found.push(start..end);
        }
    }
}

pub struct Masker {
    searches: Vec<(Arc<Finder>, StateID)>,
    /// At least as long as the deepest search.
    held: BytesMut,
    framing: Option<Framing>,
}

impl Masker {
    pub(super) fn new(finders: &[Arc<Finder>], framing: Option<Framing>) -> Masker {
        let searches = finders.iter().map(|finder| (finder.clone(), finder.start)).collect();
        Masker { searches, held: BytesMut::new(), framing }
    }

    /// What can be passed on now, which may be nothing.
    pub fn push(&mut self, mut chunk: Bytes) -> Bytes {
        let (mut found, mut depth) = (Vec::new(), 0);
        // A whole message is passed on at once: its receiver may wait for it before more can come.
        let ends = self.framing.as_mut().map(|framing| framing.ends(&chunk)).unwrap_or_default();
        for (finder, state) in &mut self.searches {
            let (mut own, mut start) = (Vec::new(), 0);
            for &end in &ends {
                finder.scan(state, &chunk[start..end], self.held.len() + start, &mut own);
                (*state, start) = (finder.start, end);
            }
            finder.scan(state, &chunk[start..], self.held.len() + start, &mut own);
            depth = depth.max(finder.depths[state]);
            found.append(&mut own);
        }
        let ready = self.held.len() + chunk.len() - depth;
        if self.held.is_empty() && found.is_empty() {
            self.held.extend_from_slice(&chunk.split_off(ready));
            return chunk;
        }
        self.held.extend_from_slice(&chunk);
        for range in found {
            self.held[range].fill(MASK);
        }
        self.held.split_to(ready).freeze()
    }

    /// What was held back. What is pushed next is a new stream.
    pub fn finish(&mut self) -> Bytes {
        for (finder, state) in &mut self.searches {
            *state = finder.start;
        }
        mem::take(&mut self.held).freeze()
    }

    pub(super) fn unframed(&self) -> Masker {
        let finders: Vec<_> = self.searches.iter().map(|(finder, _)| finder.clone()).collect();
        Masker::new(&finders, None)
    }

    /// `None` if there is nothing to mask in `text`.
    pub(super) fn whole(&mut self, text: &[u8]) -> Option<Vec<u8>> {
        let masked = [self.push(Bytes::copy_from_slice(text)), self.finish()].concat();
        (masked != text).then_some(masked)
    }
}
