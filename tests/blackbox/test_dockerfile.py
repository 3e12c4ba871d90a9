"""Templates from Dockerfiles.

A build that succeeds costs a boot. So those that are about steps end with one that fails.
"""

import gzip
import os
import secrets
import shutil
import tarfile
from dataclasses import dataclass

import pytest

from harness import registry
from harness.policy import API, ELSEWHERE, URL, new_key
from harness.registry import entry, symlink
from harness.wait import until

STOP = "RUN exit 9\n"


@dataclass
class Build:
    template: dict
    steps: list
    output: str

    def failure(self, reason):
        assert self.template["state"] == "failed", self.steps
        assert self.template["failure"]["reason"] == reason, self.template["failure"]
        return self.template["failure"]["detail"]

    def ready(self):
        assert self.template["state"] == "ready", (self.template["failure"], self.output)
        return self

    def stopped(self):
        assert "RUN exit 9: exit code 9" in self.failure("step_failed"), self.output
        return self

    def cached(self):
        """The line numbers."""
        steps = [step for step in self.steps if step.endswith("(cached)")]
        return sorted(int(step.split()[1].rstrip(":")) for step in steps)


def tar(members):
    return registry.layer(members)[0]


def start(api, dockerfile, files=None, name=None, **fields):
    text = dockerfile if isinstance(dockerfile, bytes) else dockerfile.encode()
    upload = registry.upload(api, tar({"Dockerfile": text} | (files or {})))
    name = name or f"built-{secrets.token_hex(4)}"
    request = {"name": name, "dockerfile": {"upload_id": upload} | fields}
    return api.post("/v1/templates", request).json(202)["id"]


def finish(api, id):
    events = registry.log(api, id)
    assert [box for box in sandboxes(api, id) if box["state"] != "ended"] == []
    steps = [event["text"] for event in events if event["type"] == "step"]
    output = "".join(event["text"] for event in events if event["type"] == "output")
    return Build(events[-1]["template"], steps, output)


def build(api, *arguments, **fields):
    return finish(api, start(api, *arguments, **fields))


def sandboxes(api, id):
    return api.sandboxes(label=f"blastwall.build={id}")


@pytest.fixture
def name(api):
    name = f"built-{secrets.token_hex(4)}"
    yield name
    assert api.request("DELETE", f"/v1/templates/{name}").status in (204, 404)


EVERYTHING = r"""ARG BASE=none
FROM template:${BASE} AS tools
USER root
RUN <<END
#!/usr/bin/python3
import os
os.makedirs("/out/lib")
open("/out/tool", "w").write("made")
os.link("/out/tool", "/out/lib/twin")
os.chown("/out/tool", 2345, 7)
os.chmod("/out/tool", 0o4755)
os.setxattr("/out/tool", "user.note", b"kept")
END

FROM example.invalid/never AS unneeded
RUN false

FROM template:base
USER root
ARG GREETING=default
ENV APP=/srv/app PATH="/opt/bin:$PATH"
LABEL version=1
EXPOSE 80
COPY --from=tools /out /opt/bin
COPY --from=tools /o*/lib/tw?n /opt/renamed
WORKDIR $APP
COPY . .
COPY --chown=user --chmod=600 *.txt texts/
ADD bundle.tgz /bundle
COPY <<NOTE note
$GREETING
NOTE
SHELL ["/bin/bash", "-ec"]
RUN echo "$GREETING from ${BASH_VERSION:+bash}"; \
    sleep 999 & \
    mv /usr/share/git-core /usr/share/moved; rm /usr/share/moved/templates/description; \
    rm /usr/bin/less; rm -r /etc/apt; mkdir /etc/apt; touch /etc/apt/only; \
    install -d -o user /run/app; mkfifo /srv/pipe; \
    echo '# edited' >> /etc/ssl/certs/ca-certificates.crt
RUN ["bash", "-c", "if pgrep sleep; then exit 1; fi"]
USER 2345:users
CMD ["serve"]
ENTRYPOINT ["/bin/echo"]
"""

CONTEXT = {
    ".dockerignore": b"*.key\r\nDockerfile\r\n.dockerignore\r\n*.tgz\r\n!bundle.tgz\r\n",
    "a.txt": entry(b"A", uid=55, mode=0o755),
    "b.txt": b"B",
    "private.key": b"never",
    "src/link": symlink("../a.txt"),
    "bundle.tgz": gzip.compress(tar({"deep/file": entry(b"D", uid=77, mode=0o640)})),
}


