"""The client commands, against a running daemon."""

import os
import random
import signal

import pytest

from harness import tier
from harness.api import gate
from harness.outside import WEB


def only_sandbox(api, label):
    (record,) = api.sandboxes(label=label)
    return api.sandbox(record["id"])


def test_run_keeps_the_streams_apart_passes_on_the_code_and_cleans_up(api, cli):
    script = r'printf "$GREETING\377"; printf err >&2; exit 7'
    result = cli("run", "--label", "run=once", "--env", "GREETING=a=b c", "--", "sh", "-c", script)
    assert (result.code, result.stdout, result.stderr) == (7, b"a=b c\xff", "err")
    assert only_sandbox(api, "run=once").inspect()["ended"]["reason"] == "destroyed"


def test_run_pipes_standard_input_through_exactly(cli):
    data = random.Random(0).randbytes(tier.scaled(3000, lab=300) * 1000)
    exact = cli("run", "--", "cat", stdin=data).expect(0).stdout == data
    assert exact


def test_input_and_output_flow_while_the_command_runs_and_open_input_holds_nothing_up(box, cli):
    with cli.spawn("exec", box.id, "--", "sh", "-c", 'read a; echo "got $a"; read b') as child:
        os.write(child.stdin.fileno(), b"one\n")
        assert child.stdout.readline() == b"got one\n"
        os.write(child.stdin.fileno(), b"two\n")
        assert child.wait() == 0


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        (["--timeout", "1s", "--", "sleep", "1000"], 124),
        (["--no-such-flag", "--", "true"], 125),
        (["--", "/etc/passwd"], 126),
        (["--", "no-such-program"], 127),
        (["--", "sh", "-c", "kill -KILL $$"], 137),
        (["--", "sh", "-c", "exit 255"], 255),
    ],
    ids=["timeout", "usage", "not executable", "missing", "signal", "own"],
)
def test_the_exit_code_says_how_the_command_ended(box, cli, arguments, code):
    assert cli("exec", box.id, *arguments).expect(code).stdout == b""


def test_run_times_out_and_cleans_up(api, cli):
    cli("run", "--label", "run=slow", "--timeout", "1s", "--", "sleep", "1000").expect(124)
    assert only_sandbox(api, "run=slow").inspect()["state"] == "ended"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda x: x.name)
def test_an_interrupted_run_destroys_its_sandbox(api, cli, number):
    label = f"run={number.name}"
    with cli.spawn("run", "--label", label, "--", "sh", "-c", "echo up; sleep 1000") as child:
        assert child.stdout.readline() == b"up\n"
        os.killpg(child.pid, number)
        assert child.wait() == 128 + number
    assert only_sandbox(api, label).inspect()["state"] == "ended"


def test_a_run_whose_reader_leaves_destroys_its_sandbox(api, cli):
    with cli.spawn("run", "--label", "run=unread", "--", "yes") as child:
        assert child.stdout.readline() == b"y\n"
        child.stdout.close()
        assert child.wait() == 128 + signal.SIGPIPE
    assert only_sandbox(api, "run=unread").inspect()["state"] == "ended"


def test_a_sandbox_destroyed_under_a_command_is_not_the_commands_failure(create, cli):
    sandbox = create()
    with cli.spawn("exec", sandbox.id, "--", "sh", "-c", f"echo up; {gate('never')}") as child:
        assert child.stdout.readline() == b"up\n"
        sandbox.destroy()
        assert child.wait() == 125


def test_run_works_in_a_copy_of_a_directory(cli, scratch):
    project = scratch / "my project"
    (project / "empty").mkdir(parents=True)
    (project / ".hidden €").write_text("hidden\n")
    (project / "link").symlink_to(".hidden €")
    (project / "go.sh").write_text("#!/bin/sh -e\ncat link; test -L link; rmdir empty; rm .h*\n")
    (project / "go.sh").chmod(0o755)
    assert cli("run", "--dir", project, "--", "./go.sh").text() == "hidden\n"
    assert sorted(os.listdir(project)) == [".hidden €", "empty", "go.sh", "link"]


def test_what_is_blocked_comes_with_the_flag_or_setting_that_lets_it_through(cli, outside):
    fetch = ["--", "curl", "-fs", "http://web.corp.example.com:8080/"]
    assert "--allow web.corp.example.com" in cli("run", *fetch).refusal().stderr
    port = cli("run", "--allow", "web.corp.example.com", *fetch)
    port.refusal("--allow web.corp.example.com:8080")
    assert outside.connections == []

    allowed = cli("run", "--allow", "web.corp.example.com:8080", *fetch)
    assert (allowed.text(), allowed.stderr) == (WEB, "")

    private = cli("run", "--allow", "stray.example.com", "--", "curl", "-fs", "stray.example.com")
    private.refusal("[[egress.private]]", 'hosts = ["stray.example.com"]')


