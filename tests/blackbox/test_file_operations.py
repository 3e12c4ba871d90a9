"""Describing, listing, making, moving, removing, watching and archiving a guest's files."""

import contextlib
import io
import json
import os
import tarfile
import uuid
from datetime import datetime

import pytest

ODD_NAMES = ["a b+c&d=e#f?%41", "€ 日本", "line\nbreak", "-rf", "$(id);'\"\\", " ", "n" * 255]
NOT_TEXT = b"caf\xe9"


class Files:
    """The file routes, with paths relative to a new directory."""

    def __init__(self, sandbox):
        self.sandbox = sandbox
        self.root = f"/tmp/{uuid.uuid4().hex}"
        self.mkdir("").expect(200)

    def call(self, method, route, name, body=None, **query):
        query["path"] = os.fsencode(self.root) + b"/" + os.fsencode(name)
        return self.sandbox.api.request(method, f"{self.sandbox.path}/{route}", body, query=query)

    def put(self, name, data=b"", **query):
        self.call("PUT", "files", name, data, **query).expect(204)

    def read(self, name):
        return self.call("GET", "files", name).expect(200).body

    def stat(self, name):
        return self.call("GET", "files/stat", name)

    def list(self, name="", **query):
        return self.call("GET", "files/list", name, **query)

    def names(self, name=""):
        return [entry["name"] for entry in self.list(name).json()["items"]]

    def remove(self, name, **query):
        return self.call("DELETE", "files", name, **query)

    def mkdir(self, name, **fields):
        return self._post("mkdir", {"path": f"{self.root}/{name}"} | fields)

    def move(self, old, new):
        return self._post("move", {"from": f"{self.root}/{old}", "to": f"{self.root}/{new}"})

    def run(self, command):
        return self.sandbox.run(command, cwd=self.root)

    @contextlib.contextmanager
    def watch(self, **query):
        route, query = f"{self.sandbox.path}/files/watch", {"path": self.root} | query
        with self.sandbox.api.open("GET", route, query=query) as response:
            assert response.status == 200, response.read()
            events = (event for event in map(json.loads, response) if event["type"] != "keepalive")
            assert next(events) == {"type": "start"}
            yield events

    def _post(self, route, body):
        return self.sandbox.api.post(f"{self.sandbox.path}/files/{route}", body)


@pytest.fixture
def files(box):
    return Files(box)


def changes_until(events, *last):
    seen = []
    while last not in seen:
        event = next(events)
        seen.append((event["type"], event["path"]))
    return seen


