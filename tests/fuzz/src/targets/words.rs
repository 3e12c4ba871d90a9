//! The small parsers: names, paths, lookups, first bytes, last words and command lines.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::LazyLock;

use blastwall_daemon::commands::{Rules, Submitted};
use blastwall_daemon::egress::fuzz::{DnsRequest, recognise};
use blastwall_daemon::egress::policy::{Name, Path};
use blastwall_daemon::machine::explain_console;
use blastwall_protocol::rest::{Action, CommandPolicy, EndReason};
use futures::FutureExt;

use super::Target;

pub const NAME: Target = Target {
    run: name,
    seeds: &[
        b"API.example.com.",
        b"xn--bcher-kva.example",
        "B\u{fc}cher\u{3002}\u{ff45}xample".as_bytes(),
        b"192.0.2.0x1",
        b"[2001:db8::1]",
    ],
};

pub const PATH: Target = Target {
    run: path,
    seeds: &[b"/v1/a/../b/./c/", b"/%2e%2E/a%2fb%5C%00;x=1", b"//a/%7euser/%25%32%65/%c3%a9", b"*"],
};

pub const DNS: Target = Target {
    run: dns,
    seeds: &[
        b"\x12\x34\x01\0\0\x01\0\0\0\0\0\0\x03api\x07example\x03com\0\0\x01\0\x01",
        b"\0\x01\x01\x20\0\x01\0\0\0\0\0\x01\x01a\xc0\x04\0\x1c\0\x01\0\0\x29\x04\xd0\0\0\0\0\0\0",
        b"\0\x02\x28\0\0\x02\0\0\0\0\0\0\0\0\x06\0\x01",
    ],
};

pub const OPENING: Target = Target {
    run: opening,
    seeds: &[
        b"GET /a HTTP/1.1\r\nHost: example.com\r\n\r\n",
        b"\r\n\tPRI * http/2.0\r\n",
        b"\x16\x03\x01\x02\0\x01",
        b"SSH-2.0-OpenSSH_9.2\r\n",
        b"EHLO example.com\r\n",
    ],
};

pub const CONSOLE: Target = Target {
    run: console,
    seeds: &[
        b"[1.0] Kernel panic - not syncing: \xc3\xa9\x1b[2J\r\n[1.1] trace",
        b"blastwall-agent: fatal: no disk\n",
        b"[9.0] reboot: Power down\r\n \n",
    ],
};

pub const COMMAND: Target = Target {
    run: command,
    seeds: &[
        b"echo a | cat && (echo \"$(echo b)\" `echo c`; echo ${d:-e} $((1 + 2))) > f 2>&1",
        b"A=1 env B=2 sudo -u x sh -c 'echo \"a\"' # note",
        b"for a in {1..3} *.x; do if [[ -f $a ]]; then echo $'\\x41' <(echo); fi; done",
        b"cat <<END\n$(echo a)\nEND\nf() { case a in b) echo ~;; esac; }",
    ],
};

fn name(input: &[u8]) {
    let Ok(name) = Name::parse(&String::from_utf8_lossy(input)) else { return };
    let text = name.as_str();
    assert!(
        text.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'_' | b'.'))
    );
    assert!(text.len() <= 253 && text.split('.').all(|label| (1..=63).contains(&label.len())));
    assert!(text.parse::<IpAddr>().is_err() && text.parse::<u32>().is_err());
    assert_eq!(Name::parse(&format!("{}.", text.to_uppercase())).as_ref(), Ok(&name));
}

fn path(input: &[u8]) {
    let raw = String::from_utf8_lossy(input);
    let Ok(path) = Path::normalise(&raw) else { return };
    let text = path.as_str();
    assert_eq!(Path::normalise(text).unwrap().as_str(), text);
    // What could be received can be forwarded.
    if raw.parse::<hyper::Uri>().is_ok() {
        assert_eq!(text.parse::<hyper::Uri>().unwrap().path(), text);
    }
    let climbs = |segment| {
        let decoded: Vec<_> = percent_encoding::percent_decode_str(segment).collect();
        decoded.split(|byte| b"/\\".contains(byte)).any(|part| part == b"..")
    };
    assert!(!text.split('/').any(climbs));
}

fn dns(input: &[u8]) {
    let Some(request) = DnsRequest::parse(input) else {
        return;
    };
    assert_eq!(input[2] & 0x80, 0, "an answer was answered");
    let Some(reply) = request.answer(None).now_or_never().unwrap() else { return };
    assert_eq!(reply[..2], input[..2]);
    assert!(reply[2] & 0x80 != 0 && reply[3] & 0x0f != 0, "a closed gate gives only errors");
    assert_eq!(reply[6..12], [0; 6], "it holds no record");
    assert!(reply.len() <= 12 + 255 + 4);
}

fn opening(input: &[u8]) {
    // Else the guest could choose the parser by where it cuts its packets.
    let step = input.len() / 64 + 1;
    let mut answers = (0..input.len()).step_by(step).filter_map(|end| recognise(&input[..end]));
    let whole = recognise(input);
    assert!(answers.all(|early| Some(early) == whole));
    assert!(whole.is_some() || input.len() < 8192);
}

fn console(input: &[u8]) {
    use EndReason::{GuestPanic, GuestShutdown, VmmCrashed};
    let halt = explain_console(&String::from_utf8_lossy(input));
    assert!(matches!(halt.reason, GuestPanic | GuestShutdown | VmmCrashed));
    assert!((1..=250).contains(&halt.detail.chars().count()));
    assert!(!halt.detail.contains(char::is_control));
}

fn command(input: &[u8]) {
    static RULES: LazyLock<Rules> = LazyLock::new(|| {
        let allow = ["echo *", "cat *"].map(String::from).into();
        Rules::compile(&CommandPolicy { default: Action::Deny, allow, ..Default::default() })
            .unwrap()
    });
    let judge = |line: &str| RULES.judge(Submitted::Line(line), &BTreeMap::new());
    let line = String::from_utf8_lossy(input);
    let explanation = judge(&line);
    assert!(!explanation.why.is_empty() && !explanation.why.contains(char::is_control));
    // Nothing that follows makes up for a command that no rule allows.
    for opening in ["forbidden;", "forbidden x ", "echo $(forbidden) "] {
        assert_ne!(judge(&format!("{opening}{line}")).action, Action::Allow, "{opening}");
    }
}
