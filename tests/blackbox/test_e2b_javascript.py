"""E2B's JavaScript SDKs, unchanged. The assertions are in `javascript/scenarios.mjs`."""

from pathlib import Path

import pytest

from harness import e2b, interpreter, node

pytestmark = pytest.mark.heavy

SCENARIOS = Path(__file__).parent / "javascript/scenarios.mjs"


@pytest.fixture
def play(api, scratch):
    def play(name):
        node.project(scratch, SCENARIOS)
        result = node.run(scratch, SCENARIOS.name, name, **e2b.environment(api))
        assert (result.returncode, result.stdout) == (0, "passed\n"), result.stderr

    return play


@pytest.mark.parametrize("name", ["commands", "files", "watch", "pty", "lifecycle", "signed_urls"])
def test_the_sdk(play, name):
    play(name)


def test_the_code_interpreters_sdk(api, play):
    interpreter.prepare(api)
    play("run_code")
