"""Runs network probes in a guest, many to one start of Python."""

import ast
from pathlib import Path

from . import tier

GATEWAY = "198.18.0.1"
GUEST = "198.18.0.2"

_SOURCE = (Path(__file__).parent.parent / "guest/probes.py").read_text()


class Findings(dict):
    """Each probe's value, and in `blocked` what the daemon says it refused meanwhile."""

    blocked: list

    def refusals(self):
        return {(x["host"], x["port"], x["protocol"], x["reason"]) for x in self.blocked}

    def reasons(self):
        return {(x["host"], x["reason"]) for x in self.blocked}


def probe(sandbox, *, user=None, **expressions):
    """Evaluates each expression in order, with the functions of `guest/probes.py` in scope."""
    script = f"{_SOURCE}\nreport({expressions!r}, {tier.PATIENCE // 3})\n"
    result = sandbox.exec(["python3", "-I", "-S", "-"], stdin=script, user=user)
    assert result["exit_code"] == 0, result["stderr"] or result
    findings = Findings(ast.literal_eval(result["stdout"]))
    findings.blocked = result["blocked"]
    return findings


def keep_probing(sandbox, expression):
    """Leaves a process that evaluates `expression` again and again, impatiently."""
    sandbox.upload("/tmp/keep_probing.py", f"{_SOURCE}\nrepeat({expression!r})\n".encode())
    sandbox.run("python3 -I -S /tmp/keep_probing.py &")


def is_synthetic(address):
    return isinstance(address, str) and address.startswith("198.19.")
