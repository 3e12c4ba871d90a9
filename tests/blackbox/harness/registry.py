"""Container images made by hand, and Debian's docker-registry to serve them."""

import base64
import contextlib
import gzip
import hashlib
import http.client
import io
import json
import shutil
import socket
import ssl
import subprocess
import tarfile
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

from . import tier
from .outside import WEB
from .wait import until

NAME = "registry.corp.example.com"
USER, PASSWORD = "puller", "open sesame: 7"
_BCRYPT = "$2b$04$c8GQ3X.WHEQOogFkrJ92xOUyFbkZ/2ldKAouS2wm3k7HZl5wVma4G"
_TYPE = "application/vnd.oci.image"


def entry(content=b"", **fields):
    """A layer's member with more than its content: `TarInfo`'s fields, such as `mode`."""
    return content, fields


def directory(**fields):
    return entry(**{"type": tarfile.DIRTYPE, "mode": 0o755} | fields)


def symlink(target):
    return entry(type=tarfile.SYMTYPE, linkname=target)


def layer(members, compression="gzip"):
    """Takes paths, each with bytes or an `entry`. Gives the tar file and its compression."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for path, member in members.items():
            content, fields = member if isinstance(member, tuple) else (member, {})
            info = tarfile.TarInfo(path)
            for name, value in (fields | {"size": len(content)}).items():
                setattr(info, name, value)
            tar.addfile(info, io.BytesIO(content))
    return buffer.getvalue(), compression


def busybox():
    """A layer with a shell and the usual tools."""
    program = Path(shutil.which("busybox"))
    names = set(_run(program, "--list").decode().split()) - {"busybox"}
    links = {f"bin/{name}": symlink("busybox") for name in sorted(names)}
    binary = entry(program.read_bytes(), mode=0o755)
    return layer({"tmp": directory(mode=0o1777), "bin/busybox": binary} | links)


def write_layout(path, layers, config=None, *, foreign=None):
    """An OCI layout with the tag `latest`. With `foreign` layers for arm64, that is an index."""
    (path / "blobs/sha256").mkdir(parents=True)

    def blob(media_type, data, **more):
        data = data if isinstance(data, bytes) else json.dumps(data).encode()
        (path / "blobs/sha256" / _sha256(data)).write_bytes(data)
        return {
            "mediaType": media_type,
            "digest": f"sha256:{_sha256(data)}",
            "size": len(data),
        } | more

    def document(kind, fields, **more):
        head = {"schemaVersion": 2, "mediaType": f"{_TYPE}.{kind}.v1+json"}
        return blob(head["mediaType"], head | fields, **more)

    def manifest(architecture, layers):
        platform = {"architecture": architecture, "os": "linux"}
        rootfs = {"type": "layers", "diff_ids": [f"sha256:{_sha256(tar)}" for tar, _ in layers]}
        settings = platform | {"config": config or {}, "rootfs": rootfs}
        packed = [blob(f"{_TYPE}.layer.v1.tar+{how}", _pack(tar, how)) for tar, how in layers]
        fields = {"config": blob(f"{_TYPE}.config.v1+json", settings), "layers": packed}
        # A newer skopeo adds this to an index that lacks it, and so cannot keep its digest.
        zstd = {"annotations": {"io.github.containers.compression.zstd": "true"}}
        more = zstd if any(how == "zstd" for _, how in layers) else {}
        return document("manifest", fields, platform=platform, **more)

    top = manifest("amd64", layers)
    if foreign:
        top = document("index", {"manifests": [manifest("arm64", foreign), top]})
    top["annotations"] = {"org.opencontainers.image.ref.name": "latest"}
    (path / "index.json").write_text(json.dumps({"schemaVersion": 2, "manifests": [top]}))
    (path / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
    return top["digest"]


def digest(layer):
    return f"sha256:{_sha256(_pack(*layer))}"


def skopeo(*arguments):
    _run("skopeo", "--insecure-policy", *arguments)


def upload(api, data):
    return api.request("POST", "/v1/uploads", data).json(201)["id"]


def log(api, template, **query):
    """A build's events, once it has ended."""
    lines = api.get(f"/v1/templates/{template}/logs", **query).expect(200).body.splitlines()
    return [event for event in map(json.loads, lines) if event["type"] != "keepalive"]


def build(api, **fields):
    """The template as its build left it, whatever came of that."""
    answer = api.post("/v1/templates", fields)
    assert answer.status in (200, 202), answer.body
    return log(api, json.loads(answer.body)["id"])[-1]["template"]


def ready(api, **fields):
    template = build(api, **fields)
    assert template["state"] == "ready", template["failure"]
    return template


