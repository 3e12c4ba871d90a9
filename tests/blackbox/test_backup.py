"""Backing up a running daemon, and restoring it beside the original."""

import stat
from pathlib import Path

import pytest

from harness.daemon import Daemon
from harness.lifecycle import Witness, pause, resume
from harness.policy import API, URL, Secret, bearer, curl, new_key
from harness.runs import Run, start
from harness.tenants import Tenant
from harness.tier import MIB


@pytest.fixture
def second(scratch, outside):
    """A daemon whose state directory does not exist yet."""
    daemon = Daemon(scratch / "second", egress=outside.egress_settings())
    yield daemon
    daemon.wipe()


@pytest.mark.heavy
def test_a_restored_backup_resumes_its_paused_sandboxes_beside_the_original(
    own_daemon, second, scratch, outside, unconfigured_cli
):
    cli, api = unconfigured_cli, own_daemon.start()
    secret, (reader, _) = Secret(api).store(), new_key(api, scopes=["read"])
    paused = api.create(policy={"egress": {"allow": [API]}, "secrets": {"TOKEN": secret.name}})
    running = api.create()
    witness, undisturbed = Witness(paused), Witness(running)
    pause(paused)
    roots_own = scratch / "roots-own"
    roots_own.touch(0o600)
    roots_own.write_text("for root only")
    link = own_daemon.state.path / "data/sandboxes" / paused.id / "link"
    link.symlink_to(roots_own)

    result = cli("backup", scratch, "--json", "--config", own_daemon.config)
    taken = result.json()
    assert (taken["paused_sandboxes"], taken["running_sandboxes"]) == (1, [running.id])
    assert "running sandboxes (1) are not in it" in result.stderr
    backup = Path(taken["path"])
    assert (backup.parent, stat.S_IMODE(backup.stat().st_mode)) == (scratch, 0o600)
    assert taken["size_bytes"] == backup.stat().st_size < paused.created["disk_mib"] * MIB / 2
    cli("backup", backup, "--config", own_daemon.config).refusal("exists already")
    cli("restore", backup, "--config", own_daemon.config).refusal("is not empty")

    cli("restore", backup, "--state-dir", second.state.path).expect(0)
    backup.unlink()
    assert not (second.state.path / link.relative_to(own_daemon.state.path)).exists()
    original, copy = own_daemon.state.layout(), second.state.layout()
    assert original["id"] != copy["id"]
    assert original["uid_base"] != copy["uid_base"]

    restored = second.start()
    assert restored.key == api.key
    assert restored.with_key(reader.key).sandbox(running.id).created["state"] == "ended"
    revived = restored.sandbox(paused.id)
    assert resume(revived)["started_from"] == "restore"
    witness.copy(revived).assert_whole()
    assert curl(revived, f"{bearer()} {URL}/").statuses() == [200]
    assert outside.header("Authorization") == [f"Bearer {secret.value}"]
    undisturbed.assert_whole()
    secret.delete().expect(204)


@pytest.mark.heavy
def test_a_restored_backup_has_a_tenants_quota_templates_runs_and_audit_log(
    own_daemon, second, scratch, unconfigured_cli
):
    backup = scratch / "backup"
    with Tenant(own_daemon.start(), quota={"sandboxes": 3}) as tenant:
        api = tenant.api
        template = {"name": "kept", "template": "base", "after_clone": "echo hook > /tmp/hook"}
        api.post("/v1/templates", template).expect(202)
        # The log ends with the build.
        assert b"Booting" in api.get("/v1/templates/kept/logs").expect(200).body
        step = {"run": "echo result | tee out", "artifacts": ["out"]}
        run = start(api, step, description={"template": "kept"}).passes()
        log = run.log()
        (head,) = api.items("/v1/events/heads")
        unconfigured_cli("backup", backup, "--config", own_daemon.config).expect(0)

    unconfigured_cli("restore", backup, "--state-dir", second.state.path).expect(0)
    backup.unlink()
    operator = second.start()
    api = operator.with_key(api.key)
    run = Run(api, run.record)
    assert operator.get(tenant.path).json()["quota"]["sandboxes"] == 3
    assert b"Booting" in api.get("/v1/templates/kept/logs").expect(200).body
    assert run.log() == log
    assert run.artifacts()["out"].body == b"result\n"
    assert api.get("/v1/events/verify", head=head["head"]).json()["intact"]
    built = operator.metric("blastwall_snapshot_builds_total")
    with api.create(template="kept") as sandbox:
        assert sandbox.run("cat /tmp/hook") == "hook\n"
    assert operator.metric("blastwall_snapshot_builds_total") == built


@pytest.mark.heavy
def test_a_backup_that_fails_leaves_nothing_and_a_bad_one_restores_nothing(
    own_daemon, scratch, unconfigured_cli
):
    cli, backup, state = unconfigured_cli, scratch / "backup", scratch / "state"
    own_daemon.start()
    own_daemon.stop()
    small = scratch / "small"
    small.mkdir()
    mounts = f"mount -t tmpfs -o size=64m,mode=755 tmpfs {small}"
    arguments = ["--config", own_daemon.config]
    cli("backup", small, *arguments, mounts=mounts).refusal("No space left")
    cli("backup", backup, "--state-dir", small).refusal("layout.json")
    cli("backup", backup, *arguments, root=False).refusal("root")
    cli("backup", backup, *arguments).expect(0)
    cli("restore", backup, "--check").expect(0)
    cli("restore", backup, "--state-dir", small, mounts=mounts).refusal("No space left")

    def refused(*naming):
        cli("restore", backup, "--state-dir", state).refusal(str(backup), *naming)
        assert not state.exists()

    with backup.open("r+b", buffering=0) as file:
        file.truncate(MIB)
        refused("damaged or incomplete")
        file.write(b"blastwall-backup 2\n")
        refused("newer release")
    backup.write_text("something else")
    refused("not a Blastwall backup")
