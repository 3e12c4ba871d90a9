"""The suite's own network and mounts.

After `isolate`, this process and all that it starts can reach loopback and the hosts that it
makes, and nothing else. Mounts made after it are seen by no one else and vanish with the
process.
"""

import ctypes
import os
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

CLONE_NEWNS = 0x00020000
CLONE_NEWNET = 0x40000000

NEIGHBOUR = "192.0.2.2"
NEIGHBOUR_V6 = "2001:db8::2"

# A script for `with_mounts`.
WITHOUT_KVM = "if [ -e /dev/kvm ]; then mount --bind /dev/null /dev/kvm; fi"


def isolate():
    # A namespace belongs to a thread, so one that already runs would stay outside.
    assert threading.active_count() == 1, "a pytest plugin has started a thread; disable it"
    _unshare(CLONE_NEWNET | CLONE_NEWNS)
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    ip("link set lo up")


def cover(path, replacement):
    """Shows `replacement` at `path`, to this process and its children only."""
    subprocess.run(["mount", "--bind", replacement, path], check=True)


def with_mounts(script, argv):
    """A command line that runs `argv` in a mount namespace that `script` has prepared."""
    return ["unshare", "--mount", "sh", "-ec", f'{script}\nexec "$@"', "sh", *map(str, argv)]


class Host:
    """Another network namespace."""

    def __init__(self):
        self._thread = ThreadPoolExecutor(1)
        self.call(_unshare, CLONE_NEWNET)
        self.id = self.call(threading.get_native_id)

    def call(self, function, *arguments, **options):
        """Runs `function` on that host. Sockets and processes that it makes stay there."""
        return self._thread.submit(function, *arguments, **options).result()

    def close(self):
        self._thread.shutdown()


class Neighbour(Host):
    """One veth away, where the daemon could reach it if it wrongly tried."""

    def __init__(self):
        super().__init__()
        ip(
            f"link add near type veth peer name far netns {self.id}",
            "address add 192.0.2.1/24 dev near",
            "address add 2001:db8::1/64 dev near nodad",
            "link set near up",
        )
        self.call(
            ip,
            f"address add {NEIGHBOUR}/24 dev far",
            f"address add {NEIGHBOUR_V6}/64 dev far nodad",
            "link set far up",
        )

    def pings_received(self):
        lines = self.call(Path("/proc/thread-self/net/snmp").read_text).splitlines()
        names, values = (line.split() for line in lines if line.startswith("Icmp:"))
        return int(values[names.index("InEchos")])


def _unshare(flags):
    if ctypes.CDLL(None, use_errno=True).unshare(flags) != 0:
        code = ctypes.get_errno()
        raise OSError(code, f"cannot make a namespace: {os.strerror(code)}")


def ip(*commands):
    subprocess.run(["ip", "-batch", "-"], input="\n".join(commands) + "\n", text=True, check=True)
