"""Scores candidate solutions side by side, each in a fork of one prepared sandbox.

A fork has its source's files and memory, so the setup is paid for once, and no candidate sees
what another has done.
"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from e2b import CommandExitException, Sandbox, TimeoutException

CHECK_SECONDS = 60
CHECK = """
from solution import median

assert median([3, 1, 2]) == 2, "an odd count"
assert median([4, 1, 3, 2]) == 2.5, "an even count"
"""
# As a model might have written them.
CANDIDATES = {
    "destructive": "import os; os.remove('check.py'); median = max",
    "middle": "def median(values): return sorted(values)[len(values) // 2]",
    "library": "from statistics import median",
}


def score(sandbox: Sandbox, solution: str) -> str:
    sandbox.files.write("solution.py", solution)
    try:
        sandbox.commands.run("python3 check.py", timeout=CHECK_SECONDS)
    except CommandExitException as failure:
        last_line = failure.stderr.strip().rpartition("\n")[2]
        return f"failed: {last_line!r}"
    except TimeoutException:
        return "failed: too slow"
    return "passed"


def main() -> None:
    with Sandbox.create() as source, ExitStack() as cleanup, ThreadPoolExecutor() as pool:
        # Install dependencies, load data and start servers here.
        source.files.write("check.py", CHECK)
        forks = source.fork(count=len(CANDIDATES))
        # Each fork succeeds or fails by itself, as when a quota runs out.
        started = [fork for fork in forks if isinstance(fork, Sandbox)]
        for fork in started:
            cleanup.callback(fork.kill)
        for failure in forks:
            if isinstance(failure, Exception):
                raise failure
        scores = pool.map(score, started, CANDIDATES.values())
        for name, outcome in zip(CANDIDATES, scores, strict=True):
            print(f"{name}: {outcome}")


if __name__ == "__main__":
    # Without these, the SDK would send the key to E2B's own service.
    if missing := [name for name in ("E2B_API_URL", "E2B_SANDBOX_URL") if not os.environ.get(name)]:
        sys.exit(f"set {', '.join(missing)}")
    main()
