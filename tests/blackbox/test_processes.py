"""Background processes: their input, their signals, and output that is never lost."""

import random
import uuid

import pytest

from harness import tier
from harness.background import Background
from harness.outside import BANNER, BANNER_PORT
from harness.tier import KIB, MIB
from harness.wait import eventually, threads, until

KEPT = 64 * MIB
# Old output is dropped this much at a time.
DROPPED_AT_ONCE = 8 * MIB


def test_a_process_is_listed_and_inspected_while_it_runs_and_afterwards(api, box):
    process = Background(box, "echo $$; read; exit 3", open_stdin=True)
    assert int(process.wait_for(b"\n")) == process.started["pid"]
    running = process.inspect()
    assert (running["exit"], running["user"], running["pty"]) == (None, "user", False)
    newer = box.exec(["true"])["process_id"]

    first = api.get(f"{box.path}/processes", limit=1).json()
    second = api.get(f"{box.path}/processes", limit=1, cursor=first["next_cursor"]).json()
    assert [first["items"][0]["id"], *second["items"]] == [newer, running]

    process.write(b"\n").expect(204)
    assert process.wait()["exit_code"] == 3
    assert process.inspect() in api.get(f"{box.path}/processes").json()["items"]


def test_a_silent_exec_gets_its_pid_while_it_runs(api, box):
    with box.stream(["sleep", "infinity"]) as output:
        path = f"{box.path}/processes/{output.process_id}"
        pid = until(lambda: api.get(path).json()["pid"], "the pid")
        box.run(f"kill {pid}")
        assert output.finish()["signal"] == 15


def test_a_process_that_cannot_start_says_so_at_once(box):
    started = Background(box, ["no-such-program"]).started
    assert started["pid"] is None
    assert (started["exit"]["reason"], started["exit"]["exit_code"]) == ("failed_to_start", 127)


def test_input_arrives_exactly_and_in_order_until_it_is_closed(box):
    data = random.Random(0).randbytes(tier.scaled(3 * MIB, lab=600 * KIB))
    process = Background(box, ["cat"], stdin="first", open_stdin=True)
    process.write(data).expect(204)
    process.write(iter([b"in ", b"chunks"]), close="true").expect(204)
    stdout, _, exit = process.output()
    assert exit["exit_code"] == 0
    assert stdout == b"first" + data + b"in chunks"
    process.write(b"late").problem(409, "stdin_closed")


def test_input_is_refused_unless_it_was_left_open(box):
    process = Background(box, ["sleep", "infinity"])
    assert "open_stdin" in process.write(b"x").problem(409, "stdin_closed")["hint"]
    process.signal("KILL").expect(204)


def test_input_that_is_never_closed_does_not_hold_the_answer(box):
    assert box.run("echo hi", open_stdin=True) == "hi\n"


def test_a_signal_reaches_the_whole_tree_and_nothing_else(box):
    bystander = Background(box, ["cat"], open_stdin=True)
    child = "sh -c 'echo $$; exec sleep infinity'"
    process = Background(box, f"{child} & (setsid {child} &); wait")
    until(lambda: process.output(follow="false")[0].count(b"\n") == 2, "both children")
    process.signal("SIGTERM").expect(204)
    stdout, _, exit = process.output()
    assert (exit["reason"], exit["signal"], exit["exit_code"]) == ("signaled", 15, None)
    for pid in stdout.decode().split():
        eventually(lambda pid=pid: box.get(f"/proc/{pid}/stat").expect(404))
    process.signal(9).problem(409, "process_exited")
    bystander.write(close="true").expect(204)
    assert bystander.wait()["exit_code"] == 0


def test_a_signal_can_be_handled(box):
    process = Background(box, "trap 'exit 7' USR1; sleep infinity & echo ready; wait")
    process.wait_for(b"ready")
    process.signal("usr1").expect(204)
    assert process.wait()["exit_code"] == 7


def test_a_client_that_drops_three_times_gets_each_line_once_and_in_order(box):
    parts = "for n in 0 1 2 3; do seq $((n * 7500 + 1)) $((n * 7500 + 7500)); read; done"
    process, seen = Background(box, parts, open_stdin=True), b""
    for _ in range(3):
        with process.events(stdout_offset=len(seen)) as events:
            event = next(events)
            assert event["offset"] == len(seen)
            seen += event["data"][:-1] or event["data"]
        process.write(b"\n").expect(204)
    process.write(b"\n").expect(204)
    seen += process.output(stdout_offset=len(seen))[0]
    assert seen.decode().split("\n") == [*map(str, range(1, 30_001)), ""]


