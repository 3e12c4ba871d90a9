//! Gathers a process's output into one answer of bounded size.

use std::collections::VecDeque;

use blastwall_protocol::rest::{ExecResult, OutputEvent};

use super::Reader;
use crate::limits::BUFFERED_OUTPUT_BYTES;
use crate::sandbox::Result;

const HALF: usize = BUFFERED_OUTPUT_BYTES / 2;

#[derive(Default)]
struct HeadAndTail {
    head: Vec<u8>,
    tail: VecDeque<u8>,
    cut: bool,
}

impl Reader {
    pub async fn gather(mut self) -> Result<ExecResult> {
        let (mut stdout, mut stderr, mut gap) =
            (HeadAndTail::default(), HeadAndTail::default(), false);
        loop {
            match self.next().await? {
                OutputEvent::Stdout(chunk) => stdout.push(&chunk.data),
                OutputEvent::Stderr(chunk) => stderr.push(&chunk.data),
                OutputEvent::Exit(exit) => {
                    let (process_id, truncated) =
                        (self.process_id().into(), gap || stdout.cut || stderr.cut);
                    return Ok(ExecResult {
                        process_id,
                        exit,
                        stdout: stdout.text(),
                        stderr: stderr.text(),
                        truncated,
                    });
                }
                _ => gap = true,
            }
        }
    }
}

impl HeadAndTail {
    fn push(&mut self, data: &[u8]) {
        let (head, tail) = data.split_at(data.len().min(HALF - self.head.len()));
        self.head.extend(head);
        self.tail.extend(tail);
        let excess = self.tail.len().saturating_sub(HALF);
        self.cut |= excess > 0;
        self.tail.drain(..excess);
    }

    fn text(mut self) -> String {
        if self.cut {
            // A character that the cut went through is left out, not shown as damaged.
            let partial = self.head.utf8_chunks().last().map_or(0, |chunk| chunk.invalid().len());
            self.head.truncate(self.head.len() - partial);
            let partial = self.tail.iter().take(3).take_while(|&&byte| byte & 0xc0 == 0x80).count();
            self.tail.drain(..partial);
        }
        self.head.extend(self.tail);
        String::from_utf8_lossy(&self.head).into_owned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn gathered(text: &str) -> (bool, String) {
        let mut output = HeadAndTail::default();
        text.as_bytes().chunks(8192).for_each(|chunk| output.push(chunk));
        (output.cut, output.text())
    }

    #[test]
    fn output_up_to_the_limit_is_whole() {
        let text = "€".repeat(BUFFERED_OUTPUT_BYTES / 3) + "a";
        assert_eq!(gathered(&text), (false, text));
    }

    #[test]
    fn longer_output_keeps_its_ends_and_whole_characters() {
        let (cut, text) = gathered(&format!("<{}>", "€".repeat(BUFFERED_OUTPUT_BYTES)));
        assert!(
            cut && text.len() <= BUFFERED_OUTPUT_BYTES && text.len() > BUFFERED_OUTPUT_BYTES - 6
        );
        assert_eq!(text.replace('€', ""), "<>");
    }
}
