"""Copies the host's Node.js and npm into a guest, whose image has neither."""

import io
import json
import os
import re
import subprocess
import tarfile
from pathlib import Path

# Debian keeps npm's modules and some of Node's own here, among 20,000 files that neither needs.
_SHARED = Path("/usr/share/nodejs")
# The guest has these, and its loader works only with its own C library.
_IN_THE_IMAGE = re.compile(r"lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+|z|ssl|crypto)\.so")
_UNUSED = re.compile(r"/(docs?|man|gyp)$|\.(md|ts|map)$")


def install_node(sandbox):
    query = {"path": "/", "user": "root"}
    sandbox.api.request("PUT", f"{sandbox.path}/archive", _archive(), query=query).expect(204)


def _archive():
    node, npm = (Path("/usr/bin", name).resolve(strict=True) for name in ("node", "npm"))
    linked = re.findall(r"(\S+) => (/\S+)", subprocess.check_output(["ldd", node], text=True))
    binaries = {"usr/bin/node": node} | {
        f"usr/lib/{name}": Path(path) for name, path in linked if not _IN_THE_IMAGE.match(name)
    }
    modules = _shared_modules(binaries.values()) if _SHARED in npm.parents else [npm.parents[1]]
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for name, path in binaries.items():
            tar.add(path.resolve(), name)
        added = set()
        for path in [Path("/usr/bin/npm"), *modules]:
            _add(tar, path, added)
    return archive.getvalue()


def _add(tar, path, added):
    """Keeps each link and adds its target, since Node looks for modules from a file's real path."""
    if path in added or not path.exists() or _UNUSED.search(str(path)):
        return
    added.add(path)
    tar.add(path, recursive=False)
    if path.is_symlink():
        _add(tar, Path(os.path.normpath(path.parent / path.readlink())), added)
    elif path.is_dir():
        for child in path.iterdir():
            _add(tar, child, added)


def _shared_modules(binaries):
    """Those that Node's binaries name, npm, and all that they depend on."""
    named = re.compile(rb"%s/([\w-]+)/" % bytes(_SHARED))
    wanted = ["npm", *(x.decode() for path in binaries for x in named.findall(path.read_bytes()))]
    found = set()
    while wanted:
        # A scope such as `@npmcli` is taken whole: it holds a link that its modules need.
        module = _SHARED / wanted.pop().partition("/")[0]
        if module not in found and module.exists():
            found.add(module)
            for manifest in module.resolve().glob("**/package.json"):
                wanted += json.loads(manifest.read_text()).get("dependencies", {})
    return sorted(found)
