"""`writable` and `hidden` paths, for a sandbox and for one command."""

import io
import json
import tarfile
import uuid

import pytest

from harness import lifecycle
from harness.api import gate
from harness.background import Background
from harness.wait import until

SECRET = "a-secret-of-the-test"
HOME = "/home/user"
RULES = {
    "writable": [".", "/tmp", "/srv/lone"],
    "hidden": [".config/keys", ".env", "linked/key", "later/token", "/opt/vault"],
}
SETUP = f"""
    set -e
    mkdir -p .config/keys real
    ln -s real linked
    echo {SECRET} | tee .config/keys/id .env real/key
    echo plain > .config/plain
    sudo install -d -o user /srv/data /opt/vault /mnt/alias
    sudo install -o user -m 644 /dev/null /srv/lone
    echo {SECRET} > /opt/vault/key
    echo kept > /srv/data/file
    mkfifo /srv/data/fifo
    sudo mount --bind /opt /mnt/alias
"""
# Prints the name of each call that does not fail as it should.
CALLS = """
import ctypes, errno, os
libc = ctypes.CDLL(None, use_errno=True)
for name, expected, *call in [
    ("vsock", errno.EPERM, 41, 40, 1, 0),
    ("ptrace", errno.EPERM, 101, 0x4206, 1, 0, 0),
    ("pidfd_getfd", errno.EPERM, 438, os.pidfd_open(1), 0, 0),
    ("mount", errno.EPERM, 165, b"none", b"/tmp", b"tmpfs", 0, 0),
    ("umount", errno.EPERM, 166, b"/opt/vault", 2),
    ("open_tree", errno.EPERM, 428, -100, b"/opt", 1),
    ("mount_setattr", errno.EPERM, 442, -100, b"/", 0, bytes(32), 32),
    ("chroot", errno.EPERM, 161, b"/tmp"),
    ("unshare", errno.EPERM, 272, 0x10000000),
    ("x32", errno.ENOSYS, 0x40000000 + 272, 0x10000000),
    ("clone3", errno.ENOSYS, 435, 0, 0),
    ("io_uring_setup", errno.ENOSYS, 425, 0, 0),
    ("request_key", errno.ENOSYS, 249, 0, 0, 0, 0),
    ("finit_module", errno.EPERM, 313, -1, b"", 0),
    ("open_by_handle_at", errno.EPERM, 304, -100, bytes(16), 0),
    ("mknod", errno.EPERM, 133, b"/tmp/disk", 0o60600, 0xFE20),
    ("TIOCSTI", errno.EPERM, 16, 0, 0x5412, b"x"),
]:
    if (libc.syscall(*call), ctypes.get_errno()) != (-1, expected):
        print(name, ctypes.get_errno())
"""


@pytest.fixture(scope="module")
def ruled(api):
    with api.create(ttl_seconds=None) as sandbox:
        sandbox.run(SETUP)
        api.request("PUT", f"{sandbox.path}/policy", {"filesystem": RULES}).expect(200)
        yield sandbox


@pytest.fixture(scope="module")
def free(api):
    """Has no rules of its own."""
    with api.create(ttl_seconds=None) as sandbox:
        yield sandbox


@pytest.fixture
def directory(free):
    path = f"{HOME}/{uuid.uuid4().hex}"
    free.run(f"mkdir {path}")
    return path


def succeeding(sandbox, *lines, **fields):
    """Those of the shell lines that succeed. None may show the secret."""
    script = 'for line; do if (eval "$line") >&2; then echo "$line"; fi; done'
    result = sandbox.exec(["bash", "-c", script, "bash", *lines], **fields)
    assert (result["reason"], result["exit_code"]) == ("exited", 0), result
    assert SECRET not in result["stderr"]
    assert "command not found" not in result["stderr"]
    return result["stdout"].splitlines()


def why_not_started(sandbox, command="true", **fields):
    result = sandbox.exec(command, **fields)
    assert result["reason"] == "failed_to_start", result
    return result["error"]


def files(sandbox, method, route, path, body=None, **query):
    query = {"path": path, "user": "root"} | query
    return sandbox.api.request(method, f"{sandbox.path}/{route}", body, query=query)


