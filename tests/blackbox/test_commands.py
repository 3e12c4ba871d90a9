"""Running commands, buffered and streamed."""

import random
import signal

import pytest

from harness import tier
from harness.api import gate
from harness.tier import MIB
from harness.wait import eventually, threads


def test_a_result_has_both_streams_and_the_exit_code(box):
    result = box.exec("echo out; echo err >&2; exit 7")
    assert result.pop("process_id")
    assert result.pop("duration_ms") >= 0
    expected = {
        "reason": "exited",
        "exit_code": 7,
        "signal": None,
        "stdout": "out\n",
        "stderr": "err\n",
        "truncated": False,
        "blocked": [],
    }
    assert {name: result[name] for name in expected} == expected


def test_arguments_reach_the_program_untouched(box):
    arguments = ["two words", "$HOME", "*", "", "'\"; exit 1", "line\nbreak", "€"]
    assert box.run(["printf", "[%s]", *arguments]) == "".join(f"[{x}]" for x in arguments)


def test_commands_run_as_user_at_home_with_sudo(box):
    assert box.run("id -un; pwd; echo $HOME; sudo -n id -un").split() == [
        "user",
        "/home/user",
        "/home/user",
        "root",
    ]
    assert box.run("id -un; pwd", user="root", cwd="/tmp").split() == ["root", "/tmp"]


def test_a_commands_variables_override_the_sandboxs(create):
    sandbox = create(env={"A": "create", "B": "create"})
    assert sandbox.run('echo "$A $B"', env={"B": "exec $A"}) == "create exec $A\n"
    assert sandbox.run('echo "$A $B"') == "create create\n"


def test_standard_input_is_the_given_text_or_empty(box):
    assert box.run(["cat"], stdin="é\r\n" * 50_000) == "é\r\n" * 50_000
    assert box.run(["cat"]) == ""
    assert box.run(["true"], stdin="never read" * 50_000) == ""


def test_death_by_signal_is_told_from_an_exit(box):
    result = box.exec("kill -TERM $$")
    assert (result["reason"], result["signal"]) == ("signaled", signal.SIGTERM)
    assert result["exit_code"] is None


@pytest.mark.parametrize(
    ("argv", "fields", "code", "named"),
    [
        (["no-such-program"], {}, 127, "no-such-program"),
        (["/etc/passwd"], {}, 126, "/etc/passwd"),
        (["true"], {"cwd": "/no/such/place"}, 126, "/no/such/place"),
        (["true"], {"user": "no-such-user"}, 126, "no-such-user"),
    ],
    ids=["missing", "not executable", "no directory", "no user"],
)
def test_a_command_that_cannot_start_says_why(box, argv, fields, code, named):
    result = box.exec(argv, **fields)
    assert (result["reason"], result["exit_code"]) == ("failed_to_start", code)
    assert named in result["error"]


def test_output_arrives_as_it_is_written(box):
    with box.stream(f"printf first; {gate('/tmp/seen')}; printf ' second'; exit 3") as output:
        output.wait_for(b"first")
        box.upload("/tmp/seen")
        assert output.finish()["exit_code"] == 3
    assert output.stdout == b"first second"


def test_a_character_split_across_writes_stays_whole_and_bytes_stay_exact(box):
    head, tail = r"printf 'a%.0s' {1..8191}; printf '\xe2'", r"printf '\x82\xac\xff\x00'"
    with box.stream(f"{head}; {gate('/tmp/split')}; {tail}") as output:
        output.wait_for(b"\xe2")
        box.upload("/tmp/split")
        output.finish()
    assert output.stdout == b"a" * 8191 + "€".encode() + b"\xff\x00"
    assert box.run(f"{head}; sleep 0.3; {tail}") == "a" * 8191 + "€\ufffd\x00"