def tar_of(*members):
    """Each member is its name, its contents and its other attributes."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for name, data, attributes in members:
            member = tarfile.TarInfo(name)
            for attribute, value in ({"size": len(data)} | attributes).items():
                setattr(member, attribute, value)
            archive.addfile(member, io.BytesIO(data))
    return packed.getvalue()


def test_stat_describes_each_kind_of_entry_and_follows_no_link(files):
    files.put("file", b"12345", mode="4750")
    files.run("touch -d @1000000000 file; ln -s absent link; mkfifo fifo")
    entry = files.stat("file").json()
    assert datetime.fromisoformat(entry.pop("modified_at")).timestamp() == 1_000_000_000
    assert entry == {
        "name": "file",
        "path": f"{files.root}/file",
        "encoded_path": f"{files.root}/file",
        "type": "file",
        "size_bytes": 5,
        "mode": "4750",
        "owner": "user",
        "group": "user",
        "link_target": None,
    }
    link = files.stat("link").json()
    assert (link["type"], link["link_target"]) == ("symlink", "absent")
    assert [files.stat(name).json()["type"] for name in ("", "fifo")] == ["directory", "other"]


@pytest.mark.parametrize("name", ODD_NAMES, ids=range(len(ODD_NAMES)))
def test_an_odd_name_survives_every_operation(files, name):
    with files.watch() as events:
        assert files.mkdir(name).json()["name"] == name
        assert next(events) == {"type": "created", "path": name}
    files.put("plain", b"odd")
    moved = files.move("plain", f"{name}/{name}").json()
    assert moved["path"] == f"{files.root}/{name}/{name}"
    assert files.list(name).json()["items"] == [moved] == [files.stat(f"{name}/{name}").json()]
    box = files.sandbox
    assert box.api.get(f"{box.path}/files?path={moved['encoded_path']}").body == b"odd"
    files.remove(f"{name}/{name}").expect(204)
    files.remove(name).expect(204)
    assert files.names() == []


def test_a_name_that_is_not_text_is_reached_by_its_encoded_path(api, box, files):
    files.put(NOT_TEXT, b"bytes")
    assert files.run(r"cat $'caf\xe9'") == "bytes"
    (entry,) = files.list().json()["items"]
    assert entry["name"] == "caf\ufffd"
    api.request("DELETE", f"{box.path}/files?path={entry['encoded_path']}").expect(204)
    assert files.names() == []


def test_pages_give_each_entry_once_in_byte_order_while_the_directory_changes(files):
    files.run(r"touch {100..122} $'\xe9'{a,b,c} .hidden")
    page = files.list(limit=5).json()
    entries = page["items"]
    files.remove(entries[-1]["name"]).expect(204)
    while page["next_cursor"]:
        assert len(page["items"]) == 5
        page = files.list(limit=5, cursor=page["next_cursor"]).json()
        entries += page["items"]
    expected = [".hidden", *map(str, range(100, 123)), "\ufffda", "\ufffdb", "\ufffdc"]
    assert [entry["name"] for entry in entries] == expected
    assert files.list(limit=len(expected) - 1).json()["next_cursor"] is None


def test_mkdir_makes_parents_and_can_be_repeated(files):
    made = files.mkdir("a/b", mode="1777").json()
    assert (made["type"], made["mode"], made["owner"]) == ("directory", "1777", "user")
    assert files.stat("a").json()["mode"] == "0755"
    assert files.mkdir("a/b").json() == made
    files.put("file")
    files.mkdir("file").problem(409, "already_exists", naming="file")
    files.mkdir("file/below").problem(409, "not_a_directory", naming="file")


def test_a_move_keeps_modes_and_links_also_to_another_filesystem(api, box, files):
    files.put("tree/script", b"new", mode="0711")
    files.run("ln -s script tree/link")
    away = f"/dev/shm/{uuid.uuid4().hex}"
    for old, new in [(f"{files.root}/tree", away), (away, f"{files.root}/made/tree")]:
        assert api.post(f"{box.path}/files/move", {"from": old, "to": new}).json()["path"] == new
        api.get(f"{box.path}/files/stat", path=old).problem(404, "file_not_found")
    link, script = files.list("made/tree").json()["items"]
    assert (link["link_target"], script["mode"]) == ("script", "0711")

    files.put("old", b"old")
    files.move("made/tree/script", "old").expect(200)
    assert files.read("old") == b"new"


def test_a_move_that_cannot_be_done_loses_nothing(files):
    for name in ("a/kept", "b/kept"):
        files.put(name)
    files.move("absent", "c").problem(404, "file_not_found", naming="absent")
    files.move("a", "b").problem(409, "directory_not_empty")
    files.move("a/kept", "b").problem(409, "is_a_directory")
    files.move("a", "a/inside").problem(422, "invalid_request")
    assert (files.names(), files.names("a"), files.names("b")) == (["a", "b"], ["kept"], ["kept"])


def test_removing_follows_no_link_and_needs_recursive_for_a_tree(files):
    files.put("kept/file")
    files.put("tree/deep/file")
    files.run("ln -s kept link; ln -s ../kept tree/link")
    files.remove("tree").problem(409, "directory_not_empty", naming="tree")
    for name in ("tree", "link"):
        files.remove(name, recursive="true").expect(204)
    assert (files.names(), files.names("kept")) == (["kept"], ["file"])
    files.remove("tree").problem(404, "file_not_found", naming="tree")


def test_the_named_users_rights_apply(files):
    assert files.mkdir("private", mode="0700", user="root").json()["owner"] == "root"
    files.put("private/file", user="root")
    for answer in [
        files.stat("private/file"),
        files.list("private"),
        files.mkdir("private/more"),
        files.move("private/file", "taken"),
        files.remove("private/file"),
        files.call("GET", "files/watch", "private"),
        files.call("PUT", "archive", "private", tar_of(("more", b"", {}))),
    ]:
        answer.problem(403, "permission_denied", naming="private")
    files.list("private", user="nobody-at-all").problem(422, "unknown_user")
    files.remove("private", user="root", recursive="true").expect(204)


def test_an_archive_keeps_names_modes_and_links_both_ways(files):
    members = [
        ("empty", b"", {"type": tarfile.DIRTYPE, "mode": 0o700}),
        ("bin/tool", b"#!/bin/sh\n", {"mode": 0o751, "mtime": 1_000_000_000}),
        ("link", b"", {"type": tarfile.SYMTYPE, "linkname": "/etc/passwd", "mode": 0o777}),
        *((name, b"odd", {"mode": 0o600}) for name in [*ODD_NAMES, os.fsdecode(NOT_TEXT)]),
    ]
    hard = ("hard", b"", {"type": tarfile.LNKTYPE, "linkname": "bin/tool"})
    files.call("PUT", "archive", "made/here", tar_of(*members, hard)).expect(204)
    assert files.run("stat -c '%h %a %U' made/here/hard; rm made/here/hard") == "2 751 user\n"

    packed = files.call("GET", "archive", "made/here").expect(200)
    assert packed.headers["Content-Security-Policy"] == "sandbox"
    with tarfile.open(fileobj=io.BytesIO(packed.body)) as archive:
        assert set(archive.getnames()) - {"."} == {"bin", *(name for name, _, _ in members)}
        for name, data, attributes in members:
            member = archive.getmember(name)
            assert {key: getattr(member, key) for key in attributes} == attributes
            assert (archive.extractfile(member).read() if member.isfile() else b"") == data


def test_a_bad_archive_is_refused_and_writes_nothing_outside_its_directory(files):
    link = ("up", b"", {"type": tarfile.SYMTYPE, "linkname": ".."})
    for archive in [
        b"not an archive" * 100,
        tar_of(("cut", b"x" * 5000, {}))[:2000],
        tar_of(("../escaped", b"x", {})),
        tar_of(link, ("up/escaped", b"x", {})),
    ]:
        files.call("PUT", "archive", "target", archive).problem(422, "invalid_request")
    assert (files.names(), files.names("target")) == (["target"], ["up"])


def test_a_recursive_watch_follows_old_and_new_directories(files):
    files.mkdir("old").expect(200)
    with files.watch(recursive="true") as deep, files.watch() as shallow:
        files.run("mkdir -p new/deep; : > new/deep/file")
        changes_until(deep, "created", "new/deep/file")
        files.run(
            "echo x > new/deep/file; chmod 600 new/deep/file; mv new/deep/file old; rm old/file"
        )
        assert changes_until(deep, "removed", "old/file")[-5:] == [
            ("modified", "new/deep/file"),
            ("attributes", "new/deep/file"),
            ("moved_from", "new/deep/file"),
            ("moved_to", "old/file"),
            ("removed", "old/file"),
        ]
        files.put("last", b"x")
        expected = [
            ("created", "new"),
            *((kind, "last") for kind in ("created", "attributes", "modified")),
        ]
        assert changes_until(shallow, "modified", "last") == expected


def test_a_watch_says_why_it_ended(create):
    sandbox = create()
    removed, destroyed = Files(sandbox), Files(sandbox)
    with removed.watch() as first, destroyed.watch() as second:
        removed.remove("").expect(204)
        (end,) = first
        assert (end["type"], "removed" in end["reason"]) == ("end", True)
        sandbox.destroy()
        assert [event["type"] for event in second] == ["end"]
    destroyed.list().problem(409, "sandbox_ended")


def test_bad_file_requests_name_the_cause(api, box, files):
    files.put("file")
    routes = [("GET", f"files/{route}") for route in ("stat", "list", "watch")]
    for method, route in [*routes, ("DELETE", "files"), ("GET", "archive"), ("PUT", "archive")]:
        for named, query in [
            ("path", {}),
            ("path", {"path": ""}),
            ("NUL", {"path": "a\0b"}),
            ("4095", {"path": "a/" * 2048}),
            ("path", {"path": ["a", "b"]}),
            ("depth", {"path": files.root, "depth": 1}),
        ]:
            api.request(method, f"{box.path}/{route}", query=query).problem(422, naming=named)
        if method != "PUT":
            files.call(method, route, "absent").problem(404, "file_not_found", naming="absent")
    for named, answer in [
        ("limit", files.list(limit=1001)),
        ("cursor", files.list(cursor="next")),
        ("recursive", files.remove("", recursive="yes")),
        ("mode", files.mkdir("new", mode="rwx")),
        ("mode", files.mkdir("new", mode=493)),
        ("mode", files.call("PUT", "files", "new", b"x", mode="10000")),
        ("path", api.post(f"{box.path}/files/mkdir", {})),
        ("`to`", api.post(f"{box.path}/files/move", {"from": files.root, "to": ""})),
        ("`from`", api.post(f"{box.path}/files/move", {"from": "", "to": "a"})),
        ("too long", files.mkdir("n" * 256)),
    ]:
        answer.problem(422, "invalid_request", naming=named)
    for route in ("files/list", "files/watch"):
        files.call("GET", route, "file").problem(409, "not_a_directory", naming="file")
    assert files.names() == ["file"]
