"""The host's Node.js, with what `tests/clients/node.sh` has installed."""

import os
import shutil
import subprocess
from pathlib import Path

from . import tier

NODE = "/usr/bin/node"
MODULES = Path(os.environ.get("BLASTWALL_TEST_NODE_CLIENTS", "")).absolute() / "node_modules"


def project(directory, *files):
    """Copies `files` to where their imports resolve."""
    assert MODULES.is_dir(), "set BLASTWALL_TEST_NODE_CLIENTS to what tests/clients/node.sh built"
    (directory / "node_modules").symlink_to(MODULES)
    for file in files:
        shutil.copy(file, directory)


def run(directory, *arguments, **variables):
    return subprocess.run(
        [NODE, *map(str, arguments)],
        cwd=directory,
        env=tier.environment(directory, **variables),
        capture_output=True,
        text=True,
        timeout=tier.PATIENCE,
    )
