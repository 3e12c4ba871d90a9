"""A client on a pseudo-terminal of the test's."""

import contextlib
import fcntl
import os
import pty
import select
import struct
import subprocess
import termios

from . import tier
from .wait import eventually, until


class Terminal:
    """The user's side of a pseudo-terminal with a client on it."""

    def __init__(self, master, child, modes):
        self.child = child
        self._master = master
        self._modes = modes
        self._unread = b""

    def type(self, keys):
        os.write(self._master, keys.encode())

    def resize(self, rows, cols):
        fcntl.ioctl(self._master, termios.TIOCSWINSZ, struct.pack("4H", rows, cols, 0, 0))

    def expect(self, text):
        """Reads up to the end of `text`, and returns what came before it."""

        def check():
            self._read()
            assert text.encode() in self._unread, self._unread[-2000:]

        eventually(check)
        before, _, self._unread = self._unread.partition(text.encode())
        return before.decode(errors="replace")

    def way_back(self):
        self.expect("come back with `blastwall ")
        return self.expect("`").split()

    def finish(self):
        """The client's exit code, once the terminal is as the client found it."""
        until(lambda: self._read() or self.child.poll() is not None, "the client to exit")
        assert termios.tcgetattr(self._master) == self._modes
        return self.child.returncode

    def _read(self):
        while select.select([self._master], [], [], 0)[0]:
            self._unread += os.read(self._master, 65536)


@contextlib.contextmanager
def on_a_terminal(home, api, arguments, piped):
    master, slave = pty.openpty()
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, master)
        stack.callback(os.close, slave)
        fcntl.ioctl(master, termios.TIOCSWINSZ, struct.pack("4H", 30, 100, 0, 0))
        modes = termios.tcgetattr(master)
        variables = {"BLASTWALL_URL": api.url, "BLASTWALL_API_KEY": api.key, "TERM": "xterm"}
        feed = [] if piped is None else ["sh", "-c", 'printf %s "$0" | "$@"', piped]
        child = subprocess.Popen(
            ["setsid", "--ctty", *feed, tier.BIN, *map(str, arguments)],
            env=tier.environment(home, **variables),
            stdin=slave,
            stdout=slave,
            stderr=slave,
        )
        stack.enter_context(child)
        stack.callback(child.kill)
        yield Terminal(master, child, modes)
