"""What a host is told when it can, or cannot, run guests."""

import shutil

from harness.namespaces import WITHOUT_KVM


def failures(result):
    checks = result.json(code=1)["checks"]
    failed = {check["name"]: check for check in checks if check["status"] == "failed"}
    assert all(check["detail"] and check["fix"] for check in failed.values())
    return failed


def test_firecracker_is_the_default_and_is_refused_where_it_cannot_run(
    own_daemon, unconfigured_cli
):
    own_daemon.configure(vmm=None)
    result = unconfigured_cli("serve", "--config", own_daemon.config, mounts=WITHOUT_KVM)
    result.refusal("--vmm qemu")
    assert "kvm" in result.stderr.lower()


def test_doctor_names_unusable_kvm_and_its_fix(scratch, unconfigured_cli):
    arguments = ["doctor", "--quick", "--vmm", "firecracker", "--state-dir", scratch / "state"]
    assert "kvm" in failures(unconfigured_cli(*arguments, "--json", mounts=WITHOUT_KVM))
    plain = unconfigured_cli(*arguments, mounts=WITHOUT_KVM).expect(1)
    assert "--vmm qemu" in plain.stdout.decode() + plain.stderr


def test_doctor_names_a_missing_tool_and_an_unfit_disk(own_daemon, scratch, unconfigured_cli):
    mounts = f"mount -t tmpfs -o ro tmpfs {scratch}; mount --bind /dev/null {shutil.which('nft')}"
    arguments = ["--config", own_daemon.config, "--state-dir", scratch / "state"]
    failed = failures(unconfigured_cli("doctor", "--quick", "--json", *arguments, mounts=mounts))
    assert failed.keys() == {"tools", "disk"}
    assert "nftables" in failed["tools"]["fix"]


def test_doctor_advises_on_hardening_without_failing(own_daemon, scratch, unconfigured_cli):
    def advice(swaps):
        (scratch / "swaps").write_text(f"Filename Type Size Used Priority\n{swaps}")
        mounts = f"mount --bind {scratch}/swaps /proc/swaps"
        arguments = ["doctor", "--quick", "--json", "--config", own_daemon.config]
        checks = unconfigured_cli(*arguments, mounts=mounts).json()["checks"]
        assert {"smt", "ksm", "cpu"} <= {check["name"] for check in checks}
        return {check["name"]: check["fix"] for check in checks if check["status"] == "warning"}

    assert not {"swap", "state", "config", "tls"} & advice("").keys()
    (scratch / "admin.key").touch(0o644)
    own_daemon.configure(
        listen="192.0.2.1:7420",
        state_dir=str(scratch),
        approvals={"webhook_url": "https://hooks.example.com", "webhook_secret": "s" * 32},
    )
    fixes = advice("/swapfile file 1024 0 -2\n")
    assert "swapoff" in fixes["swap"]
    assert f"chmod go= {scratch}/admin.key" in fixes["state"]
    assert f"chmod o= {own_daemon.config}" in fixes["config"]
    assert "tls.certificate_file" in fixes["tls"]
    for secret in [
        {"database_url": "postgres://user:password@db.example.com/blastwall"},
        {"storage": {"url": "s3://bucket", "access_key_id": "id", "secret_access_key": "key"}},
    ]:
        own_daemon.configure(**secret)
        assert "chmod o=" in advice("")["config"]


def test_doctor_boots_and_restores_a_guest_beside_a_running_daemon(daemon, box, unconfigured_cli):
    arguments = ["doctor", "--json", "--config", daemon.config]
    quick = unconfigured_cli(*arguments, "--quick").json()["checks"]
    full = unconfigured_cli(*arguments).json()["checks"]
    more = [check for check in full if check["name"] not in {x["name"] for x in quick}]
    assert {check["status"] for check in more} == {"ok"}
    assert "restore" in str(more)
    assert box.run("echo undisturbed") == "undisturbed\n"