def test_heavy_output_on_both_streams_is_exact(box):
    count = tier.scaled(10, lab=2)
    out, err = (random.Random(seed).randbytes(MIB + 1) for seed in (1, 2))
    box.upload("/tmp/out", out)
    box.upload("/tmp/err", err)
    with box.stream(f"cat {'/tmp/out ' * count} & cat {'/tmp/err ' * count} >&2; wait") as output:
        assert output.finish()["exit_code"] == 0
    exact = (output.stdout == out * count, output.stderr == err * count)
    assert exact == (True, True)
    assert box.run("echo next") == "next\n"


def test_a_long_buffered_stream_keeps_its_head_and_tail(box):
    result = box.exec("echo head; head -c 1500000 /dev/zero | tr '\\0' x; echo tail; echo err >&2")
    assert result["truncated"]
    assert (result["stdout"][:6], result["stdout"][-6:]) == ("head\nx", "xtail\n")
    assert len(result["stdout"]) < MIB + 1024
    assert result["stderr"] == "err\n"


def test_a_background_child_does_not_hold_the_answer_and_may_keep_writing(box):
    child = f"{gate('/tmp/answered')}; head -c 300000 /dev/zero && echo >&2 && touch /tmp/wrote"
    assert box.run(["sh", "-c", f"({child}) & echo parent"]) == "parent\n"
    box.upload("/tmp/answered")
    box.wait_for_file("/tmp/wrote")


def test_a_timeout_kills_the_whole_tree(box):
    script = "sleep 4001 & setsid sh -c 'echo detached; exec sleep 4002' & wait"
    # On a busy host, a short limit may pass before there is a tree to kill.
    for limit in (1, 4, 16, 64):
        result = box.exec(script, timeout_seconds=limit)
        assert result["reason"] == "timeout"
        if result["stdout"]:
            break
    assert result["stdout"] == "detached\n"
    assert "sleep\0" + "400" not in box.run("cat /proc/[0-9]*/cmdline; true")


def test_orphans_are_reaped_and_exit_codes_stay_with_their_owners(box):
    orphans = f"for i in {{1..{tier.scaled(200, lab=50)}}}; do ( (exit 99) & ); done"
    with threads(1) as background:
        orphaning = background.submit(box.exec, f"{orphans}; exit 42")
        codes = [box.exec(["sh", "-c", f"exit {code}"])["exit_code"] for code in range(8)]
        assert orphaning.result()["exit_code"] == 42
    assert codes == list(range(8))

    def no_zombies():
        assert ") Z " not in box.run("cat /proc/[0-9]*/stat; true")

    eventually(no_zombies)


@pytest.mark.heavy
def test_running_out_of_memory_is_named_and_the_sandbox_carries_on(create):
    sandbox = create()
    result = sandbox.exec(["python3", "-S", "-c", "[b'x' * 2**24 for _ in range(64)]"])
    assert result["reason"] == "out_of_memory", result
    assert sandbox.exec("kill -KILL $$")["reason"] == "signaled"
    assert sandbox.run("echo usable") == "usable\n"


def test_process_pools_and_localhost_work_with_the_network_closed(box):
    script = """
import multiprocessing, socket
with multiprocessing.Pool(2) as pool:
    print(sum(pool.map(abs, [-1, -2, -3])))
server = socket.create_server(("127.0.0.1", 0))
socket.create_connection(("localhost", server.getsockname()[1])).send(b"local")
print(server.accept()[0].recv(5).decode())
socket.gethostbyname(socket.gethostname())
"""
    result = box.exec(["python3", "-c", script])
    assert (result["stdout"], result["stderr"], result["blocked"]) == ("6\nlocal\n", "", [])


def test_commands_run_side_by_side(box):
    with box.stream(f"echo waiting; {gate('/tmp/beside')}") as output:
        output.wait_for(b"waiting")
        box.run(["touch", "/tmp/beside"])
        assert output.finish()["exit_code"] == 0


def test_a_process_outlives_its_client(box):
    script = f"echo started; {gate('/tmp/left')}; head -c 300000 /dev/zero && touch /tmp/lived"
    with box.stream(script) as output:
        output.wait_for(b"started")
    box.upload("/tmp/left")
    box.wait_for_file("/tmp/lived")
