"""`run --dir`: what a working tree takes into a sandbox, and how its changes come back."""

import os
import re
import signal
import subprocess
from pathlib import Path

import pytest

from harness import tier
from harness.cli import Result
from test_cli import only_sandbox

LOOK = "git status --porcelain --branch; git log --format='%H %an %s'"


def sh(directory, script):
    options = {"cwd": directory, "env": tier.environment(directory.parent), "check": True}
    return subprocess.run(["sh", "-ec", script], stdout=subprocess.PIPE, **options).stdout.decode()


def contents(top):
    """Of each file and link outside `.git`."""

    def content(path):
        if path.is_symlink():
            return os.readlink(path)
        return path.read_bytes(), bool(path.stat().st_mode & 0o100)

    paths = (path for path in top.rglob("*") if path.is_symlink() or path.is_file())
    return {str(p.relative_to(top)): content(p) for p in paths if ".git" not in p.parts}


def kept_patch(result):
    return Path(re.search(r"the patch is kept as (\S+);", result.stderr)[1])


@pytest.fixture
def repo(scratch):
    path = scratch / "repo"
    path.mkdir()
    (scratch / ".gitconfig").write_text("[user]\nname = Ada\nemail = ada@example.com\n")
    script = r"""
        git init -q -b trunk; mkdir src; seq 9 > src/numbers; echo 1 > one; echo 2 > two
        echo gone > gone; printf '*.log\n/build/\n' > .gitignore; touch -r one two
        git add .; git commit -qm first
    """
    sh(path, script)
    return path


def test_a_repository_goes_in_without_secrets_and_every_kind_of_change_comes_back(
    cli, repo, scratch
):
    prepare = r"""
        git remote add origin https://me:TOKEN@git.example.com/app; echo TOKEN > local.log
        echo '*.txt text eol=lf' > .gitattributes; printf 'a\r\nb\r\n' > dos.txt
        echo t > tracked.log; git add -f tracked.log; echo 10 >> src/numbers; rm gone
        git init -q inner; echo i > inner/i; git -C inner add i; git -C inner commit -qm inner
    """
    sh(repo, prepare)
    edit = r"""
        mv one two; chmod +x src/numbers; printf 'c\r\n' >> dos.txt; echo u >> tracked.log
        mkdir -p new/deep; printf '\0\377' > new/deep/binary; ln new/deep/binary new/hard
        ln -s ../two new/link; echo odd > "$(printf ':a "b\n\377')"; echo j > inner/j.log
        echo cache/ > new/.gitignore
    """
    sh(scratch, f"cp -a repo expected; cp -a repo patched; cd expected; {edit}")
    seen, before = sh(repo, LOOK), sh(repo, "find .git -type f -exec cksum {} +")
    agent = f"""set -e; {LOOK}; grep -r TOKEN . || true; {edit}
        git add -A 2> /dev/null; git commit -qm agent; git log -1 --format=%an
        mkdir build new/cache; truncate -s 5G build/big new/cache/big; touch new.log
        echo evil > .git/hooks/pre-commit; git config core.fsmonitor evil; exit 3
    """
    result = cli("run", "--dir", repo, "--diff", "out.patch", "--apply", "-c", agent).expect(3)
    assert result.stdout.decode() == seen + "Ada\n"
    assert contents(repo) == contents(scratch / "expected")
    assert sh(repo, "find .git -type f -exec cksum {} +") == before
    sh(
        scratch / "patched",
        "rm .gitattributes; git apply ../out.patch; cp ../repo/.gitattributes .",
    )
    assert contents(scratch / "patched") == contents(repo)


@pytest.mark.heavy
def test_a_plain_directory_comes_back_after_a_timeout_whatever_the_rules_and_user(cli, scratch):
    sh(scratch, "mkdir plain; echo old > plain/file; echo private > plain/private")
    policy = '[commands]\ndefault = "deny"\nallow = ["tee *"]\n[filesystem]\nwritable = ["."]\n'
    (scratch / "policy.toml").write_text(policy + 'hidden = ["private", "absent"]\n')
    flags = ["--policy", "policy.toml", "--user", "root", "--timeout", tier.scaled(5, lab=20)]
    command = ["tee", "file", "private"]
    with cli.spawn("run", "--dir", "plain", "--apply", *flags, "--", *command) as child:
        child.stdin.write(b"new\n")
        child.stdin.flush()
        assert child.wait(tier.PATIENCE) == 124, child.stderr.read()
    assert contents(scratch / "plain") == {
        "file": (b"new\n", False),
        "private": (b"private\n", False),
    }
    assert list(scratch.rglob("*.patch")) == []


