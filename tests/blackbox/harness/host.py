"""What a daemon has made on the host, read from /proc and its state directory."""

import contextlib
import json
import os
import shutil
import signal
from pathlib import Path

from .wait import until

# A process may exit between any two reads.
GONE = (FileNotFoundError, ProcessLookupError)


class Process:
    def __init__(self, pid):
        self.pid = pid
        self.proc = Path(f"/proc/{pid}")

    def status(self):
        lines = (self.proc / "status").read_text().splitlines()
        return {name: value.strip() for name, _, value in (x.partition(":") for x in lines)}

    def threads(self):
        """The status of each thread: privileges and seccomp filters belong to threads."""
        found = []
        for task in (self.proc / "task").iterdir():
            with contextlib.suppress(*GONE):
                found.append(Process(int(task.name)).status())
        return found

    def alive(self):
        try:
            status = self.status()
        except GONE:
            return False
        return not status["State"].startswith(("Z", "X")) or status["Threads"] != "1"

    def children(self):
        return [process for process, status in _processes() if int(status["PPid"]) == self.pid]

    def namespace(self, kind):
        return os.readlink(self.proc / "ns" / kind)

    def cgroup(self):
        lines = (self.proc / "cgroup").read_text().splitlines()
        return cgroup_root() / next(x for x in lines if x.startswith("0::")).removeprefix("0::/")

    def descriptors(self):
        targets = []
        for link in (self.proc / "fd").iterdir():
            with contextlib.suppress(*GONE):
                targets.append(os.readlink(link))
        return targets

    def interfaces(self):
        """The packets received by each interface of its network namespace."""
        rows = (x.split(":") for x in (self.proc / "net/dev").read_text().splitlines()[2:])
        return {name.strip(): int(counters.split()[1]) for name, counters in rows}

    def heap_bytes(self):
        return int(self.status()["RssAnon"].split()[0]) * 1024


class StateDir:
    def __init__(self, path):
        self.path = path

    def layout(self):
        return json.loads((self.path / "layout.json").read_text())

    def cgroup(self):
        return cgroup_root() / f"blastwall-{self.layout()['id']}"

    def vmms(self):
        """The running VMMs, by machine id."""
        found = {}
        for record in self.path.glob("jails/*/machine.json"):
            with contextlib.suppress(*GONE):
                pid = json.loads(record.read_text()).get("pid")
                if pid and Process(pid).alive():
                    found[record.parent.name] = Process(pid)
        return found

    def machine_processes(self):
        """Every process under a machine's uid, recorded or not, zombies included."""
        base = self.layout()["uid_base"]
        return [p for p, status in _processes() if 0 < int(status["Uid"].split()[0]) - base < 65536]

    def api_processes(self):
        """Finds a daemon that a command started and left running."""
        uid = str(self.layout()["uid_base"])
        return [p for p, status in _processes() if status["Uid"].split()[0] == uid and p.alive()]

    def machine_resources(self):
        """The ids of the machines that hold each kind of resource."""
        return {
            "jails": _directories(self.path / "jails"),
            "disks": _directories(self.path / "data/machines"),
            "cgroups": _directories(self.cgroup()),
        }

    def reclaim(self):
        """Ends whatever a daemon on this directory left running, without relying on a daemon."""
        if not (self.path / "layout.json").exists():
            return
        for daemon in self.api_processes():
            with contextlib.suppress(*GONE):
                family = [daemon, *daemon.children()]
                os.kill(daemon.pid, signal.SIGKILL)
                until(lambda them=family: not any(map(Process.alive, them)), "the daemon to die")
        if not self.cgroup().exists():
            return
        (self.cgroup() / "cgroup.kill").write_text("1")
        events = self.cgroup() / "cgroup.events"
        until(lambda: "populated 0" in events.read_text(), "the VMMs to die")
        for directory, _, _ in os.walk(self.cgroup(), topdown=False):
            os.rmdir(directory)

    def remove(self):
        if (self.path / "layout.json").exists():
            # This file reserves the directory's range of uids for as long as it exists.
            Path(f"/run/blastwall/uid-{self.layout()['uid_base']}.lock").unlink(missing_ok=True)
        shutil.rmtree(self.path, ignore_errors=True)


def cgroup_root():
    mounts = (line.split() for line in Path("/proc/self/mounts").read_text().splitlines())
    return next(Path(fields[1]) for fields in mounts if fields[2] == "cgroup2")


def _directories(path):
    try:
        return {entry.name for entry in os.scandir(path) if entry.is_dir()}
    except FileNotFoundError:
        return set()


def _processes():
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(*GONE):
            process = Process(int(name))
            yield process, process.status()
