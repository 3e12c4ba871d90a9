"""Waiting for a condition, never for a length of time."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

from . import tier


def until(condition, what):
    """The first true value of `condition()`."""
    for _ in _attempts():
        if value := condition():
            return value
    raise AssertionError(f"gave up waiting for {what}")


def eventually(check):
    """Repeats `check()` until its assertions hold, and fails with the last one that did not."""
    for _ in _attempts():
        with contextlib.suppress(AssertionError):
            return check()
    return check()


def _attempts():
    deadline = time.monotonic() + tier.PATIENCE
    pause = 0.02
    while time.monotonic() < deadline:
        yield
        time.sleep(pause)
        pause = min(pause * 1.5, 0.5)


@contextlib.contextmanager
def threads(count):
    """A thread pool that a failing test does not wait for."""
    pool = ThreadPoolExecutor(count)
    try:
        yield pool
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
