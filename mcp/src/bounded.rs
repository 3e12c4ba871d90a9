//! Keeps the start and the end of what is too long, and says how much lies between.

use std::collections::VecDeque;

const NAME_BYTES: usize = 300;

pub struct Bounded {
    most: usize,
    head: Vec<u8>,
    left_out: u64,
    tail: VecDeque<u8>,
}

impl Bounded {
    pub fn new(most: usize) -> Self {
        Self { most, head: Vec::new(), left_out: 0, tail: VecDeque::new() }
    }

    /// The end gets three quarters of the room, since that is where a failure shows.
    pub fn push(&mut self, bytes: &[u8]) {
        let room = if self.left_out == 0 { self.most / 4 - self.head.len() } else { 0 };
        let (first, rest) = bytes.split_at(room.min(bytes.len()));
        self.head.extend_from_slice(first);
        self.tail.extend(rest);
        let excess = (self.head.len() + self.tail.len()).saturating_sub(self.most);
        self.tail.drain(..excess);
        self.left_out += excess as u64;
    }

    /// Counts bytes that could not be had.
    pub fn skip(&mut self, count: u64) {
        self.left_out = self.left_out.saturating_add(count).saturating_add(self.tail.len() as u64);
        self.tail.clear();
    }

    pub fn into_text(self) -> String {
        let Self { mut head, left_out, tail, .. } = self;
        if left_out > 0 {
            head.extend_from_slice(format!("\n[{left_out} bytes left out]\n").as_bytes());
        }
        head.extend(tail);
        String::from_utf8_lossy(&head).into_owned()
    }
}

pub fn clip(text: &str, most: usize) -> String {
    let mut bounded = Bounded::new(most);
    bounded.push(text.as_bytes());
    bounded.into_text()
}

/// A name that a guest or a model chose, short and on one line.
pub fn name(text: &str) -> String {
    let kept = &text[..text.floor_char_boundary(NAME_BYTES)];
    let mut shown = String::new();
    for character in kept.chars() {
        match character.is_control() {
            true => shown.extend(character.escape_default()),
            false => shown.push(character),
        }
    }
    if kept.len() < text.len() { shown + "…" } else { shown }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_way_that_bytes_arrive_does_not_matter() {
        for (text, shown) in
            [("aé345678", "aé345678"), ("0123456789abcdef", "01\n[7 bytes left out]\n9abcdef")]
        {
            for size in 1..=text.len() {
                let mut bounded = Bounded::new(9);
                text.as_bytes().chunks(size).for_each(|chunk| bounded.push(chunk));
                assert_eq!(bounded.into_text(), shown, "in chunks of {size}");
            }
        }
    }

    #[test]
    fn what_surrounds_a_gap_is_not_joined() {
        let mut bounded = Bounded::new(8);
        bounded.push(b"abc");
        bounded.skip(10);
        bounded.push(b"z");
        assert_eq!(bounded.into_text(), "ab\n[11 bytes left out]\nz");
    }

    #[test]
    fn a_name_cannot_pose_as_more_lines() {
        assert_eq!(name("a\nblocked: é"), "a\\nblocked: é");
        assert_eq!(name(&"é".repeat(1000)), "é".repeat(NAME_BYTES / 2) + "…");
    }
}
