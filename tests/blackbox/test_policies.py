"""Stored and built-in policies, checks, observing, and learning a policy from a run."""

import tomllib

import pytest

from harness.lifecycle import fork, pause, resume
from harness.policy import API, ELSEWHERE, URL, curl, holds

INDEX = "packages.corp.example.com"
INSTALL = f"pip install -q -i https://{INDEX}/simple/ greeting && python3 -c 'import greeting'"

CHECKED = {
    "egress": {
        "allow": [
            "@mirrors",
            "banned.corp.example.com",
            {"host": API, "methods": ["GET"]},
            {"host": API, "paths": ["/graphql"], "graphql": {"operations": ["query"]}},
            {"host": API, "paths": ["/project.git/**"], "git_push": {"branches": ["agent/*"]}},
        ],
        "ask": [{"host": API, "methods": ["DELETE"]}],
        "deny": [{"host": API, "paths": ["/admin/**"]}],
    },
    "commands": {"ask": ["git push *"], "deny": ["terraform destroy *"]},
}


@pytest.mark.parametrize(
    ("question", "action", "rule"),
    [
        ({"host": INDEX}, "allow", ...),
        ({"host": f"{INDEX}:22"}, "deny", None),
        ({"host": "banned.corp.example.com"}, "deny", ...),
        ({"url": f"{URL}/a"}, "allow", f"GET {API}"),
        ({"url": f"{URL}/a", "method": "delete"}, "ask", f"DELETE {API}"),
        ({"url": f"{URL}/a/../admin/b"}, "deny", f"{API} /admin/**"),
        ({"url": f"{URL}/graphql", "graphql": "{ a }"}, "allow", f"{API} /graphql graphql query"),
        ({"url": f"{URL}/graphql", "graphql": "mutation { a }"}, "deny", None),
        ({"url": f"{URL}/project.git", "git_push": "agent/a"}, "allow", ...),
        ({"url": f"{URL}/project.git", "git_push": "main"}, "deny", None),
        ({"command": "make && git push origin"}, "ask", "git push *"),
        ({"argv": ["terraform", "destroy"]}, "deny", "terraform destroy *"),
    ],
    ids=str,
)
def test_a_check_explains_a_decision_and_sends_nothing(api, outside, question, action, rule):
    decision = api.post("/v1/policy-checks", {"policy": CHECKED} | question).json()["decision"]
    assert decision["action"] == action
    assert rule in (..., decision["rule"])
    assert decision["why"]
    outside.assert_untouched()


def test_a_check_warns_of_a_wide_rule_and_of_a_writable_directory_on_the_path(api):
    def warnings(**policy):
        check = api.post("/v1/policy-checks", {"policy": policy}).json()
        assert check["decision"] is None
        return {warning["field"]: warning["message"] for warning in check["warnings"]}

    assert warnings(egress={"allow": [{"host": API, "methods": ["GET"]}]}) == {}
    assert list(warnings(egress={"allow": [API, "*"]})).count("egress.allow[1]") == 1
    commands = {"default": "deny", "allow": ["ls *"]}
    found = warnings(commands=commands, filesystem={"writable": ["/tmp", "/usr/local/bin"]})
    assert "PATH" in found["filesystem.writable[1]"]


@pytest.mark.parametrize(
    ("policy", "field"),
    [
        ({"egress": {"ask": [API, {"host": API, "paths": ["v1"]}]}}, "egress.ask[1]"),
        ({"egress": {"allow": [{"host": API, "methods": []}]}}, "egress.allow[0]"),
        ({"commands": {"deny": ["rm 'unclosed"]}}, "commands.deny[0]"),
        ({"secrets": {"NOT A NAME": "absent"}}, "secrets.NOT A NAME"),
    ],
    ids=str,
)
def test_a_bad_policy_names_its_field_and_changes_nothing(api, governed, policy, field):
    before = governed.set_policy(egress={"allow": [API]})["policy"]
    problem = api.request("PUT", f"{governed.path}/policy", policy).problem(422, "invalid_policy")
    assert problem["field"].startswith(field)
    assert governed.inspect()["policy"] == before


