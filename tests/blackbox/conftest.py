"""Fixtures, time limits and failure reports.

A new state directory or a new shape costs a guest boot, so tests share `api`, and `box` too when
they leave it as they found it. A test that stops or reconfigures a daemon takes `own_daemon`.
"""

import contextlib
import os
import shutil
import signal
import tempfile
from pathlib import Path

import pytest

pytest.register_assert_rewrite("harness")

from harness import clients, e2b, namespaces, tier  # noqa: E402
from harness.cli import Cli  # noqa: E402
from harness.cluster import behind_a_door  # noqa: E402
from harness.daemon import Daemon  # noqa: E402
from harness.outside import Outside  # noqa: E402
from harness.policy import Secret  # noqa: E402
from harness.servers import S3, Postgres  # noqa: E402
from harness.terminal import on_a_terminal  # noqa: E402
from harness.wait import threads  # noqa: E402

LOG_TAIL_LINES = 40
# Together too slow for the lab, and mostly about what is the same on every VMM.
HEAVY_FILES = """
    access api approvals audit backup cli cli_long_lived cli_policy clients cluster cluster_failures
    command_rules company_proxy doctor events file_operations filesystem_rules keys limits migrate
    observability operation policies quotas request_rules setup tenants
"""
# These run a second time, through a node that has none of their sandboxes.
FORWARDED_FILES = "e2b e2b_javascript e2b_walls mcp"
# Where each daemon's log stood when the current test began.
_log_offsets = {}


def pytest_addoption(parser):
    meaning = "run only the tests that use the shared daemon, only the others, or FORWARDED_FILES"
    parser.addoption("--part", choices=["shared", "own", "forwarded"], help=meaning)
    parser.addoption("--thorough", action="store_true", help="run heavy tests in the lab too")


def pytest_sessionstart():
    if problems := list(tier.problems()):
        raise pytest.UsageError("; ".join(problems))
    clients.make_importable()
    namespaces.isolate()
    # The daemon's unprivileged processes must be able to reach their state directory.
    os.umask(0o022)
    # Being told to stop must clean up as Ctrl-C does. Setting SIGINT also undoes a parent
    # shell's ignoring of it, which the commands under test would inherit.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)


def pytest_collection_modifyitems(config, items):
    def wanted(item):
        part = "shared" if "daemon" in item.fixturenames else "own"
        on_this_vmm = all(marker.args == (tier.VMM,) for marker in item.iter_markers("vmm"))
        needs = item.get_closest_marker("firecracker_from")
        if needs and (tier.VMM != "firecracker" or tier.firecracker_version() < needs.args):
            return False
        subject = item.path.stem.removeprefix("test_")
        heavy = item.get_closest_marker("heavy") or subject in HEAVY_FILES.split()
        if config.getoption("part") == "forwarded" and part == "shared":
            part, heavy = subject in FORWARDED_FILES.split() and "forwarded", True
        left_out = tier.LAB and heavy and not config.getoption("thorough")
        return on_this_vmm and not left_out and config.getoption("part") in (None, part)

    config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
    items[:] = sorted(filter(wanted, items), key=lambda x: not x.get_closest_marker("first"))


@contextlib.contextmanager
def _time_limit(item):
    marker = item.get_closest_marker("timeout")
    seconds = marker.args[0] if marker else 2 * tier.PATIENCE
    signal.signal(signal.SIGALRM, lambda *_: pytest.fail(f"not done after {seconds} s"))
    signal.alarm(seconds)
    try:
        yield
    finally:
        signal.alarm(0)


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_setup(item):
    for log in list(_log_offsets):
        if log.exists():
            _log_offsets[log] = log.stat().st_size
        else:
            del _log_offsets[log]
    with _time_limit(item):
        yield


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_call(item):
    with _time_limit(item):
        yield


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_teardown(item):
    with _time_limit(item):
        yield


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport():
    report = (yield).get_result()
    if report.skipped:
        report.outcome, report.longrepr = "failed", "this suite allows no skips"
    if report.failed:
        for log, offset in _log_offsets.items():
            lines = log.read_bytes()[offset:].decode(errors="replace").splitlines()
            if lines:
                title = f"log of the {log.parent.name} daemon"
                report.sections.append((title, "\n".join(lines[-LOG_TAIL_LINES:])))


