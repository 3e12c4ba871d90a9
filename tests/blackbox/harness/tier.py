"""What is being tested, and how much of it this machine can bear."""

import math
import os
import re
import subprocess
from pathlib import Path

BIN = Path(os.environ.get("BLASTWALL_BIN", "")).absolute()
IMAGE_DIR = Path(os.environ.get("BLASTWALL_IMAGE_DIR", "")).absolute()
VMM = os.environ.get("BLASTWALL_VMM", "")
LAB = os.environ.get("BLASTWALL_LAB") == "1"

KIB = 1024
MIB = 1024 * KIB

# Only a failing test ever waits this long.
PATIENCE = 240 if LAB else 150


def scaled(full, *, lab):
    """A size or a count, which is all that the lab may change."""
    return lab if LAB else full


def firecracker_version():
    """The pinned release counts as newer than any."""
    if not (binary := os.environ.get("BLASTWALL_FIRECRACKER")):
        return (math.inf,)
    said = subprocess.check_output([binary, "--version"], text=True)
    return tuple(map(int, re.search(r"v(\d+)\.(\d+)", said).groups()))


def problems():
    """Why the suite cannot run."""
    if os.geteuid() != 0:
        yield "the suite makes namespaces and starts daemons, so run it as root"
    if not BIN.is_file():
        yield "set BLASTWALL_BIN to the built `blastwall` binary"
    if not os.environ.get("BLASTWALL_IMAGE_DIR") or not IMAGE_DIR.is_dir():
        yield "set BLASTWALL_IMAGE_DIR to a directory of built guest images"
    if VMM not in ("qemu", "firecracker"):
        yield "set BLASTWALL_VMM to `qemu` or `firecracker`"


def environment(home, **more):
    """For a child process: none of the caller's proxies, keys or settings."""
    passed = ("PATH", "BLASTWALL_FIRECRACKER", "BLASTWALL_JAILER")
    return {
        **{name: os.environ[name] for name in passed if name in os.environ},
        "HOME": str(home),
        "XDG_CONFIG_HOME": str(home / ".config"),
        "LANG": "C.UTF-8",
        **{name: str(value) for name, value in more.items()},
    }
