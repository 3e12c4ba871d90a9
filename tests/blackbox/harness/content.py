"""What the test servers hold: certificates, git repositories and package indexes."""

import base64
import hashlib
import io
import json
import shutil
import subprocess
import tarfile
import zipfile

from . import tier


class Authority:
    """A CA and one server certificate that it signed."""

    def __init__(self, directory, title, name):
        directory.mkdir()
        self.ca = directory / "ca.pem"
        self.certificate = directory / "server.pem"
        self.key = directory / "server.key"
        ca_key = directory / "ca.key"
        _certify(
            *("-subj", f"/CN={title}", "-keyout", ca_key, "-out", self.ca),
            *("-addext", "basicConstraints=critical,CA:TRUE"),
            *("-addext", "keyUsage=critical,keyCertSign"),
        )
        _certify(
            *("-subj", "/CN=server", "-keyout", self.key, "-out", self.certificate),
            *("-CA", self.ca, "-CAkey", ca_key),
            *("-addext", "basicConstraints=critical,CA:FALSE"),
            *("-addext", f"subjectAltName=DNS:{name}"),
        )


def publish_repository(root, scratch):
    """Serves `/project.git`, with one file, `README`."""
    scratch.mkdir()
    (scratch / "README").write_text("from the repository\n")
    for arguments in (
        ["init", "--initial-branch=main"],
        ["add", "README"],
        ["-c", "user.name=Test", "-c", "user.email=test@example.com", "commit", "-m", "Start"],
        ["clone", "--bare", ".", root / "project.git"],
        ["-C", root / "project.git", "update-server-info"],
    ):
        _git(scratch, *arguments)


class Repository:
    """A copy of `/project.git` at `/git/NAME`, which takes pushes."""

    def __init__(self, root, name):
        self._path = shutil.copytree(root / "project.git", root / "git" / name)

    def references(self):
        lines = _git(self._path, "show-ref").splitlines()
        return {name: commit for commit, name in map(str.split, lines)}


def publish_wheel(root):
    """Serves the index `/simple/`, with one package, `greeting`."""
    directory = root / "simple/greeting"
    directory.mkdir(parents=True)
    name, info = "greeting-1.0-py3-none-any.whl", "greeting-1.0.dist-info"
    files = {
        "greeting.py": "TEXT = 'from the index'\n",
        f"{info}/METADATA": "Metadata-Version: 2.1\nName: greeting\nVersion: 1.0\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"])
    with zipfile.ZipFile(directory / name, "w") as wheel:
        for path, text in files.items():
            wheel.writestr(path, text)
    (directory / "index.html").write_text(f'<!DOCTYPE html><a href="{name}">{name}</a>\n')


def publish_deb(root):
    """Serves the flat repository `/apt/`, with one package, `greeting`."""
    tree, deb = root / "apt/tree", root / "apt/greeting.deb"
    control = (
        "Package: greeting\nVersion: 1.0\nArchitecture: all\n"
        "Maintainer: Test <test@example.com>\nDescription: A greeting\n"
    )
    files = {"DEBIAN/control": control, "usr/share/greeting": "from the archive\n"}
    for path, text in files.items():
        (tree / path).parent.mkdir(parents=True)
        (tree / path).write_text(text)
    subprocess.run(["dpkg-deb", "-Zgzip", "--build", tree, deb], check=True, capture_output=True)
    data = deb.read_bytes()
    index = f"{control}Filename: {deb.name}\nSize: {len(data)}\nSHA256: {_sha256(data)}\n".encode()
    (root / "apt/Packages").write_bytes(index)
    (root / "apt/Release").write_text(
        f"Date: Sat, 01 Jan 2000 00:00:00 UTC\nSHA256:\n {_sha256(index)} {len(index)} Packages\n"
    )


def publish_npm_package(root, registry):
    """Serves `/npm/`, whose URL is `registry`, with one package, `greeting`."""
    (root / "npm").mkdir()
    manifest, tarball = {"name": "greeting", "version": "1.0.0"}, root / "npm/greeting-1.0.0.tgz"
    files = {"package.json": json.dumps(manifest), "index.js": "// from the registry\n"}
    with tarfile.open(tarball, "w:gz") as tar:
        for name, text in files.items():
            entry = tarfile.TarInfo(f"package/{name}")
            entry.size = len(text)
            tar.addfile(entry, io.BytesIO(text.encode()))
    digest = base64.b64encode(hashlib.sha512(tarball.read_bytes()).digest()).decode()
    manifest["dist"] = {"tarball": registry + tarball.name, "integrity": f"sha512-{digest}"}
    index = {"name": "greeting", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": manifest}}
    (root / "npm/greeting").write_text(json.dumps(index))


def _sha256(data):
    return hashlib.sha256(data).hexdigest()


def _git(directory, *arguments):
    environment = tier.environment(directory, GIT_CONFIG_NOSYSTEM=1)
    options = {"cwd": directory, "env": environment, "capture_output": True, "text": True}
    return subprocess.run(["git", *arguments], check=True, **options).stdout


def _certify(*arguments):
    new = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
    subprocess.run([*new, "-noenc", "-days", "2", *arguments], check=True, capture_output=True)
