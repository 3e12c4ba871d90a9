"""The client commands for sandboxes that last: terminals, processes, files, ports, snapshots."""

import contextlib
import http.client
import json
import os
import random
import re
import signal
import socket
from datetime import datetime
from urllib.parse import urlsplit

import pytest

from harness import tier
from harness.api import gate
from harness.cli import Cli, line
from harness.wait import until

DETACH = "\x1d"
PROMPT = "$ "
# Answers only once its client has stopped sending.
REVERSER = """
import socket
server = socket.create_server(("127.0.0.1", 7001))
print("up", flush=True)
while True:
    with server.accept()[0] as peer, peer.makefile("rb") as received:
        peer.sendall(received.read()[::-1])
"""


def seconds_left(record):
    """From its creation to its deadline."""
    created, expires = (
        datetime.fromisoformat(record[field][:19]) for field in ("created_at", "expires_at")
    )
    return (expires - created).total_seconds()


def wait_for_output(cli, sandbox, process, text):
    until(lambda: text in cli("logs", sandbox, process).text(), f"the process to print {text}")


def test_a_shell_has_this_terminals_kind_and_size_and_job_control(api, box, terminal):
    shell = terminal(api, "shell", box.id)
    shell.expect(PROMPT)
    shell.type("echo $TERM $(stty size)\r")
    shell.expect("xterm 30 100")
    shell.type("""sh -c 'until [ "$(stty size)" = "41 133" ]; do sleep 0.1; done'; echo new$?\r""")
    shell.resize(41, 133)
    shell.expect("new0")

    shell.type("sh -c 'echo up$?; exec cat -n'\r")
    shell.expect("up0")
    shell.type("\x1a")
    shell.expect("Stopped")
    shell.expect(PROMPT)
    shell.type("fg\r")
    shell.expect("cat -n")
    shell.type("again\r")
    shell.expect("1\tagain")
    shell.type("\x03")
    shell.expect(PROMPT)
    shell.type("exit $?\r")
    assert shell.finish() == 128 + signal.SIGINT


def test_vim_is_left_and_found_again_with_its_screen(api, box, terminal):
    first = terminal(api, "exec", box.id, "-it", "--", "vim", "-u", "NONE", "-N", "poem.txt")
    first.expect("poem.txt")
    first.type("iunsaved-é")
    first.expect("é")
    first.type(DETACH)
    way_back = first.way_back()
    assert first.finish() == 0

    second = terminal(api, *way_back)
    # Once as it was first typed, and once as vim draws it anew.
    second.expect("é")
    second.expect("unsaved-é")
    second.type("!\x1b:wq\r")
    assert second.finish() == 0
    assert box.download("poem.txt").decode() == "unsaved-é!\n"


def test_a_signalled_client_restores_the_terminal_and_leaves_the_process(api, box, cli, terminal):
    session = terminal(api, "exec", box.id, "-it", "-c", "echo up; cat")
    session.expect("up")
    session.child.terminate()
    process = session.way_back()[-1]
    assert session.finish() == 128 + signal.SIGTERM
    assert process in cli("ps", box.id, "--running", "-q").text()
    cli("shell", box.id, "--attach", process).expect(125).refusal("not a terminal")
    cli("kill", box.id, process).expect(0)


def test_run_on_a_terminal_keeps_its_sandbox_only_when_detached_from(api, terminal):
    script = "echo up; read code; exit $code"
    ended = terminal(api, "run", "-it", "--label", "terminal=ended", "-c", script)
    ended.expect("up")
    ended.type("7\r")
    assert ended.finish() == 7
    assert [record["state"] for record in api.sandboxes(label="terminal=ended")] == ["ended"]

    left = terminal(api, "run", "-it", "--detach-key", "ctrl-q", "-c", script)
    left.expect("up")
    left.type("\x11")
    way_back = left.way_back()
    assert left.finish() == 0
    with api.sandbox(way_back[1]) as sandbox:
        assert seconds_left(sandbox.inspect()) >= 900
        again = terminal(api, *way_back)
        again.expect("up")
        again.type("9\r")
        assert again.finish() == 9


def test_without_a_terminal_a_shell_reads_a_script_and_t_still_gives_one(box, cli):
    assert cli("shell", box.id, stdin=b"echo $((6 * 7)); exit 3").expect(3).stdout == b"42\n"
    assert cli("exec", box.id, "-t", "--", "stty", "size").text() == "24 80\r\n"


def test_a_run_with_a_timeout_outlasts_a_suspended_client(api, cli):
    script = f"echo up; {gate('go')}; echo done"
    with cli.spawn("run", "--label", "run=suspended", "--timeout", "2h", "-c", script) as child:
        assert child.stdout.readline() == b"up\n"
        child.send_signal(signal.SIGSTOP)
        (record,) = api.sandboxes(label="run=suspended")
        assert seconds_left(record) > 7200
        api.sandbox(record["id"]).upload("go")
        child.send_signal(signal.SIGCONT)
        assert (child.stdout.read(), child.wait()) == (b"done\n", 0)


