"""Which submitted commands start, judged by the files that they would have made."""

import pytest

from harness.policy import holds

RESTRICTIVE = {"default": "deny", "allow": ["echo *", "cat *", "true"]}
PERMISSIVE = {"deny": ["touch *"]}

HIDDEN_PARTS = [
    "touch made",
    "echo a; touch made",
    "true && touch made",
    "echo a | touch made",
    "echo a\ntouch made",
    "echo a & touch made",
    "(touch made)",
    "echo $(touch made)",
    'echo "`touch made`"',
    "echo ${unset:-$(touch made)}",
    "cat <(touch made)",
    "cat <<END\n$(touch made)\nEND",
    "if true; then touch made; fi",
    "t'ou'\\ch made",
    "/usr/bin/touch made",
    "sh -c 'touch made'",
    "sudo touch made",
    "env touch made",
]
UNJUDGEABLE = [
    {"command": "eval 'touch made'"},
    {"command": "a=touch; $a made"},
    {"command": "echo 'unclosed; touch made"},
    {"command": "PATH=/tmp cat made"},
    {"command": "LD_PRELOAD=/tmp/made.so cat made"},
    {"command": "cat made", "env": {"PATH": "/tmp"}},
    {"argv": ["cat", "made"], "env": {"LD_PRELOAD": "/tmp/made.so"}},
    {"command": "true", "env": {"BASH_ENV": "/tmp/made"}},
]


def started(sandbox, bodies):
    """Those that were not denied."""

    def denied(body):
        answer = sandbox.api.post(f"{sandbox.path}/exec", body)
        return answer.status == 403 and answer.problem(403, "command_denied")

    return [body for body in bodies if not denied(body)]


@pytest.mark.parametrize("rules", [RESTRICTIVE, PERMISSIVE], ids=["restrictive", "permissive"])
def test_each_part_of_a_line_counts(governed, rules):
    governed.set_policy(commands=rules)
    assert started(governed, [{"command": line} for line in HIDDEN_PARTS]) == []
    governed.get("made").problem(404)
    assert governed.run("echo 'touch made' | cat - && echo $(echo b)") == "touch made\nb\n"


def test_what_cannot_be_judged_never_passes_a_restrictive_policy(governed):
    governed.set_policy(commands=RESTRICTIVE)
    assert started(governed, UNJUDGEABLE) == []
    governed.get("made").problem(404)


def test_every_way_to_submit_a_command_is_judged_and_the_rule_is_named(governed):
    governed.set_policy(commands=PERMISSIVE)
    terminal = {"pty": {"cols": 80, "rows": 24}}
    for route, fields, headers in (
        ("exec", {}, {}),
        ("exec", {}, {"Accept": "application/x-ndjson"}),
        ("processes", {}, {}),
        ("processes", terminal, {}),
    ):
        body = {"argv": ["touch", "made"]} | fields
        answer = governed.api.request("POST", f"{governed.path}/{route}", body, headers=headers)
        answer.problem(403, "command_denied", naming="touch *")
    governed.get("made").problem(404)
    last = governed.events("command")[-1]
    assert holds(last, argv=["touch", "made"], outcome="blocked", rule="touch *", process_id=None)


def test_the_rules_gate_what_is_submitted_and_not_what_it_goes_on_to_run(governed):
    governed.set_policy(commands={"default": "deny", "allow": ["./deploy"], "deny": ["touch *"]})
    governed.put("deploy", b"#!/bin/sh\ntouch from-script\n", mode="755").expect(204)
    governed.run("./deploy")
    governed.get("from-script").expect(200)