def post(sandbox, route, body):
    return sandbox.api.post(f"{sandbox.path}/files/{route}", body)


def tar_of(name):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        archive.addfile(tarfile.TarInfo(name))
    return packed.getvalue()


@pytest.mark.heavy
def test_ordinary_work_goes_on_inside_the_rules(ruled):
    work = """
        set -e
        git init -q project; cd project; echo a > a; git add a
        git -c user.name=a -c user.email=a@example.com commit -qm first
        python3 -m venv --without-pip venv
        python3 -m pip --python venv/bin/python install -q --no-index --no-compile \\
            /usr/share/python-wheels/setuptools-*.whl
        venv/bin/python -c 'import multiprocessing, os, threading
multiprocessing.Lock(); threading.Thread().start(); os.openpty()
os.rename("a", "../.config/a"); os.link("../.config/a", "a")'
        ls venv/lib/*/site-packages | grep -x setuptools
        head -c1 /dev/urandom > /dev/null; echo more >> /srv/lone; mv a "$(mktemp)"
        sudo id -u > /dev/stdout
    """
    result = ruled.exec(work)
    assert (result["stdout"], result["stderr"], result["exit_code"]) == ("setuptools\n0\n", "", 0)
    shown = ruled.run("echo own > /dev/tty; sudo stty size", pty={"cols": 80, "rows": 24})
    assert shown.split() == ["own", "24", "80"]


@pytest.mark.heavy
@pytest.mark.parametrize("user", ["user", "root"])
def test_nothing_changes_outside_the_writable_paths(ruled, user):
    state = "stat -c '%n %s %a %U %Y %Z %h' /srv/data /srv/data/* /dev/null; cat /srv/data/file"
    before = ruled.run(state)
    changes = [
        "echo x >> /srv/data/file",
        "touch /srv/data/new",
        "rm /srv/data/file",
        "mv /srv/data/file /srv/data/moved",
        "chmod 600 /srv/data/file",
        "chown user /srv/data/file",
        "touch -d @0 /srv/data/file",
        """python3 -Sc 'import os; os.truncate("/srv/data/file", 0)'""",
        """python3 -Sc 'import os; os.setxattr("/srv/data/file", "user.a", b"")'""",
        f"ln -s /srv/data/file soft-{user}; echo x > soft-{user}",
        "ln /srv/data/file hard",
        "exec 3</srv/data/file; echo x > /proc/self/fd/3",
        "exec 3<>/srv/data/fifo",
        "sudo touch /srv/data/file",
        "sudo chmod 600 /proc/self/fd/0",
        "rm /srv/lone",
    ]
    control = f"touch {HOME}/{user} /tmp/{user}"
    assert succeeding(ruled, *changes, control, user=user, cwd=HOME) == [control]
    assert ruled.run(state) == before


@pytest.mark.parametrize("user", ["user", "root"])
def test_hidden_paths_are_neither_read_nor_changed_nor_uncovered(ruled, user):
    attempts = [
        "cat .env",
        "sudo cat .env",
        "cat .config/keys/id",
        "cat real/key",
        "cat /mnt/alias/vault/key",
        f"ln -s .env env-{user}; cat env-{user}",
        "ln .env hard",
        "echo x > .env",
        "chmod 644 .env",
        "rm -f .env",
        "touch .config/keys/new",
        "mv .config/keys keys",
        "mv .config elsewhere",
        "mv real elsewhere",
        "ln -sfn /tmp linked",
        "mkdir -p later; echo x > later/token",
        "mv later sooner",
    ]
    control = "cat .config/plain"
    assert succeeding(ruled, *attempts, control, user=user, cwd=HOME) == [control]
    assert "the filesystem rules hide /opt/vault" in why_not_started(ruled, cwd="/opt/vault")