def test_output_is_read_late_after_the_exit_and_after_the_sandbox_has_ended(create):
    sandbox = create()
    process = Background(
        sandbox, "echo early; echo oops >&2; read; echo late; exit 5", open_stdin=True
    )
    until(lambda: process.inspect()["stderr_bytes"], "the first output")
    process.wait_for(b"early\n")
    assert process.output(follow="false") == (b"early\n", b"oops\n", None)
    with process.events(stdout_offset=6, stderr_offset=5) as events:
        process.write(b"\n").expect(204)
        *chunks, exit = events
    assert (b"".join(chunk["data"] for chunk in chunks), exit["exit_code"]) == (b"late\n", 5)

    def is_all_there():
        assert process.output() == (b"early\nlate\n", b"oops\n", exit)
        assert process.output(stdout_offset=3, stderr_offset=4) == (b"ly\nlate\n", b"\n", exit)
        assert process.output(stdout_offset=2**64 - 1, stderr_offset=5) == (b"", b"", exit)
        assert process.inspect()["stdout_bytes"] == 11

    is_all_there()
    unfinished = Background(sandbox, "echo so far; sleep infinity")
    unfinished.wait_for(b"so far\n")
    with unfinished.events() as events:
        sandbox.destroy()
        assert list(events)[-1]["reason"] == "sandbox_ended"
    is_all_there()
    assert unfinished.output()[0] == b"so far\n"
    unfinished.signal(9).problem(409, "sandbox_ended")
    unfinished.write(b"x").problem(409, "sandbox_ended")