@pytest.mark.heavy
def test_every_instruction_leaves_what_it_would_under_docker(api, create, name):
    args = {"BASE": "base", "GREETING": "hello", "STRAY": ""}
    built = build(api, EVERYTHING, CONTEXT, name, args=args).ready()
    assert "hello from bash\n" in built.output
    assert "line 23: EXPOSE 80 (has no effect on a sandbox)" in built.steps
    assert "no ARG declares the argument `STRAY`" in built.steps
    config = built.template["config"]
    assert (config["entrypoint"], config["cmd"]) == (["/bin/echo"], ["serve"])

    box = create(template=name)
    assert box.run("echo $(id -u):$(id -G) $HOME $PWD ${PATH%%:*} ${GREETING-unset}").split() == [
        "2345:100", "/", "/srv/app", "/opt/bin", "unset",
    ]  # fmt: skip
    expected = {
        "/opt/bin/tool": "2345:7 4755 2",
        "/opt/renamed": "2345:7 4755 1",
        "a.txt": "0:0 755 1",
        "texts/a.txt": "1000:1000 600 1",
        "/bundle/deep/file": "77:0 640 1",
        "/srv/pipe": "0:0 644 1",
        "/run/app": "1000:0 755 2",
    }
    found = box.run(["stat", "-c", "%u:%g %a %h", *expected], user="root").splitlines()
    assert dict(zip(expected, found, strict=True)) == expected
    for line, output in {
        "ls -A": "a.txt b.txt bundle.tgz note src texts",
        "cat note src/link texts/b.txt; readlink src/link": "hello AB../a.txt",
        "python -c \"import os; print(os.getxattr('/opt/bin/lib/twin', 'user.note'))\"": "b'kept'",
        "ls /etc/apt": "only",
        "cd /usr/share; ls -d git-core moved/t*/[dh]* /bin/less || :": "moved/templates/hooks",
    }.items():
        assert " ".join(box.run(line, user="root").split()) == output, line

    # The image itself, without what this guest's agent has put on top.
    box.run(r"mount -r /dev/$(grep -oP 'disks=\K\w+' /proc/cmdline) /mnt", user="root")
    assert box.run("find /mnt -name '*blastwall*' -o -path '*lib/docker'", user="root") == ""
    bundle = box.download("/mnt/etc/ssl/certs/ca-certificates.crt").decode()
    added = box.run("cat /usr/local/share/ca-certificates/blastwall-*").split("-----")[2::4]
    assert bundle.endswith("# edited\n")
    assert added
    assert not [body for body in added if body in bundle]


def test_a_step_runs_again_only_if_what_it_depends_on_has_changed(api):
    text = (
        f"FROM template:base\nARG FLAVOUR={secrets.token_hex(8)}\nCOPY lock .\n"
        f"RUN echo installing\nCOPY source .\nRUN cat lock source\n{STOP}"
    )

    def rebuild(source, mtime=1, **fields):
        files = {"lock": entry(b"1", mtime=mtime), "source": source}
        return build(api, text, files, **fields).stopped()

    first = rebuild(b"a")
    assert (first.cached(), first.output) == ([], "installing\n1a")
    touched = rebuild(b"a", mtime=2)
    assert (touched.cached(), touched.output) == ([3, 4, 5, 6], "")
    edited = rebuild(b"b")
    assert (edited.cached(), edited.output) == ([3, 4], "1b")
    assert rebuild(b"a", no_cache=True).output == first.output
    assert not [each for each in api.items("/v1/snapshots") if "blastwall.step" in each["labels"]]


@pytest.mark.heavy
def test_a_step_reaches_only_what_the_policy_allows(api, outside, secret):
    text = (
        f'FROM template:base\nRUN curl -fsS -H "Authorization: $TOKEN" {URL}/{secret.name}\n'
        f"RUN curl -fsS https://{ELSEWHERE}\n"
    )
    closed = build(api, text)
    assert closed.failure("step_failed").startswith("line 2: RUN curl")
    assert f"exit code 6. The build's policy blocked {API}" in closed.failure("step_failed")
    assert outside.requests == []

    policy = {"egress": {"allow": [API]}, "secrets": {"TOKEN": secret.store().name}}
    opened = build(api, text, policy=policy)
    assert opened.failure("step_failed").startswith("line 3:")
    assert f"blocked {ELSEWHERE} (not_allowed)" in opened.steps
    assert outside.header("Authorization") == [secret.value]

    stranger, _ = new_key(api, scopes=["read", "templates", "policy"])
    assert "not granted" in build(stranger, text, policy=policy).failure("refused")
    assert build(api, text).cached() == []

    scopes, ceiling = ["read", "templates", "secrets"], {"egress": {"allow": [ELSEWHERE]}}
    bound, _ = new_key(api, scopes=scopes, policy=ceiling)
    assert build(bound, text, policy=policy).failure("step_failed").startswith("line 2:")