def test_a_background_process_is_fed_listed_and_read(box, cli):
    process = line(cli("exec", box.id, "--detach", "-i", "-c", "printf err >&2; cat; exit 4"))
    cli("stdin", box.id, process, stdin=b"one\n").expect(0)
    wait_for_output(cli, box.id, process, "one")
    assert re.search(rf"{process} +\d+ +running ", cli("ps", box.id).text())
    with cli.spawn("logs", box.id, "--follow") as follower:
        assert follower.stdout.readline() == b"one\n"
        cli("stdin", box.id, process[-12:], "--close", stdin=b"\xfftwo").expect(0)
        assert (follower.stdout.read(), follower.wait()) == (b"\xfftwo", 0)

    part = cli("logs", box.id, process, "--stdout-offset", 5, "--stderr-offset", 1).expect(0)
    assert (part.stdout, part.stderr) == (b"two", "rr")
    assert cli("logs", box.id, "--tail-bytes", 2).text() == "wo"
    assert json.loads(cli("logs", box.id, "--json").text().splitlines()[-1])["exit_code"] == 4
    cli("stdin", box.id, process, stdin=b"late").refusal("has exited")
    cli("logs", box.id, "nonesuch").refusal("nonesuch", "blastwall ps")
    assert cli("exec", box.id, "--detach", "--", "no-such-program").expect(127).stdout == b""


def test_kill_sends_the_signal_that_is_named(box, cli):
    process = cli("exec", box.id, "--detach", "--json", "--", "sleep", "1000").json()["id"]
    cli("kill", box.id, process, "--signal", "NOPE").refusal("signal")
    cli("kill", box.id, process, "--signal", "usr1").expect(0)
    cli("logs", box.id, process, "--follow").expect(0)
    (newest,) = cli("ps", box.id, "-n", 1, "--json").json()
    assert (newest["id"], newest["exit"]["signal"]) == (process, signal.SIGUSR1)


def test_files_are_made_moved_listed_watched_and_removed(box, cli, scratch):
    top, name = f"{box.id}:tree", "a b&c=%41\n€"
    (scratch / name).write_text("12345")
    cli("files", "mkdir", f"{top}/inner", "--mode", "750").expect(0)
    with cli.spawn("files", "watch", "-r", "--json", top) as watcher:
        events = map(json.loads, watcher.stdout)
        assert next(events) == {"type": "start"}
        cli("cp", name, top).expect(0)
        cli("files", "mv", f"{top}/{name}", "tree/inner").expect(0)
        assert {"type": "moved_to", "path": f"inner/{name}"} in events

    (entry,) = cli("files", "ls", "--json", f"{top}/inner").json()
    assert (entry["name"], entry["size_bytes"]) == (name, 5)
    assert cli("files", "ls", f"{top}/inner").text().endswith("a b&c=%41\\n€\n")
    assert re.search(r"Mode: +0750", cli("files", "stat", f"{top}/inner").text())
    cli("files", "rm", top).refusal("not empty")
    cli("files", "rm", "-r", f"{box.id}:").refusal("name what to remove")
    cli("files", "ls", "tree").refusal("ID:PATH")
    cli("files", "rm", "-r", top).expect(0)
    cli("files", "stat", top).refusal("tree")


def test_a_copied_file_keeps_its_time_and_is_written_through_a_link(box, cli, scratch):
    (scratch / "dated").write_text("new")
    os.utime(scratch / "dated", (1234567890, 1234567890))
    box.run("mkdir times; echo old > times/real; ln -s real times/link")
    for name in ("fresh/dated", "link"):
        cli("cp", "dated", f"{box.id}:times/{name}").expect(0)
    seen = box.run("cd times; stat -c %Y fresh/dated real; readlink link; cat real")
    assert seen.split() == ["1234567890", "1234567890", "real", "new"]


def test_forward_carries_a_half_closed_connection_and_resets_a_refused_one(box, cli):
    server = line(cli("exec", box.id, "--detach", "--", "python3", "-S", "-c", REVERSER))
    wait_for_output(cli, box.id, server, "up")
    data = random.Random(0).randbytes(tier.scaled(1000, lab=200) * 1000)
    with cli.spawn("forward", box.id, "0:7001", "0:7002") as forward:
        served, unserved = (forward.stdout.readline().decode().split(":") for _ in range(2))
        assert served[0] == "127.0.0.1"
        with (
            pytest.raises(ConnectionResetError),
            socket.create_connection((unserved[0], int(unserved[1])), tier.PATIENCE) as peer,
        ):
            peer.recv(1)
        with socket.create_connection((served[0], int(served[1])), tier.PATIENCE) as peer:
            peer.sendall(data)
            peer.shutdown(socket.SHUT_WR)
            exact = peer.makefile("rb").read() == data[::-1]
        assert exact
        assert b"7002" in forward.stderr.readline()
        cli("forward", box.id, f"{int(served[1])}:7001").refusal("cannot listen", "0:7001")
    cli("kill", box.id, server).expect(0)