@pytest.mark.timeout(600)
def test_a_slow_reader_loses_nothing_and_a_late_one_is_told_of_the_gap(box):
    total, block = tier.scaled(88, lab=2) * MIB, 64 * KIB
    expected = b"".join(index.to_bytes(4) * (block // 4) for index in range(total // block))
    program = (
        f"import sys\ninput()\nfor index in range({total // block}):\n"
        f"    sys.stdout.buffer.write(index.to_bytes(4) * {block // 4})"
    )
    process = Background(box, ["python3", "-Sc", program], open_stdin=True)
    counts = []

    def has_stopped_writing():
        counts.append(process.inspect()["stdout_bytes"])
        return counts[-1] >= min(total, KEPT) and counts[-3:] == [counts[-1]] * 3

    with process.events() as events:
        process.write(b"\n").expect(204)
        until(has_stopped_writing, "the process to get as far ahead as it may")
        read = 0
        while (event := next(events))["type"] == "stdout":
            assert event["offset"] == read
            assert expected.startswith(event["data"], read), read
            read += len(event["data"])
    assert (read, event["type"], event["exit_code"]) == (total, "exit", 0)

    with process.events() as events:
        event, kept_from = next(events), 0
        if event["type"] == "gap":
            assert (event["stream"], event["from"]) == ("stdout", 0)
            kept_from, event = event["to"], next(events)
    assert min(total, KEPT) <= total - kept_from <= KEPT + DROPPED_AT_ONCE + MIB
    assert event["offset"] == kept_from
    assert expected.startswith(event["data"], kept_from)


@pytest.mark.parametrize(
    ("route", "status", "id"), [("exec", 200, "process_id"), ("processes", 201, "id")]
)
def test_a_repeated_request_runs_its_command_once(api, box, route, status, id):
    key = uuid.uuid4().hex

    def send(command=f"echo ran | tee -a /tmp/{key}"):
        headers = {"Idempotency-Key": key}
        return api.request("POST", f"{box.path}/{route}", {"command": command}, headers=headers)

    with threads(4) as pool:
        answers = list(pool.map(lambda _: send().json(status), range(4)))
    until(lambda: api.get(f"{box.path}/processes/{answers[0][id]}").json()["exit"], "the exit")
    answers.append(send().json(status))
    assert len({answer[id] for answer in answers}) == 1
    if route == "exec":
        assert {answer["stdout"] for answer in answers} == {"ran\n"}
    assert box.download(f"/tmp/{key}") == b"ran\n"
    send("true").problem(422, "idempotency_key_reused")


def test_bad_requests_about_a_process_name_the_cause_and_leave_it_running(api, box):
    process = Background(box, ["cat"], open_stdin=True)
    output = f"{process.path}/output"
    for named, answer in [
        ("command", api.post(f"{box.path}/processes", {})),
        ("open_stdin", api.post(f"{box.path}/processes", {"command": "true", "open_stdin": "yes"})),
        ("limit", api.get(f"{box.path}/processes", limit=0)),
        ("cursor", api.get(f"{box.path}/processes", cursor="next")),
        ("stdout_offset", api.get(output, stdout_offset=-1)),
        ("stderr_offset", api.get(output, stderr_offset="end")),
        ("follow", api.get(output, follow="maybe")),
        ("offset", api.get(output, offset=0)),
        ("close", process.write(b"refused", close="later")),
        ("closed", process.write(b"refused", closed="true")),
        *(("signal", process.signal(signal)) for signal in ("SIGNONE", "", 0, 65, -9, None)),
        ("terminal", process.resize(cols=80, rows=24)),
    ]:
        answer.problem(422, "invalid_request", naming=named)
    process.write(b"taken", close="true").expect(204)
    assert process.output()[0] == b"taken"


def test_a_process_is_found_only_in_its_own_sandbox(api, box, create):
    other = create()
    for id in (box.exec(["true"])["process_id"], "0" * 32, "1"):
        path = f"{other.path}/processes/{id}"
        for answer in [
            api.get(path),
            api.get(f"{path}/output"),
            api.get(f"{path}/attach"),
            api.post(f"{path}/stdin", b"x"),
            api.post(f"{path}/signal", {"signal": 9}),
            api.post(f"{path}/resize", {"cols": 1, "rows": 1}),
        ]:
            answer.problem(404, "process_not_found")


def test_a_resume_fails_outbound_connections_and_keeps_those_within_the_guest(api, create, outside):
    host = "web.corp.example.com"
    sandbox = create(allow=[f"{host}:{BANNER_PORT}"])
    program = f"""
import socket

def dial(family, prefix):
    connection = socket.socket(family)
    connection.connect((prefix + socket.gethostbyname('{host}'), {BANNER_PORT}))
    assert connection.recv({len(BANNER)}, socket.MSG_WAITALL) == {BANNER}
    return connection

outbound = [dial(socket.AF_INET, ''), dial(socket.AF_INET6, '::ffff:')]
server = socket.create_server(('', 7000))
inner = [
    (socket.create_connection((address, 7000)), server.accept()[0])
    for address in ('127.0.0.1', outbound[0].getsockname()[0])
]
print('connected', flush=True)
for connection in outbound:
    try:
        print(connection.recv(1))
    except ConnectionError:
        print('failed')
dial(socket.AF_INET, '')
for near, far in inner:
    near.send(b'kept')
    print(far.recv(4).decode())
"""
    process = Background(sandbox, ["python3", "-Sc", program])
    process.wait_for(b"connected")
    api.post(f"{sandbox.path}/pause", {}).expect(200)
    api.post(f"{sandbox.path}/resume", {}).expect(200)
    process.wait()
    assert process.output()[:2] == (b"connected\nfailed\nfailed\nkept\nkept\n", b"")
    assert len(outside.connections) == 3


@pytest.mark.heavy
def test_a_guest_with_no_disk_or_processes_left_is_still_inspected_and_destroyed(api, box, create):
    sandbox = create(disk_mib=256)
    sandbox.upload("kept", b"old")
    neighbour = Background(box, ["cat"], open_stdin=True)
    # Threads fill the process table as processes do, and cost less. One command gets under a third.
    program = """
import _thread, os
held = _thread.allocate_lock()
held.acquire()
_thread.stack_size(64 * 1024)
os.write(1, b'ready ')
os.read(0, 1)
try:
    for _ in range(100_000):
        _thread.start_new_thread(held.acquire, ())
except RuntimeError:
    os.write(1, b'full')
held.acquire()
"""
    fillers = [Background(sandbox, ["python3", "-Sc", program], open_stdin=True) for _ in range(4)]
    fill = "for size in 16M 1M 64K 4K; do while fallocate -l $size fill$((++n)); do :; done; done"
    assert "No space left" in sandbox.exec(fill)["stderr"]
    sandbox.put("kept", b"n" * 4 * MIB).problem(413, "sandbox_disk_full")
    for filler in fillers:
        filler.wait_for(b"ready")
        filler.write(b"\n").expect(204)
        filler.wait_for(b"full")
    assert sandbox.exec(["true"])["reason"] == "failed_to_start"

    assert sandbox.inspect()["state"] == "running"
    usage = api.get(f"{sandbox.path}/metrics").json()
    assert usage["disk_used_bytes"] > 0.9 * usage["disk_total_bytes"]
    assert sandbox.download("kept") == b"old"
    assert api.get(f"{sandbox.path}/files/list", path=".").json()["items"]
    assert [filler.inspect()["exit"] for filler in fillers] == [None] * 4
    assert box.run("echo room > /tmp/room; cat /tmp/room") == "room\n"

    fillers[0].signal("KILL").expect(204)
    assert fillers[0].wait()["signal"] == 9
    eventually(lambda: sandbox.run(["true"]))
    sandbox.destroy()
    assert sandbox.wait_for_end() == ("destroyed", "user")
    neighbour.write(b"still here", close="true").expect(204)
    assert neighbour.output()[0] == b"still here"
