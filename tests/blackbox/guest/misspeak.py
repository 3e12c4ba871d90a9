"""Runs as root in a guest, and writes nonsense to the host on the agent's own connection."""

import contextlib
import ctypes
import os
import socket

PIDFD_GETFD = 438
# A chunk of the link that acknowledges far more than the host has sent.
NONSENSE = b"\x01\x00\x01" + b"\x7f" * 8 + b"\xff\xa5"


def is_transport(descriptor):
    target = os.readlink(f"/proc/self/fd/{descriptor}")
    if target.startswith("socket:"):
        with socket.socket(fileno=os.dup(descriptor)) as connection:
            return connection.family == socket.AF_VSOCK
    return target.startswith("/dev/vport")


agent = os.pidfd_open(1)
for name in os.listdir("/proc/1/fd"):
    # The agent may have closed it since, and a listener takes no data.
    with contextlib.suppress(OSError):
        descriptor = ctypes.CDLL(None).syscall(PIDFD_GETFD, agent, int(name), 0)
        if is_transport(descriptor):
            os.write(descriptor, NONSENSE)
