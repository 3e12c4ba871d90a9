"""The lifecycles. Most are plain, so that the daemon's work outweighs the guests'."""

import json

from client import refuse


def plain(client):
    sandbox = client.create()
    client.true(sandbox)
    client.destroy(sandbox)


def files(client):
    sandbox = client.create(rates={"disk_ops_per_second": 10_000})
    data = client.write(sandbox)
    client.abort("PUT", f"{sandbox}/files?path=kept", bytes(50_000), missing=50_000)
    client.assert_has(sandbox, data)


def pause(client):
    sandbox = client.create()
    data = client.write(sandbox)
    for action, state in (("pause", "paused"), ("resume", "running")):
        assert client.call("POST", f"{sandbox}/{action}", {}).json()["state"] == state
    client.assert_has(sandbox, data)


def snapshot(client):
    sandbox = client.create()
    data = client.write(sandbox)
    snapshot_id = client.snapshot(sandbox)
    client.destroy(sandbox)
    client.assert_has(client.create(snapshot_id=snapshot_id), data)


def fork(client):
    sandbox = client.create()
    data = client.write(sandbox)
    for item in client.call("POST", f"{sandbox}/fork", {"count": 2}, status=201).json(201)["items"]:
        if "error" in item:
            refuse(item["error"])
        client.assert_has(f"/v1/sandboxes/{item['sandbox']['id']}", data)


def abort_create(client):
    # It may come after the clean-up, so only its deadline is sure to end it.
    client.abort("POST", "/v1/sandboxes", b'{"ttl_seconds": 1}')


def abort_exec(client):
    sandbox = client.create()
    client.abort("POST", f"{sandbox}/exec", json.dumps({"argv": ["sleep", "600"]}).encode())
    client.true(sandbox)


def abort_pause(client):
    client.abort("POST", f"{client.create()}/pause", b"{}")


def abort_destroy(client):
    client.abort("DELETE", client.create())


# How many of each hundred lifecycles.
SHARES = {
    plain: 72,
    files: 6,
    pause: 3,
    snapshot: 2,
    fork: 2,
    abort_create: 5,
    abort_exec: 4,
    abort_pause: 2,
    abort_destroy: 4,
}