class Registry:
    """One store, served in several ways. Use it as a context.

    `host` needs no login, and is a front that records requests and can cut or hold blobs.
    `plain_host` has no TLS.
    """

    def __init__(self, path, outside):
        self._path = Path(tempfile.mkdtemp(dir=path))
        self._authority = outside.company
        self._stack = contextlib.ExitStack()
        self.reset()

    def __enter__(self):
        with contextlib.ExitStack() as failing:
            failing.push(self._stack)
            self.port = self._serve({}, tls=False)
            self.plain_host = f"{NAME}:{self.port}"
            front = self._stack.enter_context(ThreadingHTTPServer((WEB, 0), _Front))
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(self._authority.certificate, self._authority.key)
            front.socket, front.registry = context.wrap_socket(front.socket, server_side=True), self
            threading.Thread(target=front.serve_forever, daemon=True).start()
            self._stack.callback(front.shutdown)
            self.host = f"{NAME}:{front.server_port}"
            failing.pop_all()
        return self

    def __exit__(self, *_):
        self.flowing.set()
        self._stack.close()

    def reset(self):
        self.requests = []
        # By digest: how many more times the blob is to stop half way.
        self.cuts = {}
        # Blobs wait while this is clear.
        self.flowing = threading.Event()
        self.flowing.set()

    def push(self, name, layers, config=None, **options):
        """Gives the image's reference."""
        layout = Path(tempfile.mkdtemp(dir=self._path))
        write_layout(layout, layers, config, **options)
        flags = ["--all", "--preserve-digests", "--dest-tls-verify=false"]
        skopeo("copy", *flags, f"oci:{layout}:latest", f"docker://{WEB}:{self.port}/{name}")
        return f"{self.host}/{name}"

    def downloads(self, layer):
        return sum(path.endswith(digest(layer)) for path in self.requests)

    def corrupt(self, layer):
        hexadecimal = digest(layer).removeprefix("sha256:")
        (stored,) = self._path.glob(f"store/**/blobs/sha256/*/{hexadecimal}/data")
        stored.write_bytes(stored.read_bytes()[::-1])

    def with_basic_login(self):
        """Another host for the same images."""
        (self._path / "htpasswd").write_text(f"{USER}:{_BCRYPT}\n")
        auth = {"htpasswd": {"realm": "test", "path": str(self._path / "htpasswd")}}
        return f"{NAME}:{self._serve({'auth': auth})}"

    def with_tokens(self):
        """Another host for the same images, which takes the tokens that the front signs."""
        self._signer, self._key = self._path / "signer.pem", self._path / "signer.key"
        files = ["-out", self._signer, "-keyout", self._key]
        _run("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=t", *files)
        token = {"realm": f"https://{self.host}/token", "service": "test", "issuer": "test"}
        token["rootcertbundle"] = str(self._signer)
        return f"{NAME}:{self._serve({'auth': {'token': token}})}"

    def token(self, scope):
        def encode(data):
            return base64.urlsafe_b64encode(data).rstrip(b"=")

        kind, name, _ = scope.split(":")
        chain = [base64.b64encode(ssl.PEM_cert_to_DER_cert(self._signer.read_text())).decode()]
        claims = {"iss": "test", "aud": "test", "sub": USER, "exp": int(time.time()) + 3600}
        claims["access"] = [{"type": kind, "name": name, "actions": ["pull"]}]
        parts = [{"typ": "JWT", "alg": "RS256", "x5c": chain}, claims]
        signed = b".".join(encode(json.dumps(part).encode()) for part in parts)
        signature = _run("openssl", "dgst", "-sha256", "-sign", self._key, input=signed)
        return (signed + b"." + encode(signature)).decode()

    def _serve(self, settings, tls=True):
        with socket.create_server((WEB, 0)) as probe:
            port = probe.getsockname()[1]
        listener = {"addr": f"{WEB}:{port}"}
        if tls:
            files = {"certificate": self._authority.certificate, "key": self._authority.key}
            listener["tls"] = {name: str(file) for name, file in files.items()}
        store = {"filesystem": {"rootdirectory": str(self._path / "store")}}
        config = self._path / f"{port}.yml"
        config.write_text(
            json.dumps({"version": "0.1", "storage": store, "http": listener} | settings)
        )
        with (self._path / f"{port}.log").open("wb") as output:
            argv, env = ["docker-registry", "serve", config], tier.environment(self._path)
            server = subprocess.Popen(argv, env=env, stdout=output, stderr=output)
        self._stack.enter_context(server)
        self._stack.callback(server.kill)

        def listens():
            assert server.poll() is None, (self._path / f"{port}.log").read_text()
            with socket.socket() as client:
                return client.connect_ex((WEB, port)) == 0

        until(listens, "the registry to listen")
        return port


class _Front(BaseHTTPRequestHandler):
    def do_GET(self):
        registry, url = self.server.registry, urlsplit(self.path)
        registry.requests.append(url.path)
        if url.path == "/token":
            login = base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
            if self.headers["Authorization"] != f"Basic {login}":
                return self._answer(401, {}, b"{}")
            token = registry.token(parse_qs(url.query)["scope"][0])
            return self._answer(200, {}, json.dumps({"token": token}).encode())
        if "/blobs/" in url.path:
            registry.flowing.wait(2 * tier.PATIENCE)
        with contextlib.closing(http.client.HTTPConnection(WEB, registry.port)) as behind:
            behind.request("GET", self.path, headers=dict(self.headers))
            answer = behind.getresponse()
            body = answer.read()
        blob = url.path.rpartition("/")[2]
        cut = registry.cuts.get(blob, 0) > 0
        if cut:
            registry.cuts[blob] -= 1
        return self._answer(answer.status, answer.headers, body[: len(body) // 2] if cut else body)

    def _answer(self, status, headers, body):
        # A cancelled build hangs up.
        with contextlib.suppress(OSError):
            self.send_response_only(status)
            for name, value in ({"Content-Length": len(body)} | dict(headers)).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def _pack(tar, compression):
    return gzip.compress(tar, 1, mtime=0) if compression == "gzip" else _run("zstd", input=tar)


def _sha256(data):
    return hashlib.sha256(data).hexdigest()


def _run(*argv, input=None):
    done = subprocess.run(argv, input=input, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout
