"""Mixed lifecycles of three tenants, with clients that leave and a daemon that is killed.

A kill also clears what the daemon has leaked. So all kills come in the first fifth, and one
process serves the rest, over which memory, latency and descriptors are compared.
"""

import collections
import os
import random
import statistics
import time

from client import Client, Outages, Refused
from harness import tier
from harness.daemon import Daemon
from harness.wait import eventually, threads, until
from stories import SHARES, plain
from test_leaks import census

QUOTAS = {"first": {}, "second": {}, "cramped": {"sandboxes": 2}}
LIFECYCLES_PER_KILL = 20
STEPS = ("create", "exec", "destroy")


class Soak:
    def __init__(self, daemon, seed, clients):
        self.daemon, self.clients = daemon, clients
        self.random = random.Random(seed)
        self.outcomes = collections.Counter()
        api = daemon.start()
        # Each daemon listens where the first did, so the tenants' clients find it.
        self.outages = Outages(daemon, {"listen": f"127.0.0.1:{api.port}"})
        self.tenants = []
        for name, quota in QUOTAS.items():
            api.post("/v1/tenants", {"name": name, "quota": quota}).expect(201)
            key = api.post("/v1/keys", {"tenant": name}).json(201)["key"]
            self.tenants.append(api.with_key(key))

    def play(self, stories, kills=0):
        """The seconds that each step took in the plain lifecycles."""
        first = self.outcomes.total()
        numbers = range(first, first + len(stories))
        tenants = self.random.choices(self.tenants, k=len(stories))
        delays = {number: self.random.random() for number in self.random.sample(numbers, kills)}
        seconds = []
        with threads(self.clients) as pool:
            results = pool.map(self._play_one, stories, tenants, numbers)
            for number, story, (outcome, took) in zip(numbers, stories, results, strict=True):
                self.outcomes[outcome] += 1
                if story is plain and outcome == "completed":
                    seconds.append(took)
                if number in delays:
                    # So that a kill does not always meet the start of a lifecycle.
                    time.sleep(delays[number] / 2)
                    self.outages.cause()
        return seconds

    def _play_one(self, story, api, number):
        client = Client(api, self.outages, number)
        try:
            with client.cleaning_up():
                story(client)
        except Refused as refusal:
            return f"refused with {refusal}", None
        except Exception as error:
            error.add_note(f"in lifecycle {number}, {story.__name__}")
            raise
        return "completed", client.seconds

    def draw(self, count):
        return self.random.choices(list(SHARES), list(SHARES.values()), k=count)

    def heap_mib(self):
        processes = [self.daemon.process, *self.daemon.process.children()]
        return sum(process.heap_bytes() for process in processes) / tier.MIB

    def at_rest(self):
        """The census, once nothing is left but one pooled and one spare machine."""
        api = self.daemon.api
        assert api.metric("blastwall_pool_idle", template="base") == 1
        assert api.metric("blastwall_sandboxes") == api.metric("blastwall_queued") == 0
        for tenant in api.items("/v1/tenants"):
            used = {name: n for name, n in tenant["used"].items() if name != "open_requests"}
            assert not any(used.values()), tenant
        counts = census(self.daemon)
        assert (counts["jails"], counts["cgroups"]) == (2, 2), counts
        return counts

    def baseline(self):
        """A spare machine may be half made, which shows as a change between two readings."""
        readings = []

        def steady():
            readings.append(eventually(self.at_rest))
            return readings[-8:].count(readings[-1]) == 8 and readings[-1]

        return until(steady, "the daemon to settle")

    def assert_back_at(self, baseline):
        def check():
            grown = {k: (baseline[k], n) for k, n in self.at_rest().items() if n > baseline[k]}
            assert not grown, f"leaked, as (before, after): {grown}"

        eventually(check)
        known = set().union(*(tenant.ids() for tenant in self.tenants))
        strays = set(os.listdir(self.daemon.state.path / "data/sandboxes")) - known
        assert not strays, f"directories of no sandbox: {strays}"


def run(workspace, count, seed, clients):
    began = time.monotonic()
    pool = {"base": {"min": 1, "max": 1}}
    daemon = Daemon(workspace / "soak", pool=pool, spare_slots=1, on_shutdown="keep")
    try:
        soak = Soak(daemon, seed, clients)
        baseline = soak.baseline()
        # One of each comes first, so that a short soak has them all.
        rough = [*SHARES, *soak.draw(max(count // 5 - len(SHARES), 0))]
        soak.play(rough, kills=max(len(rough) // LIFECYCLES_PER_KILL, 2))
        soak.assert_back_at(baseline)
        print(f"{len(rough)} lifecycles and {soak.outages.kills} kills left nothing behind")

        print(f"{'quarter':<12}{'heap MiB':>12}", *(f"{step + ' ms':>11}" for step in STEPS))
        rows, rest = [], count - len(rough)
        for quarter in range(4):
            seconds = soak.play([plain, *soak.draw((rest + quarter) // 4 - 1)])
            medians = [1000 * statistics.median(took[step] for took in seconds) for step in STEPS]
            rows.append([soak.heap_mib(), *medians])
            show(quarter + 1, rows[-1])
        show("last / first", [last / first for first, last in zip(rows[0], rows[-1], strict=True)])
        soak.assert_back_at(baseline)
        outcomes = ", ".join(f"{n} {outcome}" for outcome, n in soak.outcomes.most_common())
        print(f"{outcomes}; no leak; {tier.VMM}, seed {seed}, {time.monotonic() - began:.0f} s")
    finally:
        daemon.wipe()


def show(name, figures):
    print(f"{name:<12}", *(f"{figure:>11.2f}" for figure in figures), flush=True)
