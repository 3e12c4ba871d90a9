"""A blocking WebSocket client. Debian 12's library has none, and its API changed in Debian 13."""

import base64
import json
import os
import socket
import struct
from http.client import parse_headers
from urllib.parse import urlsplit

from . import tier
from .api import Answer

TEXT, BINARY, CLOSE, PING, PONG = 1, 2, 8, 9, 10
NORMAL, ERROR = 1000, 1011


class WebSocket:
    """`answer` is the handshake's, which may be a refusal."""

    def __init__(self, port, path, headers, host="127.0.0.1"):
        self._socket = socket.create_connection((host, port), timeout=tier.PATIENCE)
        self._file = self._socket.makefile("rb")
        self.data = bytearray()
        self.events = []
        self.close_code = None
        self.close_reason = None
        headers = {
            "Host": f"{host}:{port}",
            "Connection": "Upgrade",
            "Upgrade": "websocket",
            "Sec-WebSocket-Version": "13",
            "Sec-WebSocket-Key": base64.b64encode(os.urandom(16)).decode(),
        } | headers
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        self._socket.sendall(f"GET {path} HTTP/1.1\r\n{lines}\r\n".encode())
        status = int(self._file.readline().split()[1])
        received = parse_headers(self._file)
        self.answer = Answer(
            status, received, self._file.read(int(received["Content-Length"] or 0))
        )

    def __enter__(self):
        self.answer.expect(101)
        return self

    def __exit__(self, *_):
        self.drop()

    def drop(self):
        """Leaves without a goodbye."""
        self._file.close()
        self._socket.close()

    def refusal(self):
        self.drop()
        return self.answer

    def send(self, message):
        """Bytes go as a binary message, a dict as JSON and a string as it is."""
        if isinstance(message, dict):
            message = json.dumps(message)
        self._send(*((TEXT, message.encode()) if isinstance(message, str) else (BINARY, message)))

    def wait_for(self, data):
        while data not in self.data:
            self._expect_more()

    def wait_for_event(self, kind):
        while not (found := [event for event in self.events if event["type"] == kind]):
            self._expect_more()
        return found[0]

    def finish(self):
        """Reads until the server closes, and gives its code."""
        while self.close_code is None:
            self._read()
        return self.close_code

    def _expect_more(self):
        assert self.close_code is None, (self.close_reason, self.events, self.data[-500:])
        self._read()

    def _send(self, opcode, payload):
        size, mask = len(payload), os.urandom(4)
        if size < 126:
            length = struct.pack("!B", 0x80 | size)
        elif size < 1 << 16:
            length = struct.pack("!BH", 0x80 | 126, size)
        else:
            length = struct.pack("!BQ", 0x80 | 127, size)
        masked = int.from_bytes(payload) ^ int.from_bytes((mask * (size // 4 + 1))[:size])
        self._socket.sendall(bytes([0x80 | opcode]) + length + mask + masked.to_bytes(size))

    def _take(self, count):
        data = self._file.read(count)
        assert len(data) == count, "the connection ended without a close frame"
        return data

    def _read(self):
        first, size = self._take(2)
        assert first & 0x80, "this client does not join fragments"
        if size >= 126:
            size = int.from_bytes(self._take(2 if size == 126 else 8))
        opcode, payload = first & 0x0F, self._take(size)
        if opcode == BINARY:
            self.data += payload
        elif opcode == TEXT:
            self.events.append(json.loads(payload))
        elif opcode == PING:
            self._send(PONG, payload)
        elif opcode == CLOSE:
            self.close_code, self.close_reason = int.from_bytes(payload[:2]), payload[2:].decode()


def connect(api, path, **headers):
    key = {"Authorization": f"Bearer {api.key}"} if api.key else {}
    return WebSocket(api.port, path, key | headers, urlsplit(api.url).hostname)
