"""The `code-interpreter-v1` template, through E2B's Python SDK."""

import base64
import contextlib
import json

import pytest
from e2b import NotFoundException, SandboxException, TimeoutException
from e2b_code_interpreter import Sandbox

from harness import e2b, interpreter
from harness.tenants import Tenant
from harness.wait import until

pytestmark = pytest.mark.heavy

DRAW = "import random, numpy; [random.random(), numpy.random.random()]"


@pytest.fixture(scope="module")
def start(api):
    """Creates sandboxes that last to the module's end."""

    def start(**options):
        return stack.enter_context(Sandbox.create(timeout=1800, **options))

    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        e2b.point_at(api, patch)
        interpreter.prepare(api)
        yield start


@pytest.fixture(scope="module")
def sandbox(start):
    return start(envs={"OUTER": "sandbox é", "LARGE": "x" * 100_000})


def result(sandbox, code, **options):
    cell = sandbox.run_code(code, **options)
    assert cell.error is None, cell.error.traceback
    return cell.results[-1]


def post(box, path, body, **options):
    return box.api.request("POST", f"{box.path}/ports/{interpreter.PORT}{path}", body, **options)


def test_a_kernel_with_the_libraries_loaded_is_in_the_snapshot(api, start):
    with start() as fresh:
        cell = fresh.run_code("import sys; 'pandas' in sys.modules and 'pandas' not in dir()")
        assert (cell.text, cell.execution_count) == ("True", 1)
        assert api.sandbox(fresh.sandbox_id).created["memory_mib"] == 512
    assert api.get(f"/v1/templates/{interpreter.TEMPLATE}").json()["ready"]["port"] == 49999


def test_cells_share_variables_and_stream_their_output(sandbox):
    first = sandbox.run_code("import os, sys, time; kept = 21")
    assert (first.results, first.error) == ([], None)
    # It ends only if its first line arrives while it runs.
    cell = sandbox.run_code(
        "print('é\\u2028', flush=True)\n"
        "while not os.path.exists('gate'): time.sleep(0.1)\n"
        "print('warning', file=sys.stderr)\n"
        "kept * 2",
        on_stdout=lambda _: sandbox.files.write("gate", ""),
    )
    assert ("".join(cell.logs.stdout), "".join(cell.logs.stderr)) == ("é\u2028\n", "warning\n")
    assert (cell.text, cell.execution_count) == ("42", first.execution_count + 1)
    assert "".join(sandbox.run_code("!whoami; pwd").logs.stdout).split() == ["user", "/home/user"]
    assert result(sandbox, "'one\\n' * 250_000").text == "one\n" * 250_000


def test_results_come_as_json_tables_and_pictures(sandbox):
    assert result(sandbox, "{'a': [1, None]}").json == {"a": [1, None]}
    assert result(sandbox, "[float('nan')]").formats() == ["text"]

    table = result(
        sandbox,
        "import pandas; days = pandas.to_datetime(['2020-01-02', None])\n"
        "pandas.DataFrame({'n': [0.1 + 0.2, None], 'day': days})",
    )
    assert table.data == {"n": [0.1 + 0.2, None], "day": ["2020-01-02T00:00:00", None]}
    assert "<td>2020-01-02</td>" in table.html

    plot = result(sandbox, "import matplotlib.pyplot as plt; plt.plot([1, 4, 9]); plt.show()")
    assert base64.b64decode(plot.png, validate=True).startswith(b"\x89PNG")
    assert not plot.is_main_result

    shown = result(sandbox, "display({'text/markdown': '# a', 'text/csv': 'a,b'}, raw=True)")
    assert (shown.markdown, shown.extra) == ("# a", {"text/csv": "a,b"})


def test_an_error_has_its_traceback_and_leaves_the_context_usable(sandbox):
    cell = sandbox.run_code("def divide(n):\n    return 1 / n\nprint('before')\ndivide(0)")
    assert (cell.error.name, cell.error.value) == ("ZeroDivisionError", "division by zero")
    assert "return 1 / n" in cell.error.traceback
    assert "\x1b" not in cell.error.traceback
    assert "".join(cell.logs.stdout) == "before\n"
    assert sandbox.run_code("def (").error.name == "SyntaxError"
    assert sandbox.run_code("input()").error.name == "StdinNotImplementedError"
    assert sandbox.run_code("exit(2)").error.name == "SystemExit"
    assert result(sandbox, "divide(4)").text == "0.25"


def test_variables_of_the_sandbox_last_and_those_of_a_call_do_not(sandbox):
    read = "import os; [os.getenv('OUTER'), os.getenv('INNER'), len(os.environ['LARGE'])]"
    own = {"OUTER": "call", "INNER": "'\"\n"}
    assert result(sandbox, read, envs=own).json == [*own.values(), 100_000]
    assert result(sandbox, read).json == ["sandbox é", None, 100_000]
    sandbox.run_code("os.environ['OUTER'] = 'cell'")
    assert result(sandbox, read).json[0] == "cell"


def test_a_secrets_placeholder_reaches_the_kernel_and_leaves_with_its_policy(api, sandbox, secret):
    box, read = api.sandbox(sandbox.sandbox_id), "import os; [os.getenv('TOKEN')]"
    box.set_policy(secrets={"TOKEN": secret.store().name})
    placeholder = box.run("printenv TOKEN").strip()
    assert result(sandbox, read).json == [placeholder] != [secret.value]
    box.set_policy()
    assert result(sandbox, read).json == [None]