def test_a_stored_policy_is_copied_into_the_sandboxes_that_name_it(api, create, outside):
    stored = {"name": "reader", "policy": {"egress": {"allow": [API]}}}
    path = "/v1/policies/reader"
    assert not api.post("/v1/policies", stored).json(201)["built_in"]
    api.post("/v1/policies", stored).problem(409, "policy_exists")
    sandbox = create(policy_name="reader")

    api.request("PUT", path, {"egress": {"allow": [ELSEWHERE]}}).expect(200)
    assert api.get(path).json()["policy"]["egress"]["allow"] == [ELSEWHERE]
    for asked, action in (
        ({"policy_name": "reader"}, "deny"),
        ({"sandbox_id": sandbox.id}, "allow"),
    ):
        check = api.post("/v1/policy-checks", asked | {"host": API}).json()
        assert check["decision"]["action"] == action
    api.request("DELETE", path).expect(204)
    api.post("/v1/sandboxes", {"policy_name": "reader"}).problem(404, "policy_not_found")
    assert curl(sandbox, f"{URL}/", f"https://{ELSEWHERE}/").statuses() == [200, 0]
    assert [request.host for request in outside.requests] == [API]


@pytest.mark.parametrize(
    ("name", "writable"), [("read-only", ["/tmp"]), ("workspace", ["/tmp", "."])]
)
def test_a_built_in_policy_limits_writes_and_cannot_be_changed(api, create, name, writable):
    assert name in {item["name"] for item in api.items("/v1/policies") if item["built_in"]}
    for method, body in (("PUT", {}), ("DELETE", None)):
        api.request(method, f"/v1/policies/{name}", body).problem(409, "policy_built_in")
    line = "for place in /tmp . /var/tmp; do touch $place/file && echo $place; done; true"
    assert create(policy_name=name).run(line).split() == writable


def test_a_change_of_policy_holds_from_the_first_packet_after_a_resume_or_a_fork(create, outside):
    sandbox = create(allow=[API])
    poll = f"curl -s {URL}/[1-100000]; curl -s --retry 100000 --retry-all-errors {URL}/"
    sandbox.run(f"({poll}) >/dev/null 2>&1 &")
    outside.wait_for_request()
    pause(sandbox)
    sandbox.set_policy(egress={"allow": [ELSEWHERE]})
    outside.reset()
    resume(sandbox)
    (child,) = fork(sandbox, count=1)
    with child:
        for each in (sandbox, child):
            assert curl(each, f"{URL}/", f"https://{ELSEWHERE}/").statuses() == [0, 200]
    assert [request.host for request in outside.requests] == outside.server_names == [ELSEWHERE] * 2
    assert outside.resolver.names() == {ELSEWHERE}


def test_observing_lets_through_only_what_lacks_a_rule_and_suggests_it(create, outside):
    denied = {"host": API, "methods": ["DELETE"]}
    egress = {"mode": "observe", "allow": [{"host": API, "methods": ["GET"]}], "deny": [denied]}
    sandbox = create(policy={"egress": egress})
    requests = [
        f"{URL}/read",
        f"-d data {URL}/write",
        f"https://{ELSEWHERE}/other",
        f"-X DELETE {URL}/read",
        "https://banned.corp.example.com/",
        "https://stray.example.com/",
    ]
    replies = curl(sandbox, *requests)
    assert replies.statuses() == [200, 200, 200, 403, 0, 0]
    assert replies.reasons() == {"denied", "above_ceiling", "private_address"}
    assert outside.paths() == ["/read", "/write", "/other"]
    outcomes = {x["path"]: x["outcome"] for x in sandbox.events("request") if x["method"] == "POST"}
    assert outcomes == {"/write": "observed"}

    suggested = sandbox.api.get(f"{sandbox.path}/suggested-policy").json()
    assert holds(suggested["egress"], mode=None, deny=[denied])
    sandbox.set_policy(**suggested)
    unseen = [f"-X PUT {URL}/write", f"http://{ELSEWHERE}/", f"https://{INDEX}/"]
    assert curl(sandbox, *requests[:4], *unseen).statuses() == [200, 200, 200, 403, 403, 0, 0]
    assert outside.paths() == ["/read", "/write", "/other"] * 2


@pytest.mark.heavy
def test_a_policy_learnt_from_pip_lets_it_install_and_blocks_another_host(cli, outside):
    cli("run", "--learn", "learnt.toml", "--", "sh", "-c", INSTALL).expect(0)
    learnt = tomllib.loads((cli.home / "learnt.toml").read_text())["egress"]
    assert {rule if isinstance(rule, str) else rule["host"] for rule in learnt["allow"]} in (
        {INDEX},
        {f"{INDEX}:443"},
    )

    outside.reset()
    line = f"{INSTALL} && echo installed && curl -sS https://{ELSEWHERE}/"
    result = cli("run", "--policy", "learnt.toml", "--", "sh", "-c", line)
    assert (result.code, result.stdout) == (6, b"installed\n"), result
    assert ELSEWHERE in result.stderr
    assert "/simple/greeting/greeting-1.0-py3-none-any.whl" in outside.paths()
    assert outside.resolver.names() == {INDEX}
