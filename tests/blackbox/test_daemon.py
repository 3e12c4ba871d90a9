"""Starting, configuring, stopping and killing the daemon."""

import socket

import pytest

from harness.api import gate
from harness.namespaces import NEIGHBOUR
from harness.outside import WEB
from harness.probe import keep_probing, probe
from harness.wait import eventually, threads, until

POOL = {"base": {"min": 1, "max": 1}}


def assert_only_these_machines_remain(state, ids):
    def check():
        for kind, holders in state.machine_resources().items():
            assert holders == set(ids), kind
        assert len(state.machine_processes()) == len(ids)

    eventually(check)


@pytest.mark.heavy
@pytest.mark.first
def test_a_first_start_killed_while_it_builds_leaves_no_broken_template(own_daemon):
    own_daemon.wipe()
    api = own_daemon.launch(spare_slots=0)
    until(own_daemon.state.vmms, "the template's guest to start")
    api.get("/healthz").expect(200)
    api.get("/readyz").expect(503)
    own_daemon.kill()

    own_daemon.start(spare_slots=0)
    with api.create() as sandbox:
        assert sandbox.run("echo whole") == "whole\n"
    assert_only_these_machines_remain(own_daemon.state, [])


@pytest.mark.heavy
def test_a_later_start_keeps_the_key_the_records_and_the_snapshot(own_daemon):
    api = own_daemon.start()
    key, sandbox = api.key, api.create(labels={"kept": "yes"})
    sandbox.destroy()
    record = sandbox.inspect()
    assert own_daemon.stop() == 0

    own_daemon.start()
    assert (api.key, sandbox.inspect()) == (key, record)
    assert api.create().created["started_from"] == "restore"
    assert api.metric("blastwall_snapshot_builds_total") == 0


@pytest.mark.heavy
def test_draining_destroys_everything(own_daemon):
    api = own_daemon.start(on_shutdown="drain", pool=POOL)
    sandbox = api.create()
    with sandbox.stream("echo started; sleep 1000") as output:
        output.wait_for(b"started")
        assert own_daemon.stop() == 0
    assert_only_these_machines_remain(own_daemon.state, [])
    own_daemon.start()
    assert sandbox.inspect()["state"] == "ended"


@pytest.mark.heavy
def test_by_default_sandboxes_outlive_the_daemon_and_pooled_machines_do_not(own_daemon):
    api = own_daemon.start(on_shutdown=None, pool=POOL)
    sandbox = api.create(env={"KEPT": "variable"})
    sandbox.run(f"echo memory > /dev/shm/kept; ({gate('go')}; touch went) &")
    until(lambda: api.metric("blastwall_pool_idle") == 1, "the pool to refill")
    assert own_daemon.stop() == 0
    assert len(own_daemon.state.machine_processes()) == 1

    own_daemon.start()
    assert sandbox.inspect() == sandbox.created
    assert sandbox.run("cat /dev/shm/kept; echo $KEPT; touch go") == "memory\nvariable\n"
    sandbox.wait_for_file("went")


@pytest.mark.heavy
def test_the_start_after_a_kill_adopts_live_sandboxes_and_reclaims_the_rest(own_daemon):
    state = own_daemon.state
    api = own_daemon.start(spare_slots=0)
    survivor = api.create()
    (survivors_machine,) = state.vmms()
    own_daemon.kill()

    # This one dies with pooled and spare machines, and with creates under way.
    own_daemon.start(pool=POOL)
    with threads(3) as background:
        fields = {"labels": {"interrupted": "yes"}}
        creates = [background.submit(api.post, "/v1/sandboxes", fields) for _ in range(3)]
        until(lambda: any(create.done() for create in creates), "one create to finish")
        own_daemon.kill()

    own_daemon.start(spare_slots=0)
    for id in api.ids(label="interrupted"):
        with api.sandbox(id) as sandbox:
            assert sandbox.inspect()["ended"] or sandbox.run("echo whole") == "whole\n"
    assert_only_these_machines_remain(state, [survivors_machine])
    assert survivor.run("echo adopted") == "adopted\n"
    survivor.destroy()
    assert_only_these_machines_remain(state, [])