def test_a_preview_reaches_a_port_without_a_key(box, cli):
    script = REVERSER.replace("7001", "7003").replace(
        "peer.sendall(received.read()[::-1])",
        r"list(iter(received.readline, b'\r\n')); peer.sendall(b'HTTP/1.0 200 OK\r\n\r\nhello')",
    )
    server = line(cli("exec", box.id, "--detach", "--", "python3", "-S", "-c", script))
    wait_for_output(cli, box.id, server, "up")
    url = urlsplit(line(cli("preview", box.id, 7003, "--expires", "10m")))
    browser = http.client.HTTPConnection("127.0.0.1", url.port, timeout=tier.PATIENCE)
    with contextlib.closing(browser):
        browser.request("GET", "/", headers={"Host": url.netloc})
        assert browser.getresponse().read() == b"hello"
    cli("kill", box.id, server).expect(0)


@pytest.mark.timeout(4 * tier.PATIENCE)
def test_a_sandbox_is_paused_snapshotted_and_rolled_back(api, cli):
    flags = ("--ttl", "1h", "--on-expiry", "pause", "--idle-pause", "2h")
    with api.sandbox(line(cli("create", *flags))) as sandbox:
        record = cli("update", sandbox.id, "--ttl", "none", "--json").json()
        settings = (record["expires_at"], record["on_expiry"], record["idle_pause_seconds"])
        assert settings == (None, "pause", 7200)
        process = line(cli("exec", sandbox.id, "--detach", "-i", "--", "cat"))
        assert line(cli("pause", sandbox.id)) == sandbox.id
        assert re.search(rf"{sandbox.id} +paused", cli("ls").text())
        assert cli("resume", sandbox.id, "--json").json()["state"] == "running"
        cli("stdin", sandbox.id, process, stdin=b"awake").expect(0)
        wait_for_output(cli, sandbox.id, process, "awake")

        sandbox.upload("state", b"good")
        snapshot = line(cli("snapshot", sandbox.id, "--name", "cli-good", "--protect"))
        cli("snapshot", "create", sandbox.id, "--name", "cli-good").refusal("exists")
        sandbox.upload("state", b"bad")
        cli("rollback", sandbox.id, "cli-good").expect(0)
        assert sandbox.download("state") == b"good"
    assert cli("logs", sandbox.id, process).text() == "awake"

    assert line(cli("snapshot", "ls", sandbox.id, "-q")) == snapshot
    assert re.search(r"Protected: +yes", cli("snapshot", "inspect", snapshot).text())
    booted = cli("run", "--snapshot", "cli-good", "--boot", "--", "cat", "state")
    assert booted.text() == "good"
    assert "booted from its disk" in booted.stderr
    cli("snapshot", "rm", "cli-good").refusal("protected")
    cli("snapshot", "unprotect", "cli-good").expect(0)
    assert line(cli("snapshot", "rm", "cli-good")) == snapshot
    cli("create", "--snapshot", "cli-good").refusal("does not exist")


@pytest.mark.timeout(4 * tier.PATIENCE)
def test_a_terminal_outlives_the_daemon_and_a_fork_reports_each_child(
    own_daemon, scratch, terminal
):
    settings = {"on_shutdown": "keep", "capacity": {"sandboxes": 2, "wait_seconds": 0}}
    api = own_daemon.start(**settings)
    sandbox = api.create()
    session = terminal(api, "exec", sandbox.id, "-it", "-c", "stty -echo; echo up; cat -n")
    session.expect("up")
    session.type("before\r")
    session.expect("1\tbefore")
    own_daemon.kill()
    session.expect("trying again")
    session.type("during\r")
    own_daemon.start(listen=urlsplit(api.url).netloc, **settings)
    assert "before" not in session.expect("2\tduring")
    session.type("\x04")
    assert session.finish() == 0

    cli = Cli(scratch, BLASTWALL_URL=api.url, BLASTWALL_API_KEY=api.key)
    sandbox.upload("state", b"inherited")
    forked = cli("fork", sandbox.id, "--count", 2).expect(1).refusal("did not start")
    (child,) = forked.stdout.decode().split()
    assert api.sandbox(child).download("state") == b"inherited"
