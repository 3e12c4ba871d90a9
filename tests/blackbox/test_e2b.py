"""E2B's own Python SDK, unmodified, against the daemon."""

import io
import urllib.error
import urllib.request

import pytest

from harness import tier
from harness.e2b import point_at
from harness.wait import until

pytestmark = pytest.mark.usefixtures("e2b_env")
PATIENT = {"timeout": tier.PATIENCE}


@pytest.fixture(scope="module")
def sdk():
    import e2b

    return e2b


@pytest.fixture(scope="module")
def _shared(sdk, api):
    with pytest.MonkeyPatch.context() as monkeypatch:
        point_at(api, monkeypatch)
        with sdk.Sandbox.create(timeout=3600, envs={"WHO": "sandbox"}) as sandbox:
            yield sandbox


@pytest.fixture
def sandbox(_shared):
    return _shared


def fetch(url, data=None):
    headers = {"Content-Type": "application/octet-stream"}
    try:
        with urllib.request.urlopen(urllib.request.Request(url, data, headers)) as answer:
            return answer.status, answer.read()
    except urllib.error.HTTPError as error:
        return error.code, error.read()


def test_commands_stream_take_input_and_can_be_killed(sdk, sandbox):
    run = sandbox.commands.run
    line = "echo $WHO $ALSO $E2B_SANDBOX_ID; id -un >&2"
    result = run(line, envs={"ALSO": "call"}, user="root", **PATIENT)
    assert (result.stdout, result.stderr) == (f"sandbox call {sandbox.sandbox_id}\n", "root\n")

    cat = run("cat; exit 3", background=True, stdin=True, **PATIENT)
    cat.send_stdin("héllo")
    cat.close_stdin()
    with pytest.raises(sdk.CommandExitException) as failure:
        cat.wait()
    assert (failure.value.exit_code, failure.value.stdout) == (3, "héllo")

    sleeper = run("sleep 600", background=True, timeout=0)
    assert sleeper.pid in [process.pid for process in sandbox.commands.list()]
    assert sandbox.commands.kill(sleeper.pid)
    assert not sandbox.files.exists(f"/proc/{sleeper.pid}")
    assert not sandbox.commands.kill(sleeper.pid)


def test_files_carry_metadata_and_a_watch_has_an_upload_at_the_next_poll(sdk, sandbox):
    files = sandbox.files
    assert [files.make_dir("/srv/w/deep"), files.make_dir("/srv/w/deep")] == [True, False]
    watch = files.watch_dir("/srv/w", recursive=True)
    written = files.write('/srv/w/deep/a "b"', "text", metadata={"by": "me"})
    assert [(event.type.value, event.name) for event in watch.get_new_events()] == [
        (kind, 'deep/a "b"') for kind in ("create", "chmod", "write")
    ]
    assert watch.get_new_events() == []
    watch.stop()
    (_, entry) = files.list("/srv/w", depth=2)
    assert (entry.path, entry.owner, entry.metadata) == (written.path, "user", {"by": "me"})
    assert files.read(files.rename(entry.path, "moved").path) == "text"
    files.remove("/srv/w")
    with pytest.raises(sdk.FileNotFoundException):
        files.get_info("/srv/w")


def test_a_pause_keeps_processes_and_only_connect_ends_it(sdk, sandbox):
    cat = sandbox.commands.run("cat", background=True, stdin=True, timeout=0)
    cat.disconnect()
    assert [sandbox.pause(), sandbox.pause(), sandbox.is_running()] == [True, False, False]
    with pytest.raises(sdk.SandboxException, match="paused"):
        sandbox.files.read("/etc/hostname")
    assert sandbox.get_info().state == sdk.SandboxState.PAUSED
    again = sdk.Sandbox.connect(sandbox.sandbox_id, timeout=3600).commands.connect(cat.pid)
    again.send_stdin("still here")
    again.close_stdin()
    assert again.wait().stdout == "still here"


@pytest.mark.heavy
def test_a_terminal_is_resized_and_typed_into(sdk, sandbox):
    terminal, seen = sandbox.pty.create(sdk.PtySize(rows=24, cols=80), **PATIENT), bytearray()
    sandbox.pty.resize(terminal.pid, sdk.PtySize(rows=30, cols=111))
    sandbox.pty.send_stdin(terminal.pid, b"stty size; exit\n")
    assert terminal.wait(on_pty=seen.extend).exit_code == 0
    assert b"30 111" in seen


@pytest.mark.heavy
def test_each_failure_of_a_command_is_the_sdks_own_exception(sdk, sandbox):
    with pytest.raises(sdk.TimeoutException):
        sandbox.commands.run("sleep 600", timeout=1)
    with pytest.raises(sdk.InvalidArgumentException, match="/absent"):
        sandbox.commands.run("true", cwd="/absent")
    with pytest.raises(sdk.CommandExitException) as blocked:
        sandbox.commands.run("curl -s https://closed.example.com")
    assert "blocked closed.example.com" in blocked.value.error


