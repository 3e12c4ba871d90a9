"""Other people's Python clients, as `tests/clients/python.sh` has installed them."""

import os
import sys
from pathlib import Path

from harness import tier

PATH = Path(os.environ.get("BLASTWALL_TEST_CLIENTS", "")) / ("lab" if tier.LAB else "host")


def make_importable():
    """Ahead of Debian's packages, some of which are too old for them."""
    sys.path.insert(0, str(PATH))
    # pytest has imported Debian's copies, and keeps them.
    for name in list(sys.modules):
        if name.partition(".")[0] in ("attr", "attrs", "typing_extensions"):
            del sys.modules[name]
