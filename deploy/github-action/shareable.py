"""Usage: shareable.py STATE_DIR > FILE.tar

Packs what warms a new runner, for a cache that pull requests can read: images, templates and the
snapshots of cached steps. Only what is named here goes in. So the keys, the CA, secrets and the
records of runs stay behind, and the daemon that gets the archive makes keys and a CA of its own.

Needs root, and no daemon on the directory.
"""

import contextlib
import os
import re
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path

DATABASE = "data/db/blastwall.db"
TABLES = {"_sqlx_migrations", "templates", "snapshots", "run_cache"}
FILES = ["layout.json", "images", "vmm"]


def strip(database: Path) -> set[str]:
    """Empties all other tables, and gives the words of the records that are left."""
    with contextlib.closing(sqlite3.connect(database, isolation_level=None)) as db:
        names = db.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
        for table in {name for (name,) in names} - TABLES:
            db.execute(f'DELETE FROM "{table}"')
        db.execute("DELETE FROM snapshots WHERE id NOT IN (SELECT snapshot_id FROM run_cache)")
        # Deleted rows stay in the file until it is written anew.
        db.execute("VACUUM")
        records = db.execute("SELECT record FROM templates UNION ALL SELECT record FROM snapshots")
        return {word for (record,) in records for word in re.findall(r"[\w-]+", record)}


def pack(state: Path, copy: Path) -> int:
    shutil.copytree((state / DATABASE).parent, (copy / DATABASE).parent)
    named = strip(copy / DATABASE)
    owner = (state / DATABASE).stat()
    os.chown(copy / DATABASE, owner.st_uid, owner.st_gid)
    names = [name for name in FILES if (state / name).exists()]
    names += [f"data/blobs/{blob}" for blob in os.listdir(state / "data/blobs") if blob in named]
    tar = ["tar", "--create", "--file=-", "--sparse", "--numeric-owner"]
    # A blob's content never changes. Tar says that it has, and exits with 1, whenever another
    # daemon on the same `image_dir` links the file.
    tar.append("--warning=no-file-changed")
    status = subprocess.call([*tar, "-C", str(copy), DATABASE, "-C", str(state), *names])
    return 0 if status == 1 else status


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(pack(Path(sys.argv[1]).resolve(), Path(scratch)))
