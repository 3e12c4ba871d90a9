"""Runs the `blastwall` command as a user would."""

import contextlib
import json
import os
import subprocess
from dataclasses import dataclass

from . import namespaces, tier

NOBODY = 65534


@dataclass
class Result:
    code: int
    stdout: bytes
    stderr: str

    def expect(self, code):
        assert self.code == code, f"exit code {self.code}, not {code}: {self.stderr}"
        return self

    def text(self):
        return self.expect(0).stdout.decode()

    def json(self, code=0):
        return json.loads(self.expect(code).stdout)

    def refusal(self, *naming):
        """Checks for a clean failure whose message holds each of `naming`."""
        assert self.code > 0, self
        assert "panicked" not in self.stderr
        for words in naming:
            assert words in self.stderr, self.stderr
        return self


class Cli:
    def __init__(self, home, **variables):
        self.home = home
        self._variables = variables

    @contextlib.contextmanager
    def spawn(self, *arguments, env=None, root=True, mounts=None):
        """`mounts` is a script that prepares a mount namespace for this command alone."""
        argv = [tier.BIN, *map(str, arguments)]
        with contextlib.ExitStack() as stack:
            options = {}
            if not root:
                # The binary may lie under a directory that only root can enter.
                binary = os.open(tier.BIN, os.O_RDONLY)
                stack.callback(os.close, binary)
                options = {"user": NOBODY, "group": NOBODY, "extra_groups": []}
                options |= {"executable": f"/proc/self/fd/{binary}", "pass_fds": [binary]}
            child = subprocess.Popen(
                namespaces.with_mounts(mounts, argv) if mounts else argv,
                env=tier.environment(self.home, **self._variables | (env or {})),
                cwd=self.home,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,
                **options,
            )
            stack.enter_context(child)
            stack.callback(child.kill)
            yield child

    def __call__(self, *arguments, stdin=b"", **options):
        with self.spawn(*arguments, **options) as child:
            stdout, stderr = child.communicate(stdin, timeout=2 * tier.PATIENCE)
        return Result(child.returncode, stdout, stderr.decode(errors="replace"))


def line(result):
    (only,) = result.text().splitlines()
    return only
