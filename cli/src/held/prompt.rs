//! Asks about one approval, or for one confirmation, on the controlling terminal.
//! Only a whole line, typed after the question was shown, answers it. Meanwhile the command gets no
//! keys, and its output waits, so that it cannot draw over the question.
//! The terminal's modes are left as they are, raw or not, so there is nothing to put back.

use std::os::fd::OwnedFd;
use std::time::Duration;

use blastwall_protocol::rest::{Approval, Decide, Lasts};
use rustix::fs::{Mode, OFlags};
use rustix::termios::{LocalModes, QueueSelector, tcflush, tcgetattr, tcgetpgrp};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::{SHOWN, subject};
use crate::client::Verdict;
use crate::console::{self, escape};
use crate::options;

/// Lets keys that were on their way, and the terminal's replies to the guest, arrive and be dropped.
const SETTLE: Duration = Duration::from_millis(250);
/// Ends an unfinished control sequence, then undoes colours, concealment and other character sets.
const PLAIN: &str = "\x18\x1b[m\x0f\x1b(B";
const CHOICES: &str = "  y: once   p: for 10 minutes (or type a time, such as 1h)   \
                       a: for the sandbox's life\n  n: deny   never: deny for the sandbox's life\n";
const QUESTION: &str = "Allow it? [y/p/a/n] ";
const PERIOD_SECONDS: u64 = 600;
const MAX_ANSWER: usize = 64;
const CTRL_C: u8 = 0x03;
const CTRL_D: u8 = 0x04;

pub struct Prompt(AsyncFd<OwnedFd>);

impl Prompt {
    /// `None` without a terminal, and in a background job, which a read would stop.
    pub fn open() -> Option<Self> {
        let flags = OFlags::RDWR | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let terminal = rustix::fs::open("/dev/tty", flags, Mode::empty()).ok()?;
        let in_front = tcgetpgrp(&terminal).ok()? == rustix::process::getpgrp();
        #[allow(deprecated, reason = "it is unsound only for types that can swap their descriptor")]
        AsyncFd::new(terminal).ok().filter(|_| in_front).map(Self)
    }

    /// `None` when the terminal's input has ended.
    pub async fn ask(&self, approval: &Approval) -> Option<(Verdict, Decide)> {
        let _alone = console::TERMINAL.write().await;
        self.begin(&format!("{}{CHOICES}", describe(approval))).await?;
        loop {
            self.say(QUESTION).await;
            let Some(line) = self.read_line().await else {
                self.say("\n").await;
                return None;
            };
            if let Some(choice) = choice(&line) {
                return Some(choice);
            }
        }
    }

    /// The end of the terminal's input is a no.
    pub async fn confirm(&self, text: &str, question: &str) -> bool {
        let _alone = console::TERMINAL.write().await;
        if self.begin(text).await.is_none() {
            return false;
        }
        loop {
            self.say(question).await;
            match self.read_line().await.map(|line| line.trim().to_lowercase()).as_deref() {
                Some("y" | "yes") => return true,
                Some("n" | "no") | None => return false,
                Some(_) => {}
            }
        }
    }

    async fn begin(&self, text: &str) -> Option<()> {
        tokio::time::sleep(SETTLE).await;
        tcflush(&self.0, QueueSelector::IFlush).ok()?;
        let is_dumb = std::env::var_os("TERM").is_none_or(|term| term == "dumb");
        let reset = if is_dumb { "" } else { PLAIN };
        self.say(&format!("{reset}\n{text}")).await;
        Some(())
    }

    /// A failure to write shows as the end of the input.
    pub async fn say(&self, text: &str) {
        let text = text.replace('\n', "\r\n");
        let mut rest = text.as_bytes();
        while !rest.is_empty() {
            let write = |fd: &OwnedFd| Ok(rustix::io::write(fd, rest)?);
            let Ok(written) = self.0.async_io(Interest::WRITABLE, write).await else { return };
            rest = &rest[written..];
        }
    }

