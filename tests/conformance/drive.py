"""Starts a daemon where there is only loopback, and runs Schemathesis against it.

Generated requests hold URLs, hosts and image names, which must reach nothing.
"""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import namespaces, tier
from harness.daemon import Daemon

CHECKS = [
    "not_a_server_error",
    "status_code_conformance",
    "content_type_conformance",
    "response_headers_conformance",
    "response_schema_conformance",
    "ignored_auth",
]


def run(daemon, tool, arguments):
    # One shape and one size of disk, since each other one costs a boot.
    api = daemon.start(
        shapes={"vcpus": [1], "memory_mib": [256], "max_disk_mib": 256},
        defaults={"disk_mib": 256},
        egress={"resolvers": ["127.0.0.1:9"]},
    )
    # The quota answers with a 429 before the host would with a 503.
    api.request("PATCH", "/v1/tenants/default", {"quota": {"sandboxes": 8}}).expect(200)
    api.post("/v1/tenants", {"name": "other"}).expect(201)
    api.create().destroy()
    command = [
        *(tool, "run", f"{api.url}/openapi.json", "--checks", ",".join(CHECKS)),
        *("--header", f"Authorization: Bearer {api.key}", "--max-examples", "25"),
        *("--request-timeout", "60", "--continue-on-failure", "--suppress-health-check", "all"),
        # It would refuse all that follows.
        *("--exclude-name", "POST /v1/drain"),
        *arguments,
    ]
    environment = tier.environment(
        daemon.home,
        SCHEMATHESIS_HOOKS=Path(__file__).with_name("hooks.py"),
        PYTHONPATH=os.environ["PYTHONPATH"],
        PYTHONDONTWRITEBYTECODE=1,
        BLASTWALL_URL=api.url,
        BLASTWALL_API_KEY=api.key,
    )
    code = subprocess.run(command, env=environment, cwd=daemon.home).returncode
    for line in daemon.log.read_text(errors="replace").splitlines():
        if "ERROR" in line or "panicked" in line:
            print(line, file=sys.stderr)
    return code


def main():
    if problems := list(tier.problems()):
        sys.exit("; ".join(problems))
    namespaces.isolate()
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    os.umask(0o022)
    home = Path(tempfile.mkdtemp(prefix="bw-", dir=os.environ.get("TMPDIR", "/var/tmp")))
    home.chmod(0o755)
    daemon = Daemon(home / "daemon")
    try:
        return run(daemon, sys.argv[1], sys.argv[2:])
    finally:
        daemon.wipe()
        shutil.rmtree(home)


if __name__ == "__main__":
    sys.exit(main())