def test_ctrl_c_brings_back_the_work_and_merges_it_with_the_users(cli, repo):
    agent = "trap '' INT; sed -i s/9/nine/ src/numbers; echo ready; sleep 9999"
    with cli.spawn("run", "--dir", repo, "--apply", "-c", agent) as child:
        assert child.stdout.readline() == b"ready\n"
        sh(repo, "sed -i s/1/one/ src/numbers; echo mine > one")
        child.send_signal(signal.SIGINT)
        assert child.wait(tier.PATIENCE) == 130, child.stderr.read()
    assert sh(repo, "echo $(cat src/numbers one)") == "one 2 3 4 5 6 7 8 nine mine\n"


def test_a_conflict_changes_nothing_and_keeps_the_patch(cli, repo):
    agent = "echo theirs | tee one > two; echo ready; read go"
    with cli.spawn("run", "--dir", repo, "--apply", "-c", agent) as child:
        assert child.stdout.readline() == b"ready\n"
        (repo / "two").write_text("mine\n")
        before = contents(repo)
        stdout, stderr = child.communicate(b"\n", timeout=tier.PATIENCE)
    result = Result(child.returncode, stdout, stderr.decode())
    result.expect(125).refusal("conflict: two")
    assert contents(repo) == before
    script = f"git checkout -q two; git apply {kept_patch(result)}; cat one two"
    assert sh(repo, script) == "theirs\ntheirs\n"


@pytest.mark.heavy
def test_without_a_terminal_sensitive_files_are_refused_unless_a_flag_accepts_them(cli, repo):
    agent = r"""mv one .envrc; mkdir -p .vscode .GIT/hooks; touch .GIT/hooks/x
        touch "$(printf '.vscode/\033[2J')"; ln -s /etc/passwd out"""
    before = contents(repo)
    result = cli("run", "--dir", repo, "--apply", "-c", agent).expect(125)
    result.refusal("sensitive: .envrc", "sensitive: out", r"\u{1b}[2J", "--accept-sensitive")
    assert "\x1b" not in result.stderr
    assert contents(repo) == before
    assert b"b/.envrc" in kept_patch(result).read_bytes()

    cli("run", "--dir", repo, "--apply", "--accept-sensitive", "-c", agent).expect(0)
    assert set(contents(repo)) ^ set(before) == {"one", ".envrc", ".vscode/\x1b[2J", "out"}


def test_on_a_terminal_sensitive_files_are_applied_once_confirmed(api, repo, terminal):
    agent = 'echo ready; read word; echo "$word" > .envrc'
    user = terminal(api, "run", "-it", "--dir", repo, "--apply", "-c", agent)
    user.expect("ready")
    user.type("typed\r")
    assert ".envrc" in user.expect("Apply all the changes? [y/n] ")
    assert not (repo / ".envrc").exists()
    user.type("y\r")
    assert user.finish() == 0
    assert (repo / ".envrc").read_text() == "typed\n"


@pytest.mark.heavy
def test_changes_that_cannot_come_back_keep_their_sandbox(api, cli, repo):
    agent = "echo work > one; truncate -s 1G huge"
    result = cli("run", "--dir", repo, "--apply", "--label", "tree=kept", "-c", agent)
    with only_sandbox(api, "tree=kept") as sandbox:
        result.expect(125).refusal(
            "huge", "256 MiB", f"blastwall cp {sandbox.id}:/home/user/project"
        )
        assert sandbox.inspect()["state"] == "paused"
        assert sandbox.download("project/one") == b"work\n"
    assert sh(repo, "git status --porcelain") == ""


def test_what_would_fail_later_is_refused_before_a_sandbox_is_made(api, cli, repo, scratch):
    def refusal(*flags, **options):
        return cli("run", "--label", "tree=never", *flags, "--", "true", **options).expect(125)

    refusal("--dir", repo, "--diff", repo / "one").refusal("is not a patch")
    assert (repo / "one").read_text() == "1\n"
    refusal("--dir", repo, "--diff", "missing/out.patch").refusal("cannot write")
    refusal("--apply").refusal("--dir")
    refusal("--dir", repo / ".git").refusal("not a working tree")
    (scratch / "plain").mkdir()
    for flags in (["--dir", repo], ["--dir", "plain", "--apply"]):
        refusal(*flags, env={"PATH": scratch}).refusal("git is not installed")
    assert api.sandboxes(label="tree=never") == []