def test_a_fault_is_named_with_its_line_before_any_step_runs(api):
    head = "FROM template:base\nRUN echo ran\n"
    for text, named in [
        (head + "ONBUILD RUN true", "line 3: the instruction `ONBUILD` is not supported"),
        (head + "RUN --mount=type=ssh true", "line 3: RUN --mount is not supported"),
        (head + f"ADD {URL}/file /", "line 3: a URL"),
        (head + "COPY private.key /", "line 3: COPY private.key /: `private.key` is not in"),
        (head.encode("utf-16"), "UTF-16"),
    ]:
        refused = build(api, text, CONTEXT | {".dockerignore": b"*.key"})
        assert named in refused.failure("invalid_dockerfile")
        assert sandboxes(api, refused.template["id"]) == []
    assert "leads outside" in build(api, head, {"../x": b""}).failure("invalid_dockerfile")
    assert "line 1" in build(api, "FROM template:absent").failure("image_not_found")
    unknown = build(api, "FROM template:base\nCOPY --chown=nemo Dockerfile /")
    assert "no user `nemo`" in unknown.failure("step_failed")


def test_output_streams_and_a_cancelled_build_leaves_no_sandbox(api):
    id = start(api, "FROM template:base\nRUN echo $((6 * 7))up; sleep infinity")
    with api.open("GET", f"/v1/templates/{id}/logs") as lines:
        assert any(b"42up" in line for line in lines)
    until(lambda: sandboxes(api, id), "the build's sandbox")
    api.request("POST", f"/v1/templates/{id}/cancel").expect(200)
    finish(api, id).failure("cancelled")


@pytest.mark.heavy
def test_a_sandbox_that_comes_after_its_build_was_cancelled_is_destroyed(api, name):
    # The hook holds up the build's create for longer than a cancel waits. It spares the clone
    # that is tried with the template, which has the default shape's one processor.
    registry.ready(api, name=name, template="base", after_clone="[ $(nproc) = 1 ] || sleep 15")
    boots = api.metric("blastwall_snapshot_builds_total")
    id = start(api, f"FROM template:{name}\nRUN sleep infinity", vcpus=2)
    until(lambda: api.metric("blastwall_snapshot_builds_total") > boots, "the create to begin")
    cancelled = api.request("POST", f"/v1/templates/{id}/cancel").json()
    assert cancelled["failure"]["reason"] == "cancelled"
    until(lambda: [box["state"] for box in sandboxes(api, id)] == ["ended"], "its sandbox to end")


@pytest.mark.heavy
def test_an_image_of_one_static_program_from_the_command_line(api, cli, create, name, scratch):
    context = scratch / "context"
    (context / "big").mkdir(parents=True)
    shutil.copy(shutil.which("busybox"), context)
    os.symlink("/etc/shadow", context / "link")
    (context / "big/skipped").touch()
    with tarfile.open(context / "root.tar", "w") as root:
        member = tarfile.TarInfo("lib")
        member.type, member.linkname = tarfile.SYMTYPE, "app"
        root.addfile(member)
    (context / ".dockerignore").write_text("*")
    (context / "Dockerfile.dockerignore").write_text("big\n*ocker*\n")
    text = (
        'from scratch as app\nadd root.tar /\ncopy . /app\nenv PATH=/app\nrun ["busybox", "true"]\n'
        "user 4242\nfrom app\nrun true\n"
    )
    (context / "Dockerfile").write_text(text, encoding="utf-8-sig", newline="\r\n")

    cli("template", "build", name, context).refusal("line 8", "no /bin/sh")
    assert "(cached)" in cli("template", "build", name, context, "--target", "app").expect(0).stderr

    box = create(template=name)
    assert box.run(["busybox", "ls", "/lib/"]).split() == ["busybox", "link", "modules", "root.tar"]
    assert box.run(["busybox", "readlink", "/app/link"]) == "/etc/shadow\n"
    assert box.run(["busybox", "id"]).startswith("uid=4242 gid=0")
    assert " / overlay " in box.run(["busybox", "cat", "/etc/mtab"])
    assert "no /bin/sh" in box.exec("true")["error"]
    # The kernel has this as a module, and the image has nothing that could load it.
    box.run(["busybox", "ip", "link", "add", "pair", "type", "veth"], user="root")
