"""The Helm chart, as helm and a real API server see it. No kubelet runs its pod."""

import subprocess
from pathlib import Path

import pytest

from harness import tier
from harness.cluster import new_keys
from harness.daemon import Daemon
from harness.kubernetes import ApiServer, Etcd
from harness.wait import until

pytestmark = pytest.mark.vmm("qemu")
CHART = Path(__file__).parents[2] / "deploy/helm/blastwall"
DAEMON_SETS = "/apis/apps/v1/namespaces/default/daemonsets"
# Stands in for the Prometheus operator's, and checks no field.
MONITORS = {
    "apiVersion": "apiextensions.k8s.io/v1",
    "kind": "CustomResourceDefinition",
    "metadata": {"name": "servicemonitors.monitoring.coreos.com"},
    "spec": {
        "group": "monitoring.coreos.com",
        "scope": "Namespaced",
        "names": {"kind": "ServiceMonitor", "plural": "servicemonitors"},
        "versions": [
            {
                "name": "v1",
                "served": True,
                "storage": True,
                "schema": {
                    "openAPIV3Schema": {
                        "type": "object",
                        "x-kubernetes-preserve-unknown-fields": True,
                    }
                },
            }
        ],
    },
}


@pytest.fixture(scope="module")
def kubernetes(workspace):
    with Etcd(workspace / "etcd"), ApiServer(workspace / "kubernetes") as server:
        yield server


def install(kubernetes, name, *values):
    """The pod that its DaemonSet would make."""
    flags = [f"--set={value}" for value in values]
    for command in (["lint", "--strict", CHART], ["install", name, CHART]):
        result = kubernetes.helm(*command, *flags)
        assert result.returncode == 0, result.stdout + result.stderr
        assert "warning" not in (result.stdout + result.stderr).lower()
    return kubernetes.request(f"{DAEMON_SETS}/{name}")["spec"]["template"]


def test_the_api_server_takes_the_chart_and_its_pod_and_refuses_a_wrong_field(kubernetes):
    kubernetes.request("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", MONITORS)
    until(lambda: "monitoring.coreos.com" in str(kubernetes.request("/apis")), "the definition")
    kubernetes.request(
        "/api/v1/namespaces/default/serviceaccounts", {"metadata": {"name": "default"}}
    )
    pod = install(
        kubernetes, "all", "serviceMonitor.enabled=true", "env[0].name=A", "env[0].value=b"
    )
    made = kubernetes.request(
        "/api/v1/namespaces/default/pods", pod | {"metadata": {"name": "one"}}
    )
    (container,) = made["spec"]["containers"]
    assert (made["spec"]["hostPID"], container["env"][-1]) == (True, {"name": "A", "value": "b"})

    monitor = kubernetes.request(
        "/apis/monitoring.coreos.com/v1/namespaces/default/servicemonitors/all"
    )
    metrics = kubernetes.request("/api/v1/namespaces/default/services/all-metrics")
    assert (
        monitor["spec"]["selector"]["matchLabels"].items() <= metrics["metadata"]["labels"].items()
    )
    assert metrics["spec"]["selector"].items() <= pod["metadata"]["labels"].items()

    (kept,) = install(kubernetes, "kept", "drain.enabled=false")["spec"]["containers"]
    assert "lifecycle" not in kept
    wrong = kubernetes.helm("install", "wrong", CHART, "--set=resources.limit.cpu=1")
    assert (wrong.returncode, "limit" in wrong.stderr) == (1, True)


def test_the_pods_commands_and_configuration_make_a_node_that_drains(
    kubernetes, postgres, s3, scratch, watch_log
):
    database = postgres.new_database()
    storage = s3.settings(database)
    values = [f"storage.{name}={storage[name]}" for name in ("url", "endpoint")]
    pod = install(kubernetes, "real", *values, "config=[pool.base]\nmax = 0")["spec"]
    config = kubernetes.request("/api/v1/namespaces/default/configmaps/real")["data"]["config.toml"]
    (keys,), (container,) = pod["initContainers"], pod["containers"]

    node = Daemon(scratch / "node")
    watch_log(node)
    node.state.path.mkdir()
    script = keys["command"][-1].replace("/var/lib/blastwall", str(node.state.path))
    copy_keys = [*keys["command"][:-1], script.replace("/keys", str(scratch))]
    for expected in (0, 1):
        for name, key in new_keys().items():
            (scratch / name).write_text(key)
        assert subprocess.run(copy_keys, capture_output=True).returncode == expected

    given = {
        "BLASTWALL_NODE_NAME": "worker-1.example.com",
        "BLASTWALL_ADVERTISE": "127.0.0.1",
        "BLASTWALL_DATABASE_URL": postgres.url(database),
        "AWS_ACCESS_KEY_ID": storage["access_key_id"],
        "AWS_SECRET_ACCESS_KEY": storage["secret_access_key"],
    }
    assert list(given) == [variable["name"] for variable in container["env"]]
    here = {"BLASTWALL_STATE_DIR": node.state.path}
    env = given | here | {"BLASTWALL_IMAGE_DIR": tier.IMAGE_DIR, "BLASTWALL_VMM": tier.VMM}
    node.configure = lambda: node.config.write_text(config)
    try:
        api = node.start(env=env)
        (listed,) = api.items("/v1/nodes")
        assert (listed["name"], listed["address"]) == ("worker-1.example.com", "127.0.0.1:7430")
        _, *drain = container["lifecycle"]["preStop"]["exec"]["command"]
        subprocess.run([tier.BIN, *drain], env=tier.environment(scratch, **here), check=True)
        probes = [
            container[f"{kind}Probe"]["httpGet"]["path"] for kind in ("liveness", "readiness")
        ]
        assert [api.get(path).status for path in probes] == [200, 503]
    finally:
        node.wipe()
