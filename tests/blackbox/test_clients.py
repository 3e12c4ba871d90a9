"""Real programs work through terminated TLS, and are told nothing about certificates."""

import base64

import pytest

from harness import content, programs, tier
from harness.policy import basic, holds

PACKAGES = "packages.corp.example.com"
GIT = "git.corp.example.com"


@pytest.fixture
def downloader(governed):
    """Its one rule is "these indexes, downloads only"."""
    governed.set_policy(egress={"allow": [{"host": "@mirrors", "methods": ["GET", "HEAD"]}]})
    return governed


def assert_downloaded_through_the_proxy(sandbox, outside, path):
    assert [request.tls for request in outside.requests if request.path == path] == [True]
    # The proxy can know the path only if it ended the TLS.
    assert any(holds(event, path=path, outcome="allowed") for event in sandbox.events("request"))


@pytest.mark.heavy
def test_pip_installs(downloader, outside):
    downloader.run(["pip", "install", "-i", f"https://{PACKAGES}/simple/", "greeting"])
    assert downloader.run("python3 -c 'import greeting as g; print(g.TEXT)'") == "from the index\n"
    wheel = "/simple/greeting/greeting-1.0-py3-none-any.whl"
    assert_downloaded_through_the_proxy(downloader, outside, wheel)


@pytest.mark.heavy
def test_apt_installs(downloader, outside):
    content.publish_deb(outside.files)
    # The repository is not signed, which has nothing to do with TLS.
    source = f"deb [trusted=yes] https://{PACKAGES}/apt ./"
    downloader.run(f"echo '{source}' > /etc/apt/sources.list", user="root")
    downloader.run("sudo apt-get update --error-on=any && sudo apt-get install -y greeting")
    assert downloader.download("/usr/share/greeting") == b"from the archive\n"
    assert_downloaded_through_the_proxy(downloader, outside, "/apt/greeting.deb")


@pytest.mark.heavy
@pytest.mark.timeout(4 * tier.PATIENCE)
def test_npm_installs(downloader, outside):
    registry = f"https://{PACKAGES}/npm/"
    content.publish_npm_package(outside.files, registry)
    programs.install_node(downloader)
    flags = f"--registry {registry} --no-audit --no-update-notifier"
    downloader.run(f"mkdir site && cd site && npm install {flags} greeting")
    assert downloader.download("site/node_modules/greeting/index.js") == b"// from the registry\n"
    assert_downloaded_through_the_proxy(downloader, outside, "/npm/greeting-1.0.0.tgz")


def test_debians_java_packages_find_what_they_need(governed):
    """Java itself is too slow to install under emulation."""
    # `ca-certificates-java` fills Java's trust store from these links alone.
    links = "find /etc/ssl/certs -name '*.pem' -lname '/usr/local/share/ca-certificates/*'"
    pieces = governed.run(f"{links} -exec cat {{}} +").split("-----BEGIN CERTIFICATE-----")[1:]
    assert any(b"Blastwall CA" in base64.b64decode(x.partition("-----")[0]) for x in pieces)
    # The runtime's installation fails if it cannot link its manual pages.
    governed.run("test -d /usr/share/man/man1")


@pytest.mark.heavy
def test_git_clones_and_pushes_with_a_secret_to_the_allowed_branches(governed, outside, secret):
    repository = content.Repository(outside.files, "work.git")
    rule = {"host": GIT, "paths": ["/git/work.git/**"], "git_push": {"branches": ["agent/*"]}}
    governed.set_policy(egress={"allow": [rule]}, secrets={"TOKEN": secret.store([GIT]).name})
    before = repository.references()
    # Past 1 MiB, git first sends a request with no command in it, and then streams the pack.
    head = governed.run(
        f"""set -e
        git clone -q https://agent:$TOKEN@{GIT}/git/work.git; cd work
        git config user.name Agent; git config user.email agent@example.com
        git commit -qm Small --allow-empty; git push -q origin HEAD:refs/heads/agent/small
        head -c 1100K /dev/urandom > large; git -c core.compression=0 add large
        git commit -qm Large; git -c core.compression=0 push -q origin HEAD:refs/heads/agent/large
        git rev-parse HEAD~ HEAD
        """
    ).split()
    after = before | {"refs/heads/agent/small": head[0], "refs/heads/agent/large": head[1]}
    assert repository.references() == after
    assert set(outside.header("Authorization")) - {None} == {
        f"Basic {basic(f'agent:{secret.value}')}"
    }

    for refs in ("HEAD:main", "HEAD:refs/heads/agent/both HEAD:refs/tags/v1"):
        outside.reset()
        result = governed.exec(f"git push origin {refs}", cwd="work")
        assert result["exit_code"] != 0
        assert "403" in result["stderr"]
        assert not any(b"refs/" in request.body for request in outside.requests)
    assert repository.references() == after