def test_a_policy_file_saved_on_windows_is_applied(api, cli, scratch):
    file = scratch / "policy.toml"
    file.write_bytes(b'\xef\xbb\xbf[egress]\r\nallow = ["a.example.com"]\r\n')
    created = cli("create", "--json", "--policy", file, "--allow", "b.example.com").json()
    with api.sandbox(created["id"]) as sandbox:
        assert sandbox.inspect()["policy"]["egress"]["allow"] == ["a.example.com", "b.example.com"]


def test_a_sandbox_is_created_listed_used_and_removed(api, cli):
    id = cli("create", "--label", "cli=walk", "--env", "WHO=me", "--ttl", "1h").text().strip()
    with api.sandbox(id) as sandbox:
        assert id in cli("ls").text()
        assert cli("ls", "--json", "--label", "cli=walk").json() == [sandbox.inspect()]
        assert "running" in cli("inspect", id).text()
        assert cli("inspect", "--json", id).json() == sandbox.inspect()
        result = cli("exec", "--json", id, "--", "printenv", "WHO").json()
        assert (result["exit_code"], result["stdout"]) == (0, "me\n")

        cli("rm", id).expect(0)
        assert sandbox.inspect()["state"] == "ended"
        assert id not in cli("ls").text()
        assert "destroyed" in cli("inspect", id).text()
        cli("exec", id, "--", "true").expect(125).refusal("ended")


def test_a_label_cannot_drive_the_terminal(create, cli):
    sandbox = create(labels={"note": "\x1b]0;title\x07\x1b[2J"})
    for shown in (cli("ls").text(), cli("inspect", sandbox.id).text()):
        assert "title" in shown
        assert "\x1b" not in shown


def test_cp_copies_a_file_both_ways(box, cli, scratch):
    data = random.Random(1).randbytes(100_000)
    (scratch / "a file").write_bytes(data)
    (scratch / "a file").chmod(0o750)
    cli("cp", "a file", f"{box.id}:/tmp/copied").expect(0)
    assert box.download("/tmp/copied") == data
    cli("cp", f"{box.id}:/tmp/copied", "back").expect(0)
    assert (scratch / "back").read_bytes() == data
    assert (scratch / "back").stat().st_mode & 0o777 == 0o750

    cli("cp", f"{box.id}:/tmp/absent", "back").refusal("/tmp/absent")
    assert (scratch / "back").read_bytes() == data


def test_cp_copies_a_directory_both_ways(box, cli, scratch):
    (scratch / "tree/branch").mkdir(parents=True)
    (scratch / "tree/branch/leaf").write_text("leaf")
    cli("cp", "tree", f"{box.id}:/tmp").expect(0)
    assert box.download("/tmp/tree/branch/leaf") == b"leaf"
    cli("cp", f"{box.id}:/tmp/tree", "back").expect(0)
    assert (scratch / "back/branch/leaf").read_text() == "leaf"


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--template", "py312"], "py312"),
        (["--allow", "*.com"], "*.com"),
        (["--memory", "0"], "--memory"),
        (["--vcpus", "4096"], "vcpus"),
        (["--timeout", "soon"], "--timeout"),
        (["--dir", "no-such-directory"], "no-such-directory"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_run_names_the_cause_and_creates_nothing(api, cli, flags, named):
    before = api.ids()
    assert cli("run", *flags, "--", "true").expect(125).refusal(named).stdout == b""
    assert api.ids() == before


def test_a_wrong_key_an_absent_daemon_and_an_unknown_id_are_explained(cli):
    cli("ls", env={"BLASTWALL_API_KEY": "wrong"}).refusal("key")
    absent = {"BLASTWALL_URL": "http://127.0.0.1:1"}
    cli("run", "--", "true", env=absent).expect(125).refusal("127.0.0.1:1")
    cli("rm", "f" * 32).refusal("f" * 32)


def test_a_client_needs_no_root_and_reads_its_configuration_file(api, scratch, unconfigured_cli):
    unconfigured_cli("run", "--", "true", root=False).expect(125).refusal("blastwall setup")
    file = scratch / ".config/blastwall/config.toml"
    file.parent.mkdir(parents=True)
    file.write_text(f'url = "{api.url}"\napi_key = "{api.key}"\n')
    assert unconfigured_cli("run", "--", "echo", "hi", root=False).text() == "hi\n"