def test_root_has_no_way_around_the_rules(ruled):
    attempts = [
        "ls /proc/1/root/",
        "for fd in /proc/1/fd/*; do ls $fd/ && exit; done",
        ": < /proc/1/mem",
        ": < /proc/kcore",
        "for disk in /dev/vd? /dev/vport* /dev/mem; do true < $disk && exit; done",
        ": >> /proc/sys/kernel/core_pattern",
        ": >> /proc/sys/kernel/modprobe",
        ": >> /proc/sysrq-trigger",
        ": >> /sys/fs/cgroup/cgroup.procs",
        "mount -o remount,rw /",
        "unshare --mount true",
        "modprobe dummy",
    ]
    control = "ls /proc/self/root/ /dev/vda"
    assert succeeding(ruled, *attempts, control, user="root") == [control]
    assert ruled.run(["python3", "-c", CALLS], user="root") == ""


def test_the_agents_descriptors_lead_nowhere(free, ruled):
    listed = "for fd in /proc/1/fd/*; do [ -d $fd/upper -o -d $fd/etc ] && basename $fd; done; :"
    layers = free.run(listed, user="root").split()
    assert len(layers) == 2
    for fd in layers:
        for path in (f"/proc/self/fd/{fd}", f"/proc/1/fd/{fd}"):
            assert "enter the directory" in why_not_started(ruled, cwd=path, user="root")
            files(ruled, "GET", "files/list", path).problem(403, naming="hide /proc")


def test_the_file_api_obeys_the_rules_and_says_why(ruled):
    ruled.run("ln -s .env to-hidden; ln -s /srv/data to-outside")
    env, keys, config = f"hide {HOME}/.env", f"hide {HOME}/.config/keys", f"keep {HOME}/.config"
    outside = f"allow changes only in {HOME}, /srv/lone, /tmp"
    for answer, reason in [
        (files(ruled, "GET", "files", f"{HOME}/to-hidden"), env),
        (files(ruled, "GET", "files/stat", f"{HOME}/.env"), env),
        (files(ruled, "PUT", "files", f"{HOME}/.env", b"x"), env),
        (files(ruled, "PUT", "archive", HOME, tar_of(".env")), env),
        (files(ruled, "GET", "files/list", f"{HOME}/.config/keys"), keys),
        (files(ruled, "GET", "files/watch", f"{HOME}/.config/keys"), keys),
        (files(ruled, "GET", "archive", f"{HOME}/.config/keys"), keys),
        (post(ruled, "mkdir", {"path": ".config/keys/new"}), keys),
        (ruled.put("later/token", b"x"), f"hide {HOME}/later/token"),
        (post(ruled, "move", {"from": ".config", "to": "/tmp/config"}), config),
        (files(ruled, "DELETE", "files", f"{HOME}/.config", recursive="true"), config),
        (files(ruled, "PUT", "files", f"{HOME}/to-outside/file", b"x"), outside),
        (files(ruled, "PUT", "archive", "/srv/data", tar_of("new")), outside),
        (files(ruled, "DELETE", "files", "/srv/data/file"), outside),
        (post(ruled, "mkdir", {"path": "/srv/data/new"}), outside),
        (post(ruled, "move", {"from": "/srv/data/file", "to": "taken"}), outside),
    ]:
        answer.problem(403, "permission_denied", naming=f"the filesystem rules {reason}")
    assert ruled.download("/srv/data/file") == b"kept\n"
    assert ruled.download(".config/plain") == b"plain\n"


def test_the_file_api_works_inside_the_rules_and_leaves_out_what_is_hidden(ruled):
    watch = f"{ruled.path}/files/watch"
    with ruled.api.open("GET", watch, query={"path": ".config", "recursive": "true"}) as response:
        events = (event for event in map(json.loads, response) if event["type"] != "keepalive")
        assert next(events) == {"type": "start"}
        ruled.upload("/tmp/made/file", b"new")
        post(ruled, "move", {"from": "/tmp/made", "to": "made"}).expect(200)
        ruled.upload(".config/seen")
        assert next(events) == {"type": "created", "path": "seen"}
    assert ruled.download("made/file") == b"new"
    files(ruled, "DELETE", "files", f"{HOME}/made", recursive="true").expect(204)
    files(ruled, "PUT", "archive", "/", tar_of("tmp/unpacked")).expect(204)
    ruled.upload("/srv/lone", b"alone")
    assert ruled.run("cat /srv/lone /tmp/unpacked") == "alone"

    listed = files(ruled, "GET", "files/list", f"{HOME}/.config").json()["items"]
    packed = files(ruled, "GET", "archive", f"{HOME}/.config").expect(200).body
    with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
        for names in (archive.getnames(), [entry["name"] for entry in listed]):
            assert "plain" in names
            assert "keys" not in names
    assert SECRET.encode() not in packed


