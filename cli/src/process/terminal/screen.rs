//! The local terminal's modes and size. Whichever way a session ends, the modes are put back.

use std::io::IsTerminal;

use anyhow::{Context, Result};
use blastwall_protocol::rest::TerminalSize;
use rustix::stdio;
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr};

use crate::console;

/// Undoes what a full-screen program sets: its scrolling region, the alternate screen, colours, a
/// hidden cursor, keypad modes, mouse and focus reports, bracketed paste and modified keys.
const TIDY: &str = "\x1b7\x1b[r\x1b8\x1b[?1049l\x1b[m\x1b[?25h\x1b[?1l\x1b>\
                    \x1b[?1000;1002;1003;1004;1006;2004l\x1b[>4;m\r\n";

/// With no terminal to ask, or one that does not know, the customary size.
pub fn size() -> TerminalSize {
    let sizes = [stdio::stdout(), stdio::stdin()].map(tcgetwinsize);
    let known = sizes.into_iter().flatten().find(|size| size.ws_col > 0 && size.ws_row > 0);
    known.map_or(TerminalSize { cols: 80, rows: 24 }, |size| TerminalSize {
        cols: size.ws_col,
        rows: size.ws_row,
    })
}

/// A line of our own, in raw mode.
pub fn note(text: &str) {
    let _ = console::write(stdio::stderr(), format!("\r\nnote: {text}\r\n").as_bytes());
}

/// The terminal is in raw mode for as long as this exists.
pub struct Screen {
    original: Termios,
    /// The process exited of its own accord, and so has undone its own settings.
    pub left_tidy: bool,
}

impl Screen {
    pub fn take() -> Result<Self> {
        let original = tcgetattr(stdio::stdin()).context("cannot read the terminal's modes")?;
        let screen = Self { original, left_tidy: false };
        screen.make_raw().map(|()| screen)
    }

    pub fn make_raw(&self) -> Result<()> {
        let mut raw = self.original.clone();
        raw.make_raw();
        tcsetattr(stdio::stdin(), OptionalActions::Now, &raw)
            .context("cannot put the terminal in raw mode")
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        // Either fails only when the terminal has gone.
        let _ = tcsetattr(stdio::stdin(), OptionalActions::Now, &self.original);
        if !self.left_tidy && std::io::stdout().is_terminal() {
            let _ = console::write(stdio::stdout(), TIDY.as_bytes());
        }
    }
}