@pytest.mark.heavy
def test_uploads_arrive_whole_in_every_form(sdk, sandbox):
    data = bytes(range(256)) * 4096
    sandbox.files.write("zipped", io.BytesIO(data), use_octet_stream=True, gzip=True)
    names = ["many/a", 'many/ü "q"']
    sandbox.files.write_files([{"path": name, "data": data} for name in names])
    for name in ["zipped", *names]:
        assert sandbox.files.read(name, format="bytes") == data
    sandbox.commands.run("ln -s many link")
    link = sandbox.files.get_info("link")
    assert (link.type, link.symlink_target) == (sdk.FileType.DIR, "/home/user/many")


@pytest.mark.heavy
def test_a_signed_url_works_for_its_file_its_direction_and_its_time(sandbox):
    assert fetch(sandbox.upload_url("signed a"), b"by url")[0] == 200
    url = sandbox.download_url("signed a", use_signature_expiration=600)
    assert fetch(url) == (200, b"by url")
    late = sandbox.download_url("signed a", use_signature_expiration=-5)
    for answer in [fetch(url, b"x"), fetch(url.replace("signed", "other")), fetch(late)]:
        assert answer[0] == 401


@pytest.mark.heavy
def test_snapshots_and_forks_have_the_files_and_tokens_of_their_own(sdk, sandbox):
    sandbox.files.write("kept", "before")
    snapshot = sandbox.create_snapshot(name="e2b-kept")
    (fork,) = sandbox.fork()
    sandbox.files.write("kept", "after")
    with fork, sdk.Sandbox.create("e2b-kept") as restored:
        for clone in (fork, restored):
            assert fetch(clone.download_url("kept")) == (200, b"before")
    assert sdk.Sandbox.list_snapshots(name="e2b-kept").next_items() == [snapshot]
    assert [sdk.Sandbox.delete_snapshot(snapshot.snapshot_id) for _ in "12"] == [True, False]


@pytest.mark.heavy
def test_lists_filter_and_page_and_a_killed_sandbox_is_gone(sdk, api):
    metadata = {"odd key&": "a=b %20"}
    made = [sdk.Sandbox.create(metadata=metadata) for _ in range(2)]
    ids = [sandbox.sandbox_id for sandbox in made]
    pages = sdk.Sandbox.list(query=sdk.SandboxQuery(metadata=metadata), limit=1)
    assert [pages.next_items()[0].sandbox_id for _ in ids] == ids[::-1]
    assert not pages.has_next
    assert api.sandbox(ids[0]).inspect()["labels"] == metadata
    (sample,) = made[0].get_metrics()
    assert 0 < sample.mem_used < sample.mem_total

    waiting = made[0].commands.run("sleep 600", background=True, timeout=0)
    assert [sandbox.kill() for sandbox in [*made, made[0]]] == [True, True, False]
    with pytest.raises(sdk.SandboxException, match="was killed or reached its end of life"):
        waiting.wait()
    with pytest.raises(sdk.SandboxNotFoundException):
        made[0].get_info()


@pytest.mark.heavy
def test_a_sandbox_that_resumes_by_itself_wakes_for_a_request(sdk):
    with sdk.Sandbox.create(lifecycle={"on_timeout": "pause", "auto_resume": True}) as sandbox:
        sandbox.files.write("kept", "text")
        sandbox.set_timeout(3)
        until(lambda: sandbox.get_info().state == sdk.SandboxState.PAUSED, "the pause")
        assert sandbox.files.read("kept") == "text"


@pytest.mark.heavy
def test_a_template_is_built_from_steps_and_files(sdk, scratch):
    (scratch / "app").mkdir()
    (scratch / "app" / ("long-" * 30)).write_text("long")
    (scratch / "it's.txt").write_text("quoted")
    steps = (
        sdk.Template(file_context_path=scratch)
        .from_base_image()
        .copy("app", "/opt/app")
        .copy("it's.txt", "/opt/app/")
        .set_envs({"GREETING": 'say "hi"'})
        .set_workdir("/opt/app")
        .run_cmd('echo "$GREETING" > /etc/built\necho step-output', user="root")
        .set_start_cmd("touch /tmp/up; sleep infinity", sdk.wait_for_file("/tmp/up"))
    )
    lines, size = [], {"cpu_count": 1, "memory_mb": 256}
    sdk.Template.build(steps, "e2b-built", on_build_logs=lines.append, **size)
    assert "step-output" in [line.message for line in lines]
    assert sdk.Template.exists("e2b-built")
    with sdk.Sandbox.create("e2b-built") as sandbox:
        result = sandbox.commands.run("cat * /etc/built; id -un; ls /tmp/up")
        assert result.stdout == 'quotedlongsay "hi"\nuser\n/tmp/up\n'
    assert sdk.Sandbox.delete_snapshot("e2b-built")

    failing = sdk.Template().from_base_image().run_cmd("exit 7")
    with pytest.raises(sdk.BuildException, match="7"):
        sdk.Template.build(failing, "e2b-failed", **size)
    assert not sdk.Template.exists("e2b-failed")