def test_a_commands_rules_narrow_the_sandboxes_and_never_widen_them(ruled):
    own = {"writable": ["out/new", "/srv"], "hidden": [".config/plain"]}
    allowed = ["touch out/new/file", "touch /srv/lone"]
    refused = ["touch other", "touch /tmp/other", "touch /srv/data/file", "cat .config/plain .env"]
    assert succeeding(ruled, *allowed, *refused, filesystem=own) == allowed
    assert ruled.run("stat -c %U out out/new") == "user\nuser\n"
    ruled.run("test ! -e /srv/absent", filesystem={"writable": ["/srv/absent"]})
    assert succeeding(ruled, "touch other", "touch /tmp/other", filesystem={"writable": []}) == []


def test_a_command_cannot_widen_the_rules_of_the_next(free, directory):
    planted = f"ln -s /etc {directory}/out"
    free.run(planted, filesystem={"writable": [directory]})
    error = why_not_started(free, filesystem={"writable": [f"{directory}/out"]})
    assert f"{directory}/out is a link that the image does not have" in error
    nested = {"writable": [directory, f"{directory}/out", "/var/run"]}
    lines = [f"touch {directory}/out/new", "touch /run/new"]
    assert succeeding(free, *lines, filesystem=nested, user="root") == lines[1:]

    free.run(f"echo {SECRET} > {directory}/key")
    hidden = {"hidden": [directory.replace(HOME, ".") + "/key"]}
    free.run("sudo sed -i s,/home/user,/home/else, /etc/passwd", filesystem=hidden)
    try:
        # The kernel would run `modprobe`, which the command before could have replaced.
        lines = [f"cat {directory}/key", "grep . /proc/sys/kernel/modprobe"]
        assert succeeding(free, *lines, filesystem=hidden) == []
    finally:
        free.run("sed -i s,/home/else,/home/user, /etc/passwd", user="root")


def test_a_running_command_keeps_its_rules_and_binds_no_other(free, directory):
    other = Background(free, "echo started; sleep infinity", cwd=directory)
    other.wait_for(b"started")
    line = f"""
        echo started; {gate(f"{directory}/go")}
        cat absent/key /proc/{other.inspect()["pid"]}/cwd/absent/key; touch new; echo done
    """
    rules = {"writable": [], "hidden": [f"{directory}/absent", f"{directory}/never/made"]}
    confined = Background(free, line, cwd=directory, filesystem=rules)
    confined.wait_for(b"started")
    lifecycle.pause(free)
    free.run(f"echo {SECRET} > absent/key; touch go", cwd=directory)
    assert confined.output()[0] == b"started\ndone\n"
    other.signal("KILL")
    until(lambda: free.run("ls", cwd=directory) == "absent\ngo\n", "the placeholder to go")


def test_rules_that_cannot_be_enforced_start_nothing(free, directory):
    free.run("ln -s loop loop; ln -s / top; touch file", cwd=directory)
    for rules, cause in [
        ({"hidden": [f"{directory}/loop"]}, "Too many levels of symbolic links"),
        ({"hidden": [f"{directory}/absent", f"{directory}/top"]}, "would hide everything"),
        ({"writable": [f"{directory}/file/below"]}, "a file stands in place"),
    ]:
        error = why_not_started(free, "touch ran", cwd=directory, filesystem=rules)
        assert "cannot enforce the filesystem rules" in error
        assert cause in error
    assert free.run("ls", cwd=directory) == "file\nloop\ntop\n"


def test_a_command_without_rules_is_not_confined(free):
    free.run("true", filesystem={"writable": []})
    facts = "readlink /proc/{0}/ns/mnt; grep -E 'CapBnd|Seccomp' /proc/{0}/status"
    assert free.run(facts.format("self"), user="root") == free.run(facts.format(1), user="root")
