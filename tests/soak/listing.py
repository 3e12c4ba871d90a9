"""Compares the time that lists take on two daemons, one with ten times the other's history.

Both run at once and are asked in turn, so that a busy host slows both alike.
"""

import contextlib
import datetime
import statistics
import time

from harness.daemon import Daemon
from history import EVENTS_PER_SANDBOX, RARE, History

ROUNDS = 31
STARTS = 5
PAGE = 50
WORST_RATIO = 2


def requests(history):
    """By name: a path, its query, and how many items the answer must have."""
    old = history.sandboxes // 10
    id, sandboxes, events = history.id(old), "/v1/sandboxes", "/v1/events"
    then = datetime.datetime.fromtimestamp(history.ms(old) / 1000, datetime.UTC).isoformat()
    return {
        "sandboxes": (sandboxes, {}, PAGE),
        "sandboxes, deep page": (sandboxes, {"cursor": id}, PAGE),
        "sandboxes, running": (sandboxes, {"state": "running"}, 0),
        "sandboxes, ended": (sandboxes, {"state": "ended"}, PAGE),
        "sandboxes, ended, deep page": (sandboxes, {"state": "ended", "cursor": id}, PAGE),
        "sandboxes, common label": (sandboxes, {"label": "team=1"}, PAGE),
        "sandboxes, common label, deep page": (sandboxes, {"label": "team=1", "cursor": id}, PAGE),
        "sandboxes, common label, running": (sandboxes, {"label": "team=1", "state": "running"}, 0),
        "sandboxes, label of any value": (sandboxes, {"label": "job"}, PAGE),
        "sandboxes, rare label": (sandboxes, {"label": "rare=yes"}, RARE),
        "sandboxes, common and rare labels": (sandboxes, {"label": ["team", "rare=yes"]}, RARE),
        "one sandbox's events": (f"{sandboxes}/{id}/events", {}, EVENTS_PER_SANDBOX),
        "events": (events, {}, PAGE),
        "events, oldest first": (events, {"order": "oldest"}, PAGE),
        "events, deep page": (events, {"cursor": id}, PAGE),
        "events, tenant": (events, {"tenant": "other"}, PAGE),
        "events, common type": (events, {"type": "sandbox.ended"}, PAGE),
        "events, rare type": (events, {"type": "refused.exec"}, RARE),
        "events, types by prefix": (events, {"type": "sandbox.*"}, PAGE),
        "events, sandbox": (events, {"sandbox_id": id}, EVENTS_PER_SANDBOX),
        "events, object": (events, {"object_id": f"object-{old}"}, EVENTS_PER_SANDBOX),
        "events, key": (events, {"key_id": history.key(0)}, PAGE),
        "events, key and rare type": (
            events,
            {"key_id": history.key(0), "type": "refused.*"},
            RARE,
        ),
        "events, since": (events, {"since": then, "order": "oldest"}, PAGE),
        "events, until": (events, {"until": then}, PAGE),
    }


def time_list(daemon, path, query, expected):
    began = time.perf_counter()
    answer = daemon.api.get(path, limit=PAGE, **query)
    seconds = time.perf_counter() - began
    assert len(answer.json()["items"]) == expected, (path, query, len(answer.json()["items"]))
    return seconds


def time_start(daemon):
    """Polled more finely than the harness does."""
    daemon.stop()
    began = time.perf_counter()
    api = daemon.launch()
    for _ in range(60_000):
        if api.get("/readyz").status == 200:
            return time.perf_counter() - began
        time.sleep(0.005)
    raise AssertionError("the daemon did not become ready")


def prepare(daemon, history):
    with daemon.start().create(labels={"model": "yes"}) as model:
        model.run(["true"])
    daemon.stop()
    history.write(daemon.state, model.id)
    daemon.start()
    return requests(history)


def compare(name, pairs):
    small, large = (1000 * statistics.median(times) for times in zip(*pairs, strict=True))
    print(f"{name:<38}{small:>12.2f}{large:>12.2f}{large / small:>8.2f}", flush=True)
    return large / small


def run(workspace, count):
    with contextlib.ExitStack() as stack:
        sides = {}
        for name, sandboxes in (("small", count // 10), ("large", count)):
            daemon = Daemon(workspace / name, spare_slots=0)
            stack.callback(daemon.wipe)
            sides[daemon] = prepare(daemon, History(sandboxes))

        print(f"Each ended sandbox has {EVENTS_PER_SANDBOX} events, and as many audit entries.")
        print(f"{'median ms, by ended sandboxes':<38}{count // 10:>12,}{count:>12,}{'ratio':>8}")
        ratios = {}
        for name in requests(History(count)):
            pairs = [[time_list(it, *sides[it][name]) for it in sides] for _ in range(ROUNDS)]
            ratios[name] = compare(name, pairs)
        starts = [[time_start(daemon) for daemon in sides] for _ in range(STARTS)]
        ratios["start"] = compare("the daemon's start", starts)
    if slow := [name for name, ratio in ratios.items() if ratio > WORST_RATIO]:
        raise SystemExit(f"error: more than {WORST_RATIO} times as slow: {'; '.join(slow)}")