def test_a_client_that_leaves_interrupts_its_cell_and_loses_no_variable(sandbox):
    class Leaving(Exception):
        pass

    def leave(_):
        raise Leaving

    stubborn = (
        "import time\ncaught = 0\n"
        "try:\n    print('begun', flush=True); time.sleep(1000)\n"
        "except KeyboardInterrupt:\n    caught += 1; time.sleep(1000)"
    )
    with pytest.raises(Leaving):
        sandbox.run_code(stubborn, on_stdout=leave, envs={"PASSING": "1"})
    assert result(sandbox, "import os; [caught, os.getenv('PASSING')]").json == [1, None]
    with pytest.raises(TimeoutException):
        sandbox.run_code("while True: pass", timeout=1)
    assert result(sandbox, "caught").text == "1"


def test_contexts_are_apart_and_can_be_restarted_and_removed(sandbox, meanwhile):
    sandbox.run_code("where = 'default'")
    context = sandbox.create_code_context(cwd="/tmp", language="python")
    assert [(each.id, each.cwd) for each in sandbox.list_code_contexts()] == [
        ("default", "/home/user"),
        (context.id, "/tmp"),
    ]
    look = "import os; [os.getcwd(), os.getenv('OUTER'), 'where' in dir()]"
    assert result(sandbox, look, context=context).json == ["/tmp", "sandbox é", False]

    endless = "import time; where = 'other'; open('busy', 'w').close(); time.sleep(1000)"
    busy = meanwhile(sandbox.run_code, endless, context=context)
    until(lambda: sandbox.files.exists("/tmp/busy"), "the cell to begin")
    assert result(sandbox, "where").text == "default"
    sandbox.restart_code_context(context)
    assert "was restarted" in busy.result().error.value
    assert result(sandbox, look, context=context).json == ["/tmp", "sandbox é", False]

    sandbox.remove_code_context(context)
    with pytest.raises(NotFoundException, match=context.id):
        sandbox.run_code("1", context=context)


def test_a_kernel_that_dies_says_so_and_is_replaced(start):
    with start() as doomed:
        error = doomed.run_code("import os; lost = 1; os._exit(3)").error
        assert (error.name, "exited with 3" in error.value) == ("KernelError", True)
        assert result(doomed, "'lost' in dir()").text == "False"


def test_bad_requests_are_refused_by_name(api, sandbox):
    with pytest.raises(SandboxException, match=r"400.*'r' is not supported"):
        sandbox.run_code("1", language="r")
    with pytest.raises(SandboxException, match=r"400.*'java' is not supported"):
        sandbox.create_code_context(language="java")
    with pytest.raises(SandboxException, match=r"400.*/absent is not a directory"):
        sandbox.create_code_context(cwd="/absent")
    box = api.sandbox(sandbox.sandbox_id)
    for body, cause in [
        (b"{", "not JSON"),
        (b"[]", "JSON object"),
        (b"{}", "`code` is missing"),
        ({"code": 1}, "`code` must be a string"),
        ({"code": "", "env_vars": {"A=B": ""}}, "'A=B' is not a variable's name"),
        ({"code": "", "env_vars": {"A": "\0"}}, "the value of 'A'"),
    ]:
        assert cause in post(box, "/execute", body).json(400)["message"]
    answer = post(box, "/execute", {"code": ""}, headers={"Blastwall-Env": "?"})
    assert "Blastwall-Env" in answer.json(400)["message"]
    lines = post(box, "/execute", {"code": "6 * 7"}).expect(200).body.splitlines()
    assert {"type": "result", "is_main_result": True, "text": "42"} in map(json.loads, lines)


def test_random_numbers_differ_between_sandboxes_and_between_forks(start, meanwhile):
    with start() as first, start() as second, contextlib.ExitStack() as stack:
        draws = [result(each, DRAW).json for each in (first, second)]
        # The forks are taken in the middle of a cell, whose client only the source has.
        waiting = (
            "import os, time; open('busy', 'w').close()\n"
            "while os.path.exists('busy'): time.sleep(0.1)"
        )
        busy = meanwhile(first.run_code, waiting)
        until(lambda: first.files.exists("busy"), "the cell to begin")
        forks = [stack.enter_context(fork) for fork in first.fork(count=2)]
        first.files.remove("busy")
        assert busy.result().error is None
        inherited = "[random.random(), numpy.random.random()]"
        draws += [result(each, inherited).json for each in (first, *forks)]
    assert len({number for draw in draws for number in draw}) == 10


def test_the_interpreter_is_no_way_round_a_sandboxes_rules(api, sandbox):
    confined, no_python = {"filesystem": {"writable": []}}, {"commands": {"deny": ["python3 *"]}}
    request, box = {"template": interpreter.TEMPLATE}, api.sandbox(sandbox.sandbox_id)
    for policy, status, cause in [(confined, 422, "filesystem rules"), (no_python, 403, "python3")]:
        api.post("/v1/sandboxes", request | {"policy": policy}).problem(status, naming=cause)
        with Tenant(api, policy=policy) as tenant:
            tenant.api.post("/v1/sandboxes", request).problem(403, naming=cause)
        box.set_policy(**policy)
        post(box, "/execute", {"code": "1"}).problem(status, naming=cause)
        with pytest.raises(SandboxException, match=cause):
            sandbox.run_code("1")
    box.set_policy(commands={"deny": ["git push *"]})
    assert result(sandbox, "1").text == "1"
    box.set_policy()
