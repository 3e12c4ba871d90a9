"""Daemons that share a database and a bucket, each in a network namespace of its own.

A node has two links. Clients use the front one. The back one leads to the other nodes and the
servers, so a node that loses it can still be asked how it is.
"""

import contextlib
import functools
import secrets

from . import tier
from .api import Sandbox
from .daemon import Daemon
from .namespaces import Host, ip
from .wait import until

FRONT, BACK = "203.0.113", "198.51.100"
# The suite's own addresses on those.
CLIENT, SERVERS = f"{FRONT}.1", f"{BACK}.1"
LEASE_SECONDS = tier.scaled(30, lab=90)


def new_keys():
    return {"master.key": secrets.token_hex(32), "admin.key": f"bw_{secrets.token_hex(32)}"}


def give_keys(daemon, keys):
    daemon.state.path.mkdir(exist_ok=True)
    for name, key in keys.items():
        (daemon.state.path / name).touch(0o600)
        (daemon.state.path / name).write_text(f"{key}\n")


def join_settings(name, database_url, storage, listen="127.0.0.1:0"):
    cluster = {"name": name, "listen": listen, "lease_seconds": 3600}
    return {"database_url": database_url, "storage": storage, "cluster": cluster}


@functools.cache
def _make_switches():
    for name, address in [("front", CLIENT), ("back", SERVERS)]:
        ip(f"link add {name} type bridge", f"address add {address}/24 dev {name}")
        ip(f"link set {name} up")


class Node(Daemon):
    def __init__(self, cluster, name, number, **settings):
        self.name, self.host, self._link = name, Host(), f"back{number}"
        for side, network in [("front", FRONT), ("back", BACK)]:
            ip(f"link add {side}{number} type veth peer name {side} netns {self.host.id}")
            ip(f"link set {side}{number} master {side} up")
            self.host.call(ip, f"address add {network}.{number}/24 dev {side}")
            self.host.call(ip, f"link set {side} up", "link set lo up")
        self.link = (f"{BACK}.{number}", 7430)
        joined = join_settings(name, cluster.database_url, cluster.storage, f"{self.link[0]}:7430")
        joined["cluster"]["lease_seconds"] = LEASE_SECONDS
        own = {"listen": f"{FRONT}.{number}:7420", "on_shutdown": "keep", "spare_slots": 0}
        super().__init__(cluster.home / name, self.host, **joined | own | settings)
        give_keys(self, cluster.keys)

    def request(self, method, path, body=None):
        """One that this node must answer itself, unless it is about another's sandbox or run."""
        return self.api.request(method, path, body, headers={"Blastwall-Node": self.name})

    def create(self, **fields):
        return Sandbox(self.api, self.request("POST", "/v1/sandboxes", fields).json(201))

    def view(self, sandbox):
        """The sandbox, as reached through this node."""
        return Sandbox(self.api.with_key(sandbox.api.key), sandbox.created)

    def die(self):
        """As in a power failure, with its guests."""
        self.kill()
        self.state.reclaim()

    @contextlib.contextmanager
    def cut_off(self):
        ip(f"link set {self._link} nomaster")
        try:
            yield
        finally:
            ip(f"link set {self._link} master back")

    def is_running(self):
        return self._child is not None and self._child.poll() is None

    def wipe(self):
        try:
            if self._child:
                self.kill() if self.is_running() else self.wait_for_exit()
            self.state.reclaim()
        finally:
            self.state.remove()
            ip(f"link delete {self._link}", f"link delete {self._link.replace('back', 'front')}")
            self.host.close()


class Cluster:
    def __init__(self, home, postgres, s3, watch_log, names="abc", **settings):
        home.mkdir()
        _make_switches()
        self.home, self.keys, self.database = home, new_keys(), postgres.new_database()
        self.sql = functools.partial(postgres.sql, database=self.database)
        self.database_url = postgres.url(self.database, SERVERS)
        self.storage = s3.settings(self.database, SERVERS) | settings.pop("storage", {})
        self.nodes = [Node(self, name, n, **settings) for n, name in enumerate(names, 2)]
        for node in self.nodes:
            watch_log(node)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with contextlib.ExitStack() as stack:
            for node in self.nodes:
                stack.callback(node.wipe)

    def heal(self):
        """Starts all nodes that do not run at the same moment, and ends any drain."""
        for node in self.nodes:
            if not node.is_running():
                node.launch()
        for node in self.nodes:
            until(lambda node=node: node.api.get("/healthz").status == 200, "a node to answer")
            until(
                lambda node=node: node.request("DELETE", "/v1/drain").status == 200, "its database"
            )
            node.wait_until_ready()
        for node in self.nodes:
            until(lambda node=node: set(self.states(node).values()) == {"ready"}, "all nodes")

    def start(self):
        """Returns once no node needs to boot `base`, or is busy uploading it."""
        self.heal()
        self.nodes[0].create().destroy()
        self.wait_for_uploads()

    def wait_for_uploads(self):
        """Of templates' snapshots."""
        parts = "'disk', 'memory', 'state', 'guest,kernel', 'guest,modules', 'guest,root'"
        blob = "'blobs/' || (manifest::json #>> string_to_array(part || ',id', ','))"
        needed = f"SELECT {blob} FROM template_snapshots, unnest(ARRAY[{parts}]) part"
        until(lambda: not self.sql(f"{needed} EXCEPT SELECT name FROM objects"), "the uploads")

    def reset(self):
        self.heal()
        api = self.nodes[0].api
        for sandbox in api.sandboxes():
            if sandbox["state"] != "ended":
                api.request("DELETE", f"/v1/sandboxes/{sandbox['id']}").expect(204)

    def states(self, through):
        return {node["name"]: node["state"] for node in through.api.items("/v1/nodes")}

    def owner(self, thing):
        """Of a sandbox or a run."""
        table = thing.path.split("/")[2]
        sql = f"SELECT n.record::json->>'name' FROM {table} t JOIN nodes n ON n.id = t.node"
        ((name,),) = self.sql(f"{sql} WHERE t.id = '{thing.id}'")
        return next(node for node in self.nodes if node.name == name)

    def others(self, node):
        return [other for other in self.nodes if other is not node]


@contextlib.contextmanager
def behind_a_door(home, postgres, s3, watch_log, **settings):
    """A node whose `api` is that of another, which drains and so never has a sandbox."""
    database, keys = postgres.new_database(), new_keys()
    shared = [postgres.url(database), s3.settings(database)]
    settings["preview_url"] = "http://*.localhost:7421"
    with contextlib.ExitStack() as stack:
        nodes = []
        for name, own in [
            ("worker", {}),
            ("door", {"pool": {}, "preview_listen": "127.0.0.1:7421"}),
        ]:
            node = Daemon(home / name, **settings | own | join_settings(name, *shared))
            stack.callback(node.wipe)
            give_keys(node, keys)
            watch_log(node)
            node.start()
            nodes.append(node)
        worker, door = nodes
        door.api.post("/v1/drain", {}).expect(200)
        own_api, worker.api = worker.api, door.api
        stack.callback(setattr, worker, "api", own_api)
        yield worker
        assert door.api.metric("blastwall_forwarded_total") > 0
        assert door.api.metric("blastwall_creates_total") == 0
