"""Projects for `blastwall ci`, and the image that tests/images/toolbox.sh builds for them."""

import os
import subprocess
import textwrap
from pathlib import Path

from . import tier


def image():
    """As `blastwall.toml` names it."""
    layout = Path(os.environ.get("BLASTWALL_TEST_TOOLBOX", "/nonexistent"), "oci").absolute()
    assert layout.is_dir(), "set BLASTWALL_TEST_TOOLBOX to what tests/images/toolbox.sh has built"
    return f"oci:{layout}"


class Project:
    """A repository whose first commit, on `main`, has these files."""

    def __init__(self, path, files):
        self.path = path
        path.mkdir()
        self.git("init", "--initial-branch=main")
        self.commit(files)

    def __str__(self):
        return str(self.path)

    def write(self, files):
        for name, text in files.items():
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (self.path / name).write_text(textwrap.dedent(text).lstrip("\n"))

    def commit(self, files):
        self.write(files)
        self.git("add", "--all")
        self.git("-c", "user.name=Ada", "-c", "user.email=ada@example.com", "commit", "-m", "Work")
        return self.git("rev-parse", "HEAD")

    def git(self, *arguments):
        environment = tier.environment(self.path.parent, GIT_CONFIG_NOSYSTEM=1)
        options = {"cwd": self.path, "env": environment, "capture_output": True, "text": True}
        return subprocess.run(["git", *map(str, arguments)], check=True, **options).stdout.strip()


def steps(run):
    """A run's steps by name, for one that has no matrix."""
    return {step["name"]: step for step in run["steps"]}


def counts(step):
    return step["tests"]["passed"], step["tests"]["failed"]
