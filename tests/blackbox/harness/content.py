"""What the test servers hold: certificates, a git repository and a Python package index."""

import subprocess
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
        environment = tier.environment(scratch, GIT_CONFIG_NOSYSTEM=1)
        subprocess.run(
            ["git", *arguments], cwd=scratch, env=environment, check=True, capture_output=True
        )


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


def _certify(*arguments):
    new = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
    subprocess.run([*new, "-noenc", "-days", "2", *arguments], check=True, capture_output=True)
