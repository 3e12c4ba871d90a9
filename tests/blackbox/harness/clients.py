"""Other people's Python clients, as `tests/clients/python.sh` has installed them."""

import os
import sys
from pathlib import Path

from harness import tier

PATH = Path(os.environ.get("BLASTWALL_TEST_CLIENTS", "")) / ("lab" if tier.LAB else "host")


def make_importable():
    """Ahead of Debian's packages, some of which are too old for them."""
    sys.path.insert(0, str(PATH))
