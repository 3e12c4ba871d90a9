"""Runs one daemon after another on a state directory."""

import contextlib
import functools
import json
import signal
import subprocess

from . import tier
from .api import Api
from .host import GONE, Process, StateDir
from .wait import until


class Daemon:
    def __init__(self, home, host=None, **settings):
        """It runs on `host`, or else in the suite's own network namespace."""
        self._spawn = functools.partial(host.call, subprocess.Popen) if host else subprocess.Popen
        home.mkdir()
        self.home = home
        self.state = StateDir(home / "state")
        self.config = home / "blastwall.toml"
        self.log = home / "daemon.log"
        self.log.touch()
        # The same object serves each daemon in turn, so sandboxes' handles outlive a restart.
        self.api = Api("http://127.0.0.1:0", None)
        self._child = None
        self._settings = {
            "listen": "127.0.0.1:0",
            "state_dir": str(self.state.path),
            "image_dir": str(tier.IMAGE_DIR),
            "vmm": tier.VMM,
            "on_shutdown": "drain",
            "spare_slots": 2,
            "defaults": {"memory_mib": 256},
            "pool": {"base": {"min": 0, "max": 0}},
        }
        self._settings = _merge(self._settings, settings)

    @property
    def process(self):
        return Process(self._child.pid)

    def configure(self, **settings):
        """Writes the configuration file. Tables are merged, and `None` removes a key."""
        merged = _merge(self._settings, settings)
        self.config.write_text("".join(f"{key} = {_toml(merged[key])}\n" for key in merged))

    def launch(self, *flags, env=None, **settings):
        assert self._child is None, "the previous daemon still runs"
        self.configure(**settings)
        (self.state.path / "address").unlink(missing_ok=True)
        with self.log.open("ab") as log:
            self._child = self._spawn(
                [tier.BIN, "serve", "--config", self.config, *flags],
                env=tier.environment(self.home, **env or {}),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        address = self.state.path / "address"
        url = self._until(lambda: address.exists() and address.read_text().strip(), "an address")
        self.api.connect(url, (self.state.path / "admin.key").read_text().strip())
        return self.api

    def start(self, *flags, **options):
        self.launch(*flags, **options)
        return self.wait_until_ready()

    def wait_until_ready(self):
        self._until(lambda: self.api.get("/readyz").status == 200, "the daemon to be ready")
        return self.api

    def stop(self, how=signal.SIGTERM):
        """Signals the API process alone, and returns its exit code once its helper is gone too."""
        helpers = self.process.children()
        self._child.send_signal(how)
        code = self._child.wait(tier.PATIENCE)
        self._child = None
        until(lambda: not any(helper.alive() for helper in helpers), "the helper to exit")
        return code

    def wait_for_exit(self):
        """For one that gives up by itself. Returns its exit code."""
        code, self._child = self._child.wait(tier.PATIENCE), None
        return code

    def kill(self):
        self.stop(signal.SIGKILL)

    def reset(self):
        """Leaves no process and no live sandbox, but keeps the snapshots: they cost a boot."""
        try:
            if self._child and self._child.poll() is None:
                for sandbox in self.api.sandboxes():
                    if sandbox["state"] != "ended":
                        self.api.request("DELETE", f"/v1/sandboxes/{sandbox['id']}")
                assert self.stop() == 0
        finally:
            if self._child:
                with contextlib.suppress(*GONE):
                    self.kill()
            self.state.reclaim()

    def wipe(self):
        try:
            self.reset()
        finally:
            self.state.remove()

    def _until(self, condition, what):
        def check():
            assert self._child.poll() is None, f"the daemon exited with {self._child.returncode}"
            return condition()

        return until(check, what)


def _merge(base, changes):
    merged = dict(base)
    for key, value in changes.items():
        if value is None:
            merged.pop(key, None)
        elif isinstance(value, dict):
            merged[key] = _merge(base.get(key, {}), value)
        else:
            merged[key] = value
    return merged


def _toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {_toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_toml, value)) + "]"
    return json.dumps(value)
