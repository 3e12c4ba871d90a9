"""The client commands for policies: secrets, approvals, learning, events, receipts and keys."""

import json
import signal

from harness import tier
from harness.cli import line
from harness.policy import API, ELSEWHERE, URL, Approval, approvals, bearer, curl, new_value
from harness.wait import until

QUESTION = "Allow it? [y/p/a/n] "
RULES = f"""\
[Egress]
allow = [
  "WWW.Example.COM.",
  {{ host = "{API}", methods = ["get"] }},
  "*",
]
ask = [{{ host = "{API}", graphql = {{ operations = ["Mutation"] }} }}]
deny = ["{ELSEWHERE}"]

[commands]
default = "Deny"
allow = ["git status *"]
"""


def saved(directory, text, name="policy.toml"):
    (directory / name).write_text(text)
    return directory / name


def announced(child):
    """What a client says is held, and the words of the command that approves it."""
    held, hint = (child.stderr.readline().decode() for _ in range(2))
    assert held.startswith("held: "), held + hint
    return held, hint.partition(": blastwall ")[2].split()


def test_run_sends_a_secret_that_the_sandbox_never_sees_and_then_deletes_it(api, cli, outside):
    value = new_value()
    flags = ["--secret", f"TOKEN@{API}", "--secret", f"TOKEN@{ELSEWHERE}:443"]
    script = f"echo $TOKEN; curl -sS {bearer()} {URL}/echo https://{ELSEWHERE}/echo"
    before = api.items("/v1/secrets")
    result = cli("run", *flags, "-c", script, env={"TOKEN": f"{value}\r\n"})
    assert result.text().startswith("bwsecret_")
    assert value not in result.text() + result.stderr
    assert outside.header("Authorization") == [f"Bearer {value}"] * 2

    failed = cli("run", *flags, "--template", "missing", "--", "true", env={"TOKEN": value})
    failed.expect(125).refusal("missing")
    assert api.items("/v1/secrets") == before


def test_a_secret_does_not_widen_the_request_rules_of_its_host(api, cli, secret):
    reading = {"host": API.upper(), "methods": ["GET"]}
    policy = json.dumps({"egress": {"allow": [reading]}}).encode()
    flags = ["--policy", "-", "--secret", f"TOKEN={secret.store([API, ELSEWHERE]).name}"]
    with api.sandbox(line(cli("create", *flags, stdin=policy))) as sandbox:
        assert sandbox.inspect()["policy"]["egress"]["allow"] == [reading, ELSEWHERE]


def test_a_value_in_the_wrong_place_is_refused_and_not_repeated(cli):
    value = new_value()
    for arguments, naming in [
        (["run", "--secret", f"TOKEN={value}", "true"], "no stored secret"),
        (["run", "--secret", f"{value}@{API}", "true"], "NAME@HOST"),
        (["run", "--secret", f"UNSET@{API}", "true"], "UNSET is not set"),
        (["run", "--secret", f"TOKEN@{API}", "--env", "TOKEN", "true"], "--env"),
        (["run", "--secret", f"TOKEN@{API}", "echo", value], "the value of TOKEN"),
        (["secret", "create", "name", value, "--host", API], "--from-env"),
        (["secret", "create", "name", "--host", API], "empty"),
    ]:
        assert value not in cli(*arguments, env={"TOKEN": value}).refusal(naming).stderr


def test_a_stored_secret_is_attached_rotated_and_revoked(api, cli, outside, secret):
    saved_on_windows = f"\ufeff{secret.value}\r\n".encode()
    assert line(cli("secret", "create", secret.name, "--host", API, stdin=saved_on_windows))
    again = cli("secret", "create", secret.name, "--host", API, stdin=saved_on_windows)
    again.refusal("secret set")
    listed = cli("secret", "ls").text()
    assert secret.name in listed
    assert API in listed
    assert secret.value not in listed

    with api.sandbox(line(cli("create", "--secret", f"TOKEN={secret.name}"))) as sandbox:
        curl(sandbox, f"{bearer()} {URL}/")
        second = new_value()
        cli("secret", "rotate", secret.name, "--from-env", "NEW", env={"NEW": second}).expect(0)
        curl(sandbox, f"{bearer()} {URL}/")
        assert line(cli("secret", "rm", secret.name)) == secret.name
        curl(sandbox, f"{bearer()} {URL}/")
    sent = outside.header("Authorization")
    assert sent[:2] == [f"Bearer {secret.value}", f"Bearer {second}"]
    assert f"Bearer {second}" not in sent[2:]
    cli("secret", "rm", secret.name).expect(1).refusal(secret.name)