@pytest.fixture(scope="session")
def workspace():
    # Not /tmp, which is often in memory and mounted without the devices that a jail needs.
    path = Path(tempfile.mkdtemp(prefix="bw-", dir=os.environ.get("TMPDIR", "/var/tmp")))
    path.chmod(0o755)
    yield path
    _log_offsets.clear()
    shutil.rmtree(path)


@pytest.fixture
def scratch(workspace):
    """An empty directory that any user can read."""
    path = Path(tempfile.mkdtemp(dir=workspace))
    path.chmod(0o755)
    return path


@pytest.fixture(scope="session", autouse=True)
def _outside(workspace):
    outside = Outside(workspace / "outside")
    yield outside
    outside.neighbour.close()


@pytest.fixture
def outside(_outside):
    """The resolvers and servers, with nothing recorded yet."""
    _outside.reset()
    return _outside


@pytest.fixture(scope="session")
def watch_log():
    """Has a failure show the end of a daemon's log."""
    return lambda daemon: _log_offsets.setdefault(daemon.log, 0)


@pytest.fixture(scope="session")
def postgres(workspace):
    with Postgres(workspace / "postgres") as server:
        yield server


@pytest.fixture(scope="session")
def s3(workspace):
    with S3(workspace / "s3") as server:
        yield server


@pytest.fixture
def cluster(_cluster):
    """The `_cluster` of the test's file, which is reset afterwards."""
    yield _cluster
    _cluster.reset()


@pytest.fixture(scope="session")
def daemon(request, workspace, watch_log, _outside):
    egress = _outside.egress_settings() | {
        "deny": ["banned.corp.example.com"],
        "sets": {"mirrors": ["git.corp.example.com", "packages.corp.example.com"]},
    }
    settings = {"egress": egress, "pool": {"base": {"min": 1, "max": 1}}}
    if request.config.getoption("part") == "forwarded":
        servers = map(request.getfixturevalue, ["postgres", "s3"])
        with behind_a_door(workspace, *servers, watch_log, **settings) as daemon:
            yield daemon
        return
    daemon = Daemon(workspace / "shared", **settings)
    watch_log(daemon)
    try:
        daemon.start()
        yield daemon
    finally:
        daemon.wipe()


@pytest.fixture(scope="session")
def api(daemon):
    return daemon.api


@pytest.fixture(scope="session")
def box(api):
    """A sandbox with no policy."""
    with api.create(ttl_seconds=None) as sandbox:
        yield sandbox


@pytest.fixture(scope="module")
def governed(api):
    """A sandbox for a module's tests, each of which sets the policy that it needs."""
    with api.create(ttl_seconds=None) as sandbox:
        yield sandbox


@pytest.fixture
def secret(api):
    """A name and a value that are not stored yet, and are deleted after the test."""
    secret = Secret(api)
    yield secret
    assert secret.delete().status in (204, 404)


@pytest.fixture
def meanwhile():
    """Starts a call that will be held, and gives its future."""
    with threads(4) as pool:
        yield pool.submit


@pytest.fixture
def create(api):
    """Creates sandboxes that are destroyed after the test."""
    with contextlib.ExitStack() as stack:
        yield lambda **fields: stack.enter_context(api.create(**fields))


@pytest.fixture(scope="session")
def _own_daemon(workspace, watch_log, _outside):
    daemon = Daemon(workspace / "own", egress=_outside.egress_settings())
    watch_log(daemon)
    yield daemon
    daemon.wipe()


@pytest.fixture
def own_daemon(_own_daemon):
    """A daemon for this test to start. It has no pool unless asked, and earlier tests' records."""
    _own_daemon.configure()
    yield _own_daemon
    _own_daemon.reset()


@pytest.fixture
def cli(scratch, api):
    return Cli(scratch, BLASTWALL_URL=api.url, BLASTWALL_API_KEY=api.key)


@pytest.fixture
def e2b_env(api, monkeypatch):
    e2b.point_at(api, monkeypatch)


@pytest.fixture
def unconfigured_cli(scratch):
    return Cli(scratch)


@pytest.fixture
def terminal(scratch):
    """Starts a client of an API on a new terminal of 30 rows and 100 columns."""

    def start(api, *arguments, piped=None):
        return stack.enter_context(on_a_terminal(scratch, api, arguments, piped))

    with contextlib.ExitStack() as stack:
        yield start
