"""Puts a daemon under long use, in the black-box suite's closed network."""

import argparse
import os
import shutil
import signal
import tempfile
from pathlib import Path

import lifecycles
import listing
from harness import namespaces, tier

LOG_TAIL_LINES = 40


def main():
    parser = argparse.ArgumentParser(prog="scripts/soak", description=__doc__)
    parser.add_argument("mode", nargs="?", choices=["lifecycles", "listing"], default="lifecycles")
    meaning = "lifecycles (2,000), or ended sandboxes in the larger database (100,000)"
    parser.add_argument("--count", type=int, help=meaning)
    parser.add_argument("--seed", type=int, default=1, help="picks the lifecycles and the kills")
    parser.add_argument("--clients", type=int, default=3, help="lifecycles under way at once")
    options = parser.parse_args()
    least, usual = (20, 2000) if options.mode == "lifecycles" else (10_000, 100_000)
    count = usual if options.count is None else options.count
    if count < least or options.clients < 1:
        parser.error(f"--count must be at least {least}, and --clients at least 1")
    if problems := list(tier.problems()):
        parser.error("; ".join(problems))

    namespaces.isolate()
    os.umask(0o022)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    workspace = Path(tempfile.mkdtemp(prefix="bw-", dir=os.environ.get("TMPDIR", "/var/tmp")))
    workspace.chmod(0o755)
    try:
        if options.mode == "lifecycles":
            lifecycles.run(workspace, count, options.seed, options.clients)
        else:
            listing.run(workspace, count)
    except Exception:
        for log in workspace.glob("*/daemon.log"):
            lines = log.read_text(errors="replace").splitlines()[-LOG_TAIL_LINES:]
            print(f"The log of the {log.parent.name} daemon ends:", *lines, sep="\n", flush=True)
        raise
    finally:
        shutil.rmtree(workspace)


if __name__ == "__main__":
    main()
