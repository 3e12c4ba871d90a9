"""Keeps generated requests from waiting for ever, and leads half of them to a real sandbox."""

import itertools
import os

import schemathesis

from harness.api import Api

API = Api(os.environ["BLASTWALL_URL"], os.environ["BLASTWALL_API_KEY"])
# One streams without end, and the other answers with a 502 where the guest does not listen.
NOT_TO_A_REAL_SANDBOX = ("/files/watch", "/ports/")
_turns = itertools.cycle([True, False])

schemathesis.serializer.alias("application/x-tar", "application/octet-stream")


def real_sandbox():
    """Earlier requests may have destroyed it, or given it a policy that holds commands."""
    for found in API.sandboxes(state=["running", "paused"]):
        if "ask" not in str(found["policy"]):
            return found["id"]
        API.request("DELETE", f"/v1/sandboxes/{found['id']}").expect(204)
    return API.post("/v1/sandboxes", {"ttl_seconds": None}).json(201)["id"]


@schemathesis.hook
def before_call(_context, case, _options):
    if isinstance(case.query, dict) and "follow" in case.query:
        case.query["follow"] = "false"
    if isinstance(case.body, dict):
        for field in ("wait_seconds", "timeout_seconds"):
            if isinstance(case.body.get(field), int | float):
                case.body[field] = min(case.body[field], 1)
        if case.path.endswith("/exec") and case.body.get("timeout_seconds") is None:
            case.body["timeout_seconds"] = 5
    # A generated quota or ceiling on the caller's own tenant would refuse all that follows.
    if case.path.startswith("/v1/tenants/") and case.method != "GET":
        for name, value in (case.path_parameters or {}).items():
            if value == "default":
                case.path_parameters[name] = "other"
    if case.path.startswith("/v1/sandboxes/{id}") and case.path_parameters:
        if any(part in case.path for part in NOT_TO_A_REAL_SANDBOX):
            case.path_parameters["id"] = "0" * 32
        elif next(_turns):
            case.path_parameters["id"] = real_sandbox()