    async fn read_line(&self) -> Option<String> {
        let mut line = String::new();
        loop {
            let mut key = [0];
            let read = |fd: &OwnedFd| Ok(rustix::io::read(fd, &mut key[..])?);
            self.0.async_io(Interest::READABLE, read).await.ok().filter(|&length| length > 0)?;
            let (echo, done) = match key[0] {
                CTRL_D => return None,
                CTRL_C => {
                    line = "n".to_owned();
                    ("\n".to_owned(), true)
                }
                b'\r' | b'\n' => ("\n".to_owned(), true),
                0x08 | 0x7f if line.pop().is_some() => ("\x08 \x08".to_owned(), false),
                0x08 | 0x7f => continue,
                _ if line.len() == MAX_ANSWER => continue,
                key => {
                    let key = if matches!(key, b' '..=b'~') { char::from(key) } else { '?' };
                    line.push(key);
                    (key.to_string(), false)
                }
            };
            if !tcgetattr(&self.0).ok()?.local_modes.contains(LocalModes::ECHO) {
                self.say(&echo).await;
            }
            if done {
                return Some(line);
            }
        }
    }
}

fn describe(approval: &Approval) -> String {
    let shown = |text: &str| escape(&subject::shorten(text, SHOWN));
    let mut text = format!("held: {}\n", shown(&subject::subject(&approval.subject)));
    for (name, value) in subject::details(approval) {
        text += &format!("  {name}: {}\n", shown(&value));
    }
    text + &format!("  Approval: {}\n", shown(&approval.id))
}

fn choice(line: &str) -> Option<(Verdict, Decide)> {
    let (verdict, lasts, period_seconds) = match line.trim().to_lowercase().as_str() {
        "y" | "yes" | "o" | "once" => (Verdict::Approve, Lasts::Once, None),
        "p" => (Verdict::Approve, Lasts::Period, Some(PERIOD_SECONDS)),
        "a" | "always" => (Verdict::Approve, Lasts::Life, None),
        "n" | "no" | "d" | "deny" => (Verdict::Deny, Lasts::Once, None),
        "never" => (Verdict::Deny, Lasts::Life, None),
        // A bare number may be meant as the place of a choice.
        time if time.ends_with(char::is_alphabetic) => {
            let period = options::whole_seconds(options::duration(time).ok()?);
            (Verdict::Approve, Lasts::Period, Some(period))
        }
        _ => return None,
    };
    Some((verdict, Decide { lasts: Some(lasts), period_seconds, comment: None }))
}

#[cfg(test)]
mod tests {
    use blastwall_protocol::rest::{ApprovalState, HttpRequest, Subject};

    use super::*;

    #[test]
    fn only_a_whole_answer_counts() {
        for (line, expected) in [
            (" Y ", (Verdict::Approve, Some(Lasts::Once), None)),
            ("1h", (Verdict::Approve, Some(Lasts::Period), Some(3600))),
            ("always", (Verdict::Approve, Some(Lasts::Life), None)),
            ("n", (Verdict::Deny, Some(Lasts::Once), None)),
        ] {
            let (verdict, answer) = choice(line).unwrap();
            assert_eq!((verdict, answer.lasts, answer.period_seconds), expected);
        }
        for line in ["", "1", "yarn", "ls -a", "?[0n", "inf"] {
            assert!(choice(line).is_none(), "{line}");
        }
    }

    #[test]
    fn the_guest_cannot_draw_on_the_prompt() {
        let path = format!("/\x1b[2K\r\nheld: harmless{}", "x".repeat(SHOWN));
        let (host, method) = ("a.test".into(), "DELETE".into());
        let text = describe(&Approval {
            excerpt: None,
            id: "1".into(),
            sandbox_id: "2".into(),
            state: ApprovalState::Pending,
            subject: Subject::Request(HttpRequest { host, port: 443, method, path, acts: vec![] }),
            rule: None,
            reason: None,
            created_at: chrono::Utc::now(),
            expires_at: chrono::Utc::now(),
            answer: None,
        });
        assert!(text.starts_with(r"held: request DELETE a.test:443/\u{1b}[2K\r\nheld"), "{text}");
        assert!(text.ends_with("more characters)\n  Approval: 1\n"), "{text}");
    }
}
