"""Terminals, and the WebSocket that attaches to a process."""

import base64

import pytest

from harness import websocket
from harness.background import Background

SIZE = {"cols": 80, "rows": 24}
PROMPT = b"ready> "


@pytest.fixture
def shell(box):
    shell = Background(box, ["bash", "--norc", "-i"], pty=SIZE, env={"PS1": PROMPT.decode()})
    yield shell
    shell.signal("KILL")


def attach(process, query=""):
    return websocket.connect(process.api, f"{process.path}/attach{query}")


def press(terminal, keys, until=PROMPT):
    """What the terminal shows from these keys on."""
    terminal.data.clear()
    terminal.send(keys)
    terminal.wait_for(until)
    return bytes(terminal.data)


def test_a_terminal_has_its_size_and_is_resized_by_either_route(shell):
    with attach(shell) as terminal:
        terminal.wait_for(PROMPT)
        assert terminal.events == [{"type": "start", "process_id": shell.id}]
        press(terminal, b"stty size; tty\r", until=b"24 80\r\n/dev/pts/")
        terminal.send({"type": "resize", "cols": 132, "rows": 50})
        press(terminal, b"stty size\r", until=b"50 132\r\n")
        shell.resize(cols=100, rows=30).expect(204)
        press(terminal, b"stty size\r", until=b"30 100\r\n")


def test_ctrl_c_and_job_control_act_on_the_foreground_job(shell):
    with attach(shell) as terminal:
        terminal.wait_for(PROMPT)
        press(terminal, b"sh -c 'echo job$((1+1)); exec sed s/ping/pong/'\r", until=b"job2")
        assert b"Stopped" in press(terminal, b"\x1a")
        press(terminal, b"fg\r", until=b"sed s/")
        press(terminal, b"a ping\n", until=b"a pong")
        press(terminal, b"\x03")
        terminal.send(b"exit\r")
        assert terminal.wait_for_event("exit")["exit_code"] == 130
        assert terminal.finish() == websocket.NORMAL


def test_vim_edits_a_file(box):
    editor = Background(box, ["vi", "/tmp/edited"], pty=SIZE)
    with attach(editor) as terminal:
        terminal.wait_for(b'"/tmp/edited"')
        terminal.send("iprice: 5 €\x1b:wq\r".encode())
        assert terminal.wait_for_event("exit")["exit_code"] == 0
    assert box.download("/tmp/edited").decode() == "price: 5 €\n"


def test_a_shell_outlives_its_socket_and_a_new_one_misses_nothing(shell):
    with attach(shell) as first:
        first.wait_for(PROMPT)
        first.send(b"kept=7; echo set$kept\r")
        first.wait_for(b"set7")
    shell.write(b"echo away$kept\r").expect(204)
    shell.wait_for(b"away7")
    with attach(shell, f"?stdout_offset={len(first.data)}") as second, attach(shell) as watcher:
        second.send(b"exit $kept\r")
        assert second.finish() == watcher.finish() == websocket.NORMAL
    with attach(shell) as late:
        assert late.wait_for_event("exit")["exit_code"] == 7
    assert first.data + second.data == watcher.data == late.data == shell.output()[0]


def test_without_a_terminal_bytes_stay_exact_and_the_streams_apart(box):
    process = Background(box, "cat; printf done >&2", open_stdin=True)
    with attach(process) as socket:
        socket.send(bytes(range(256)))
        socket.send({"type": "eof"})
        assert socket.finish() == websocket.NORMAL
    assert socket.data == bytes(range(256))
    assert [event["type"] for event in socket.events] == ["start", "stderr", "exit"]
    assert base64.b64decode(socket.events[1]["data"]) == b"done"


def test_eof_on_a_terminal_is_ctrl_d(box):
    process = Background(box, ["wc", "-l"], pty=SIZE)
    process.write(b"a\nb\n", close="true").expect(204)
    stdout, stderr, exit = process.output()
    assert (stdout, stderr, exit["exit_code"]) == (b"a\r\nb\r\n2\r\n", b"", 0)


def test_a_bad_message_closes_the_socket_with_its_cause_and_spares_the_process(shell):
    for message, named in [
        ("ls\r", "bad text message"),
        ({"type": "shrink"}, "shrink"),
        ({"type": "resize", "cols": 0, "rows": 24}, "cols"),
    ]:
        with attach(shell) as terminal:
            terminal.send(message)
            assert terminal.finish() == websocket.ERROR
            assert named in terminal.close_reason
    shell.write(b"exit 4\r").expect(204)
    assert shell.wait()["exit_code"] == 4
    shell.resize(**SIZE).problem(409, "process_exited")


def test_bad_terminal_requests_are_refused(api, box, shell):
    for size in ({"cols": 0, "rows": 24}, {"cols": 65536, "rows": 24}, {"rows": 24}):
        shell.resize(**size).problem(422, naming="cols")
        api.post(f"{box.path}/processes", {"argv": ["sh"], "pty": size}).problem(422, naming="cols")
    api.get(f"{shell.path}/attach").problem(400, "websocket_required")
    attach(shell, "?stdout_offset=x").refusal().problem(422, naming="stdout_offset")
    websocket.connect(api.with_key(None), f"{shell.path}/attach").refusal().problem(401)