@pytest.mark.heavy
def test_egress_is_closed_while_no_daemon_runs_and_the_policy_returns_with_one(own_daemon, outside):
    allowed, denied = "web.corp.example.com", "denied.corp.example.com"
    api = own_daemon.start(spare_slots=0)
    sandbox = api.create(allow=["*.corp.example.com"], deny=[denied])
    (vmm,) = own_daemon.state.vmms().values()
    address = probe(sandbox, first="lookup('a.corp.example.com')", it=f"lookup('{allowed}')")["it"]
    targets = [(address, allowed), (denied, denied), (NEIGHBOUR, allowed)]
    keep_probing(sandbox, f"[http(name, via=via) for via, name in {targets}]")
    until(lambda: outside.connections, "the guest to get through")

    def wait_for_attempts():
        sent = sum(vmm.interfaces().values())
        until(lambda: sum(vmm.interfaces().values()) > sent + 5, "the guest to keep trying")

    own_daemon.kill()
    wait_for_attempts()
    seen = len(outside.connections)
    wait_for_attempts()
    assert len(outside.connections) == seen

    own_daemon.start()
    until(lambda: len(outside.connections) > seen, "the guest to get through again")
    found = probe(
        sandbox,
        new_name="lookup('b.corp.example.com')",
        old_address=f"http('{allowed}', via='{address}')",
        old_name=f"lookup('{allowed}')",
        denied=f"lookup('{denied}')",
    )
    assert found.pop("new_name") != address
    assert found == {"old_address": WEB, "old_name": address, "denied": "unknown name"}
    assert (outside.reached(), outside.resolver.names()) == ({WEB}, {allowed})


def test_a_second_daemon_on_the_same_state_directory_is_refused(daemon, box, unconfigured_cli):
    unconfigured_cli("serve", "--config", daemon.config).refusal(str(daemon.state.path))
    assert (daemon.state.path / "address").read_text().strip() == daemon.api.url
    assert box.run("echo undisturbed") == "undisturbed\n"


def test_flags_override_variables_which_override_the_file(own_daemon):
    file, variable, flag = "127.0.0.11:0", {"BLASTWALL_LISTEN": "127.0.0.12:0"}, "127.0.0.13:0"
    assert "//127.0.0.12:" in own_daemon.start(listen=file, env=variable).url
    assert own_daemon.stop() == 0
    assert "//127.0.0.13:" in own_daemon.start("--listen", flag, listen=file, env=variable).url


def test_a_configuration_file_saved_on_windows_is_read(own_daemon, unconfigured_cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        own_daemon.configure(listen=address)
        text = own_daemon.config.read_bytes().replace(b"\n", b"\r\n")
        own_daemon.config.write_bytes(b"\xef\xbb\xbf" + text)
        unconfigured_cli("serve", "--config", own_daemon.config).refusal(address, "in use")


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"lisen": "127.0.0.1:0"}, "lisen"),
        ({"egress": {"resolver": []}}, "resolver"),
        ({"vmm": "docker"}, "docker"),
        ({"pool": {"base": {"min": 3, "max": 1}}}, "pool.base"),
        ({"egress": {"deny": ["a b"]}}, "a b"),
        ({"egress": {"ca_files": ["/no/such.pem"]}}, "/no/such.pem"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_setting_stops_the_daemon_and_is_named(own_daemon, unconfigured_cli, settings, named):
    own_daemon.configure(**settings)
    unconfigured_cli("serve", "--config", own_daemon.config).refusal(named)


def test_a_missing_configuration_file_is_named(unconfigured_cli):
    unconfigured_cli("serve", "--config", "/no/such.toml").refusal("/no/such.toml")


def test_serving_needs_root(own_daemon, unconfigured_cli):
    unconfigured_cli("serve", "--config", own_daemon.config, root=False).refusal("root")
