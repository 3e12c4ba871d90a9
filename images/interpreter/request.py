"""Reads what a client sends, and names what is wrong with it."""

import base64
import json
import os
from http import HTTPStatus
from pathlib import Path

ENV_HEADER = "Blastwall-Env"
PYTHON = ("python", "python3", "py")

Variables = dict[str, str]


class Refusal(Exception):
    def __init__(self, message: str, status: HTTPStatus = HTTPStatus.BAD_REQUEST) -> None:
        super().__init__(message)
        self.status = status


class Body:
    """A JSON object, in which a null is as good as an absent field."""

    def __init__(self, data: bytes) -> None:
        try:
            fields = json.loads(data or b"{}")
        except (ValueError, RecursionError) as error:
            raise Refusal(f"the body is not JSON: {error}") from None
        if not isinstance(fields, dict):
            raise Refusal("the body must be a JSON object")
        self._fields: dict[str, object] = fields

    def text(self, name: str) -> str | None:
        value = self._fields.get(name)
        if value is not None and not isinstance(value, str):
            raise Refusal(f"`{name}` must be a string")
        return value

    def variables(self, name: str) -> Variables:
        value = self._fields.get(name)
        return {} if value is None else _variables(name, value)

    def check_language(self) -> None:
        language = self.text("language")
        if language and language.strip().lower() not in PYTHON:
            raise Refusal(
                f"the language {language[:100]!r} is not supported: this interpreter runs only"
                " Python. Run other programs as commands, or in a cell that starts with %%bash"
            )

    def directory(self) -> Path:
        path = Path.home() / os.path.expanduser((self.text("cwd") or ".").replace("\0", "\\0"))
        if not (os.path.isdir(path) and os.access(path, os.X_OK)):
            raise Refusal(f"`cwd`: {path} is not a directory that the user can enter")
        return path


def sandbox_variables(header: str | None) -> Variables | None:
    """None for a request that does not say what they are."""
    if header is None:
        return None
    try:
        return _variables(ENV_HEADER, json.loads(base64.b64decode(header, validate=True)))
    except (ValueError, RecursionError):
        raise Refusal(f"`{ENV_HEADER}` must be base64 of a JSON object") from None


def _variables(field: str, given: object) -> Variables:
    if not isinstance(given, dict):
        raise Refusal(f"`{field}` must be an object")
    for name, value in given.items():
        if not name or "=" in name or not _fits_environment(name):
            raise Refusal(f"`{field}`: {name[:100]!r} is not a variable's name")
        if not isinstance(value, str) or not _fits_environment(value):
            raise Refusal(f"`{field}`: the value of {name[:100]!r} must be text without NUL")
    return given


def _fits_environment(text: str) -> bool:
    try:
        return b"\0" not in text.encode()
    except UnicodeEncodeError:
        return False