def test_a_typed_secret_is_not_shown(api, terminal, secret):
    secret.store()
    screen = terminal(api, "secret", "set", secret.name, "--host", ELSEWHERE, "--method", "GET")
    screen.expect("Value (not shown): ")
    screen.type("typed-by-hand\r")
    assert "typed-by-hand" not in screen.expect(secret.name)
    assert screen.finish() == 0
    stored = api.get(secret.path).json()
    assert (stored["hosts"], stored["methods"], stored["revision"]) == ([ELSEWHERE], ["GET"], 2)


def test_the_prompt_leaves_piped_input_alone_and_ignores_earlier_keys(api, terminal, outside):
    script = f"curl -s http://{ELSEWHERE}/a; curl -s http://{API}/b; curl -s http://{API}/c; cat"
    screen = terminal(api, "run", "--ask", "-c", script, piped="from the pipe")
    screen.type("y\ra\r")
    assert f"{ELSEWHERE}:80" in screen.expect(QUESTION)
    screen.type("yarn\r")
    screen.expect(QUESTION)
    screen.type("n\r")
    assert f"{API}:80" in screen.expect(QUESTION)
    screen.type("a\r")
    assert QUESTION not in screen.expect("from the pipe")
    screen.expect("not approved")
    assert screen.finish() == 0
    assert outside.paths() == ["/b", "/c"]


def test_the_prompt_borrows_the_keyboard_of_a_terminal_session(api, terminal, outside):
    script = f'curl -s http://{API}/a http://{ELSEWHERE}/b; echo ready; read x; echo "got[$x]"'
    screen = terminal(api, "run", "-it", "--ask", "-c", script)
    screen.expect(QUESTION)
    screen.type("x\x7fp\r")
    second = screen.expect(QUESTION).partition("Approval: ")[2].split()[0]
    api.post(f"/v1/approvals/{second}/approve", None).expect(200)
    screen.expect("no longer waiting: approved")
    screen.expect("ready")
    screen.type("mine\r")
    screen.expect("got[mine]")
    assert screen.finish() == 0
    assert outside.paths() == ["/a", "/b"]


def test_the_prompt_asks_about_the_command_itself(api, terminal, scratch):
    file = saved(scratch, '[commands]\ndefault = "ask"')
    for flag, keys, code in [("-it", "y\r", 0), ("-i", "n\r", 126), ("-i", "\x03", 130)]:
        screen = terminal(api, "run", flag, "--policy", file, "--env", "A=b", "--", "true")
        assert "A=b" in screen.expect(QUESTION)
        screen.type(keys)
        assert screen.finish() == code


def test_without_a_terminal_run_prints_the_command_that_approves(cli, outside):
    with cli.spawn("run", "--ask", "--", "curl", "-sS", f"http://{API}/held") as child:
        held, approve = announced(child)
        assert API in held
        assert outside.requests == []
        (pending,) = cli("approval", "ls", "--json").json()
        assert f"connection to {API}:80" in cli("approval", "show", pending["id"][-8:]).text()
        answer = cli(*approve, "--for", "10m", "--json").json()["answer"]
        assert child.wait(tier.PATIENCE) == 0
    assert (answer["lasts"], outside.paths()) == ("period", ["/held"])
    cli(*approve).expect(1).refusal()


def test_exec_tells_of_a_held_command_and_exits_126_for_a_refused_one(cli, governed):
    governed.set_policy(commands={"ask": ["echo *"], "deny": ["rm *"]})
    cli("exec", governed.id, "--", "rm", "x").expect(126).refusal("rm *")

    with cli.spawn("exec", governed.id, "--", "echo", "\x1b[2Jhi") as child:
        held, approve = announced(child)
        assert "\x1b" not in held
        assert r"\u{1b}[2Jhi" in held
        cli("approval", "deny", approve[-1], "--comment", "not today").expect(0)
        assert child.wait(tier.PATIENCE) == 126
        assert b"not today" in child.stderr.read()

    with cli.spawn("exec", governed.id, "--", "echo", "hi") as child:
        cli(*announced(child)[1]).expect(0)
        assert (child.communicate()[0], child.returncode) == (b"hi\n", 0)

    with cli.spawn("exec", governed.id, "--", "echo", "never") as child:
        announced(child)
        child.send_signal(signal.SIGINT)
        assert child.wait(tier.PATIENCE) == 130
    until(lambda: not approvals(governed, state="pending"), "the approval to be withdrawn")


