"""The real servers that a cluster needs. They listen on every address of the suite's namespace."""

import contextlib
import json
import os
import secrets
import shutil
import signal
import subprocess
from pathlib import Path

from . import tier
from .api import Api
from .namespaces import with_mounts
from .wait import until

AS_POSTGRES = {"user": "postgres", "group": "postgres", "extra_groups": []}


def program(name):
    path = Path(os.environ.get("BLASTWALL_TEST_SERVERS", "/nonexistent"), "bin", name).absolute()
    assert path.exists(), "set BLASTWALL_TEST_SERVERS to what tests/servers/conda.sh has built"
    return path


class Server:
    def __init__(self, home):
        home.mkdir()
        self.home = home
        self._child = None

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *_):
        self.stop()

    def launch(self, *argv, answers, **options):
        def is_up():
            log = (self.home / "log").read_text(errors="replace")[-2000:]
            assert self._child.poll() is None, f"{argv[0]} has exited: {log}"
            with contextlib.suppress(OSError):
                return answers()

        with (self.home / "log").open("ab") as log:
            self._child = subprocess.Popen(
                list(map(str, argv)),
                cwd=self.home,
                env=tier.environment(self.home),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                **options,
            )
        until(is_up, f"{argv[0]} to answer")

    def stop(self, how=signal.SIGKILL):
        if self._child:
            self._child.send_signal(how)
            self._child.wait(tier.PATIENCE)
            self._child = None


class Postgres(Server):
    def __init__(self, home):
        super().__init__(home)
        self._bin = max(Path("/usr/lib/postgresql").glob("*/bin"))
        self._password = secrets.token_hex(8)
        shutil.chown(home, "postgres")
        init = [self._bin / "initdb", "--no-sync", "--auth-local=trust", "--encoding=UTF8", "data"]
        options = {"cwd": home, "env": tier.environment(home), "capture_output": True}
        subprocess.run(init, check=True, **options, **AS_POSTGRES)
        rules = "local all all trust\nhost all all all scram-sha-256\n"
        (home / "data/pg_hba.conf").write_text(rules)

    def start(self):
        ready = [self._bin / "pg_isready", "--quiet", "--host", self.home]
        self.launch(
            *[self._bin / "postgres", "-D", "data", "-h", "0.0.0.0", "-k", self.home],
            *["-c", "shared_preload_libraries=pg_stat_statements"],
            answers=lambda: subprocess.run(ready, check=False).returncode == 0,
            **AS_POSTGRES,
        )

    def stop(self, how=signal.SIGQUIT):
        """By default as in a crash: every connection breaks, and the next start must recover."""
        super().stop(how)

    def sql(self, text, database="postgres"):
        """The rows, as lists of texts."""
        psql = [self._bin / "psql", "-XAtq", "-v", "ON_ERROR_STOP=1", "-h", self.home]
        rows = subprocess.check_output([*psql, database, "postgres"], input=text, text=True)
        return [row.split("|") for row in rows.splitlines()]

    def new_database(self):
        """Its name, which is also that of its owner, who has no other rights."""
        name = f"blastwall_{secrets.token_hex(4)}"
        self.sql(f"CREATE USER {name} PASSWORD '{self._password}'")
        self.sql(f"CREATE DATABASE {name} OWNER {name}")
        return name

    def url(self, database, address="127.0.0.1"):
        return f"postgres://{database}:{self._password}@{address}/{database}"


class S3(Server):
    """SeaweedFS."""

    PORT = 8333
    BUCKET = "sandboxes"

    def __init__(self, home):
        super().__init__(home)
        self._key = {"accessKey": "tests", "secretKey": secrets.token_hex(16)}
        identity = {"name": "tests", "credentials": [self._key], "actions": ["Admin"]}
        (home / "s3.json").write_text(json.dumps({"identities": [identity]}))
        # Its own interface to the same files, which asks for no key.
        self._filer = Api("http://127.0.0.1:8888", None)

    def start(self):
        def answers():
            path = f"/buckets/{self.BUCKET}/probe"
            stored = self._filer.request("PUT", path, bytes(64 * tier.KIB)).status == 201
            return stored and Api(f"http://127.0.0.1:{self.PORT}", None).get("/").status

        argv = [program("weed"), "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=0.0.0.0", "-s3"]
        argv += ["-s3.config=s3.json", "-volume.port=8334", "-volume.max=32"]
        argv += ["-master.volumeSizeLimitMB=4096"]
        # It has sockets with fixed names there, which another session's would replace.
        self.launch(*with_mounts("mount -t tmpfs tmpfs /tmp", argv), answers=answers)

    def settings(self, prefix, address="127.0.0.1"):
        """The `[storage]` table."""
        return {
            "url": f"s3://{self.BUCKET}/{prefix}",
            "endpoint": f"http://{address}:{self.PORT}",
            "access_key_id": self._key["accessKey"],
            "secret_access_key": self._key["secretKey"],
        }

    def objects(self, prefix):
        """The size of each, by its path in the bucket."""
        found, root = {}, f"/buckets/{self.BUCKET}/"
        options = {"query": {"limit": 10000}, "headers": {"Accept": "application/json"}}
        for entry in (
            self._filer.request("GET", f"{root}{prefix}/", **options).json()["Entries"] or []
        ):
            path = entry["FullPath"].removeprefix(root)
            found |= self.objects(path) if entry["Mode"] >> 31 else {path: entry["FileSize"]}
        return found

    def read(self, path):
        return self._filer.get(f"/buckets/{self.BUCKET}/{path}").expect(200).body

    def write(self, path, data):
        self._filer.request("PUT", f"/buckets/{self.BUCKET}/{path}", data).expect(201)

    @contextlib.contextmanager
    def refusing(self):
        """Resets every connection to it meanwhile."""
        rule = f"type filter hook input priority 0; tcp dport {self.PORT} reject with tcp reset;"
        table = f"table inet outage {{\n chain input {{ {rule} }}\n}}\n"
        subprocess.run(["nft", "-f", "-"], input=table, text=True, check=True)
        try:
            yield
        finally:
            subprocess.run(["nft", "delete", "table", "inet", "outage"], check=True)
