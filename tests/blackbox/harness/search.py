"""Finds text in files, among them sparse disks that are too large to read whole."""

import contextlib
import errno
import os
from pathlib import Path

from . import tier

_BLOCK = 4 * tier.MIB


def files_holding(directory, texts):
    """For each text, the files under `directory` that hold it."""
    found = {text: set() for text in texts}
    overlap = max(map(len, texts))
    for parent, _, names in os.walk(directory):
        for path in (Path(parent, name) for name in names):
            if path.is_file() and not path.is_symlink():
                for block in _blocks(path, overlap):
                    for text in texts:
                        if text.encode() in block:
                            found[text].add(path)
    return found


def _blocks(path, overlap):
    # A running daemon may delete a file at any time.
    with contextlib.suppress(FileNotFoundError), path.open("rb", buffering=0) as file:
        at = 0
        while True:
            try:
                at = file.seek(at, os.SEEK_DATA)
            except OSError as error:
                if error.errno == errno.ENXIO:
                    return
                raise
            size = min(_BLOCK, file.seek(at, os.SEEK_HOLE) - at)
            yield os.pread(file.fileno(), size + overlap, at)
            at += size