def test_a_failed_run_yields_a_policy_to_enforce_and_a_receipt(cli, outside, scratch):
    flags = ["--learn", "--receipt", "receipt.json", "--secret", f"TOKEN@{API}"]
    script = f"curl -sS http://{ELSEWHERE}/first; exit 7"
    cli("run", *flags, "-c", script, env={"TOKEN": new_value()}).expect(7)
    learned = (scratch / "blastwall-policy.toml").read_text()
    assert ELSEWHERE in learned
    assert "observe" not in learned
    assert "TOKEN" not in learned
    receipt = json.loads((scratch / "receipt.json").read_text())
    assert receipt["ended"]["reason"] == "destroyed"
    assert [command["exit_code"] for command in receipt["commands"]] == [7]
    assert learned.endswith(cli("policy", "suggest", receipt["sandbox_id"]).text())

    script = f"curl -s http://{ELSEWHERE}/second; curl -s http://new.corp.example.com/third"
    enforced = cli("run", "--policy", "blastwall-policy.toml", "-c", script)
    enforced.refusal("--allow new.corp.example.com")
    assert outside.paths() == ["/first", "/second"]


def test_learning_loses_no_file(cli, scratch):
    unrelated = saved(scratch, "[package]\n", "Cargo.toml")
    for flag in ("--learn", "--receipt"):
        cli("run", flag, unrelated, "--", "true").expect(125).refusal("Cargo.toml", "is not a")
        cli("run", flag, "nowhere/out.json", "--", "true").expect(125).refusal("nowhere/out.json")
    cli("run", "--learn", "make", "test").expect(125).refusal("`--`")
    assert unrelated.read_text() == "[package]\n"

    earlier = '{"egress": {"mode": "observe", "deny": ["bad.example.com"]}}'
    file = saved(scratch, earlier, "policy.json")
    cli("run", "--policy", file, "--learn", file, "--", "true").expect(0)
    assert json.loads(file.read_text())["egress"] == {"allow": [], "deny": ["bad.example.com"]}
    assert (scratch / "policy.json.~1~").read_text() == earlier


def test_check_explains_a_file_as_powershell_saves_it(cli, scratch):
    file = scratch / "policy.toml"
    file.write_bytes(RULES.replace("\n", "\r\n").encode("utf-16"))
    for question, code, naming in [
        (["--host", "www.example.com"], 0, "allow"),
        (["--host", ELSEWHERE], 3, ELSEWHERE),
        (["--url", f"{URL}/graphql", "--graphql", "mutation { drop }"], 4, "graphql mutation"),
        (["--", "git", "status", "-s"], 0, "git status *"),
        (["-c", "git status | sh"], 3, "deny"),
    ]:
        assert naming in cli("policy", "check", file, *question).expect(code).stdout.decode()
    assert f"{file}: line 5: egress.allow[2]" in cli("policy", "check", file).expect(0).stderr
    checked = cli("policy", "check", file, "--json").json()
    assert checked["decision"] is None
    assert ("egress.allow[2]", 5) in [(each["field"], each["line"]) for each in checked["warnings"]]


def test_a_mistake_in_a_file_is_named_with_its_line(cli, governed, scratch):
    for text, naming in [
        ("[egress]\n\nallow = [“example.com”]", "curly quotes"),
        ('[egress]\n\nalow = ["example.com"]', "alow"),
        ('{"egress": {"allow": [\n"a.example.com",\n"a..b"]}}', "a..b"),
        ('[commands]\ndeny = [\n""]', "commands.deny[0]"),
        ('[egress]\nallow = [\n"https://example.com/docs"]', "write `example.com`"),
    ]:
        file = saved(scratch, text)
        for command in (["create", "--policy"], ["policy", "set", "never"], ["policy", "check"]):
            cli(*command, file).expect(1).refusal(f"{file}: line 3: ", naming)
    file = saved(scratch, '[secrets]\n\nTOKEN = "missing"')
    cli("policy", "apply", governed.id, file).refusal(f"{file}: line 3: ", "no secret")
    assert "line" not in cli("create", "--policy", file, "--allow", "a..b").refusal("a..b").stderr
    cli("policy", "check", saved(scratch, "")).refusal(str(file), "empty")


