"""What forwarding costs, and what more nodes do to a create. See docs/performance.md."""

import contextlib
import http.client
import json
import threading
import time
from statistics import mean, median
from urllib.parse import urlsplit

import pytest

from harness import tier
from harness.cluster import Cluster
from harness.wait import until

COMMANDS, CREATES = tier.scaled(200, lab=60), tier.scaled(40, lab=8)
SIZES = (3, 20, 200)
# Copies of a real node's record, with less free memory so that none is chosen.
SIMULATE = """
INSERT INTO nodes SELECT 'simulated-' || n, 0, now_ms(), 0, jsonb_set(jsonb_set(record::jsonb,
    '{name}', to_jsonb('simulated-' || n)), '{vacancy,free_memory_mib}', '4096')
FROM (SELECT record FROM nodes ORDER BY id LIMIT 1) real, generate_series(4, %d) n
ON CONFLICT DO NOTHING"""
BEAT = "UPDATE nodes SET beats = beats + 1, beat_at = now_ms() WHERE id LIKE 'simulated-%'"
LOAD = """
SELECT SUM(calls), SUM(rows), SUM(shared_blks_hit + shared_blks_read), SUM(total_exec_time)
FROM pg_stat_statements WHERE userid = to_regrole(current_database()) AND query %s '%s'"""
# What a node does at each beat, whether or not it creates anything.
AT_A_BEAT = "(FROM|UPDATE) nodes|FROM changes|FROM audit_entries ORDER"

pytestmark = pytest.mark.timeout(3000)


@pytest.fixture(scope="module")
def cluster(workspace, postgres, s3, watch_log):
    with Cluster(workspace / "bench", postgres, s3, watch_log) as cluster:
        cluster.start()
        cluster.sql("CREATE EXTENSION pg_stat_statements")
        yield cluster


def test_forwarding(cluster):
    def command(connection):
        headers = {"Authorization": f"Bearer {owner.api.key}"}
        began = time.perf_counter()
        connection.request("POST", f"{sandbox.path}/exec", '{"argv": ["true"]}', headers)
        answer = json.load(connection.getresponse())
        assert answer["exit_code"] == 0
        return 1000 * (time.perf_counter() - began)

    owner, other, _ = cluster.nodes
    with owner.create() as sandbox:
        ways = [
            http.client.HTTPConnection(urlsplit(node.api.url).netloc) for node in (owner, other)
        ]
        samples = {way: [] for way in ways}
        for turn in range(COMMANDS + 10):
            for way in ways[:: -1 if turn % 2 else 1]:
                samples[way].append(command(way))
    direct, forwarded = (median(samples[way][10:]) for way in ways)
    print(
        f"\n`true`, median of {COMMANDS}: {direct:.1f} ms at its node, {forwarded:.1f} ms", end=""
    )
    print(f" through another; ratio {forwarded / direct:.2f} (target: at most 1.2)")


@contextlib.contextmanager
def beating(cluster):
    def beat():
        while not done.wait(2):
            cluster.sql(BEAT)

    done = threading.Event()
    thread = threading.Thread(target=beat)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def test_more_nodes(cluster):
    def placements():
        return [api.metric(f"blastwall_placement_seconds_{part}") for part in ("sum", "count")]

    def place():
        before = placements()
        api.create().destroy()
        seconds, count = (now - then for now, then in zip(placements(), before, strict=True))
        assert count == 1
        return 1e6 * seconds

    api = cluster.nodes[0].api
    print("\nNodes | Placement, µs: median, mean", end=" | ")
    print("A create and a destroy: statements, rows, pages, ms | One beat: ms")
    with beating(cluster):
        for size in SIZES:
            cluster.sql(SIMULATE % size)
            until(
                lambda n=size: list(cluster.states(cluster.nodes[0]).values()) == ["ready"] * n,
                "them",
            )
            cluster.sql("SELECT pg_stat_statements_reset()")
            times = [place() for _ in range(CREATES)]
            (load,) = cluster.sql(LOAD % ("!~", AT_A_BEAT))
            ((beats, *_),) = cluster.sql(LOAD % ("~", "^UPDATE nodes SET beats"))
            ((*_, beat_ms),) = cluster.sql(LOAD % ("~", AT_A_BEAT))
            each = ", ".join(f"{float(total) / CREATES:.1f}" for total in load)
            placing = f"{median(times):.0f}, {mean(times):.0f}"
            print(f"{size} | {placing} | {each} | {float(beat_ms) / int(beats):.2f}")