def test_stored_policies_go_by_name_and_flags_add_to_them(api, cli, scratch):
    assert line(cli("policy", "set", "cli-test", saved(scratch, RULES))) == "cli-test"
    try:
        assert {"cli-test", "read-only"} <= set(cli("policy", "ls", "-q").text().split())
        stored = cli("policy", "show", "cli-test", "--json").json()
        shown = cli("policy", "show", "cli-test").stdout
        assert (
            cli("policy", "set", "cli-test", "-", "--json", stdin=shown).json()["policy"] == stored
        )
        created = cli("create", "--json", "--policy", "cli-test", "--deny", "b.example.com").json()
        with api.sandbox(created["id"]):
            assert created["policy"]["egress"]["deny"] == [ELSEWHERE, "b.example.com"]
            cli("policy", "check", "--sandbox", created["id"], "--host", "b.example.com").expect(3)
    finally:
        cli("policy", "rm", "cli-test").expect(0)
    cli("run", "--policy-name", "cli-test", "true").expect(125).refusal("cli-test")


def test_a_policy_is_applied_or_proposed_and_a_blocked_request_gets_its_rule(
    cli, governed, scratch
):
    reading = saved(scratch, f'[egress]\nallow = [{{ host = "{API}", methods = ["GET"] }}]')
    assert line(cli("policy", "apply", governed.id, reading)) == governed.id
    delete = ["exec", governed.id, "--", "curl", "-sfX", "DELETE", f"{URL}/v1/x"]
    refused = cli(*delete).refusal(f"blocked: DELETE /v1/x on {API}:443")
    rule = refused.stderr.partition("`allow`: ")[2].strip()
    wider = saved(scratch, f"[egress]\nallow = [{rule}]")

    for answer, code in [(Approval.deny, 1), (Approval.approve, 0)]:
        with cli.spawn(
            "policy", "propose", governed.id, wider, "--wait", "--reason", "tidy"
        ) as child:
            shown = cli("approval", "show", child.stdout.readline().decode()).text()
            assert "tidy" in shown
            assert rule in shown
            answer(Approval(governed))
            assert child.wait(tier.PATIENCE) == code
    cli(*delete).expect(0)


def test_filesystem_flags_hold_for_an_upload_and_for_one_command(cli, governed, scratch):
    (scratch / "source").mkdir()
    saved(scratch / "source", "uploaded\n", "file")
    saved(scratch / "source", "private\n", ".env")
    script = "cat file .env; touch file || echo kept; touch out/x /tmp/x && echo wrote"
    flags = ["--policy", "read-only", "--writable", "out", "--hidden", ".env"]
    for user in "user", "root":
        ran = cli("run", "--dir", "source", "--user", user, *flags, "-c", script)
        assert ran.text().split() == ["uploaded", "kept", "wrote"]

    governed.set_policy()
    governed.run("mkdir -p open private && echo inside > private/key")
    script = "touch open/x && echo wrote; touch x || echo kept; cat private/key || echo hidden"
    flags = ["--writable", "open", "--hidden", "private"]
    assert cli("exec", governed.id, *flags, "-c", script).text().split() == [
        "wrote",
        "kept",
        "hidden",
    ]
    assert line(cli("exec", governed.id, "--", "cat", "private/key")) == "inside"


def test_events_are_followed_to_the_end_and_summed_up_after_it(cli, create):
    sandbox = create()
    with cli.spawn("events", sandbox.id, "-f", "--json") as child:
        assert json.loads(child.stdout.readline())["type"] == "created"
        sandbox.exec("getent hosts nope.example.com # \x1b[2J")
        sandbox.destroy()
        followed = [json.loads(event) for event in child.stdout]
        assert child.wait(tier.PATIENCE) == 0
    assert followed == sandbox.events()[1:]
    assert followed[-1]["type"] == "ended"
    lookups = cli("events", sandbox.id[-8:], "--type", "lookup,paused").text().splitlines()
    assert {tuple(event.split()[1:3]) for event in lookups} == {("lookup", "blocked")}

    receipt = cli("receipt", sandbox.id).text()
    for words in ("destroyed", "exit 2", "lookup of nope.example.com", r"# \u{1b}[2J"):
        assert words in receipt
    assert cli("receipt", sandbox.id, "--json").json() == sandbox.receipt()


def test_a_key_has_its_scopes_until_it_is_revoked(cli):
    made = cli("key", "create", "--scope", "read,Approve", "--json").json()
    as_key = {"env": {"BLASTWALL_API_KEY": made["key"]}}
    listed = cli("key", "ls").text()
    assert "read,approve" in listed
    assert made["key"] not in listed
    cli("approval", "ls", **as_key).expect(0)
    cli("create", **as_key).refusal("sandboxes")
    assert made["key"] not in cli("key", "rm", made["key"]).refusal("key ls").stderr
    assert line(cli("key", "rm", made["id"][-8:])) == made["id"]
    cli("approval", "ls", **as_key).expect(1)
