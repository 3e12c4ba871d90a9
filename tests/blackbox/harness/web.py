"""What each web server outside does. It records a request as soon as it has read the head.

| Path | Answer |
|---|---|
| `/project.git/`, `/simple/`, `/npm/`, `/apt/` | The published files |
| `/git/` | `git http-backend`. A push needs some `Authorization` |
| `/echo` | `Authorization`, in `X-Echo` and in the body; `?gzip` and `?bytewise` change its form |
| `/events` | One server-sent event, and another once the test sets `proceed` |
| `/redirect?URL` | A 307 to that URL |
| `/socket` | A WebSocket that sends one short message back |
| One in `answers` | That JSON |
| Any other | The request's body, or without one the server's address |
"""

import base64
import gzip
import hashlib
import http.client
import http.server
import io
import json
import ssl
import subprocess
from dataclasses import dataclass, field

from . import tier

PUBLISHED = ("/project.git/", "/simple/", "/npm/", "/apt/")
_WEBSOCKET_GUID = "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"


@dataclass
class Request:
    address: str
    port: int
    host: str
    path: str
    method: str
    headers: http.client.HTTPMessage
    tls: bool
    # Grows as it arrives.
    body: bytearray = field(default_factory=bytearray, repr=False)


class Web(http.server.SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def __init__(self, request, client_address, server):
        super().__init__(request, client_address, server, directory=server.outside.files)

    def do_GET(self):
        tls = isinstance(self.connection, ssl.SSLSocket)
        head = (self.headers["Host"], self.path, self.command, self.headers)
        request = Request(*self.server.server_address, *head, tls)
        self.server.outside.requests.append(request)
        self._read_body(request.body)

        path, _, query = self.path.partition("?")
        if path.startswith(PUBLISHED) and self.command == "GET":
            super().do_GET()
        elif path.startswith("/git/"):
            self._git(path, query, request.body)
        elif path == "/echo":
            self._echo(query)
        elif path == "/events":
            self._chunks(self._events(), {"Content-Type": "text/event-stream"})
        elif path == "/redirect":
            self._reply(b"", {"Location": query}, 307)
        elif path == "/socket":
            self._websocket()
        elif answer := self.server.outside.answers.get(path):
            self._reply(json.dumps(answer).encode(), {"Content-Type": "application/json"})
        else:
            self._reply(request.body or request.address.encode())

    do_POST = do_PUT = do_PATCH = do_DELETE = do_OPTIONS = do_TRACE = do_CONNECT = do_GET

    def log_message(self, *_):
        pass

    def _read_body(self, body):
        def read(size):
            while size:
                if not (data := self.rfile.read1(size)):
                    raise ConnectionResetError("the body was cut short")
                body.extend(data)
                size -= len(data)

        if self.headers["Transfer-Encoding"] != "chunked":
            read(int(self.headers["Content-Length"] or 0))
            return
        while size := int(self.rfile.readline() or b"0", 16):
            read(size)
            self.rfile.readline()
        self.rfile.readline()

    def _head(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def _reply(self, body, headers=None, status=200):
        self._head(status, {"Content-Length": len(body)} | (headers or {}))
        self.wfile.write(body)

    def _chunks(self, chunks, headers):
        self._head(200, {"Transfer-Encoding": "chunked"} | headers)
        for chunk in chunks:
            self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
        self.wfile.write(b"0\r\n\r\n")

    def _events(self):
        proceed = self.server.outside.proceed
        yield b"data: first\n\n"
        if proceed.wait(2 * tier.PATIENCE):
            yield b"data: second\n\n"

    def _echo(self, form):
        headers = {"X-Echo": self.headers["Authorization"]}
        body = f"you sent {self.headers['Authorization']}.".encode()
        if form == "gzip":
            self._reply(gzip.compress(body), headers | {"Content-Encoding": "gzip"})
        elif form == "bytewise":
            self._chunks((bytes([byte]) for byte in body), headers)
        else:
            self._reply(body, headers)

    def _websocket(self):
        proof = hashlib.sha1((self.headers["Sec-WebSocket-Key"] + _WEBSOCKET_GUID).encode())
        accept = {"Sec-WebSocket-Accept": base64.b64encode(proof.digest()).decode()}
        self._head(101, {"Connection": "Upgrade", "Upgrade": "websocket"} | accept)
        self.close_connection = True
        if head := self.rfile.read(6):
            masked = self.rfile.read(head[1] & 0x7F)
            message = bytes(byte ^ head[2 + at % 4] for at, byte in enumerate(masked))
            self.wfile.write(bytes([head[0], len(message)]) + message)

    def _git(self, path, query, body):
        if "git-receive-pack" in self.path and not self.headers["Authorization"]:
            self._reply(b"", {"WWW-Authenticate": 'Basic realm="git"'}, 401)
            return
        environment = tier.environment(
            self.server.outside.files,
            GIT_CONFIG_NOSYSTEM=1,
            GIT_PROJECT_ROOT=self.directory,
            GIT_HTTP_EXPORT_ALL=1,
            GIT_PROTOCOL=self.headers.get("Git-Protocol", ""),
            REMOTE_USER="test",
            REQUEST_METHOD=self.command,
            PATH_INFO=path,
            QUERY_STRING=query,
            CONTENT_TYPE=self.headers.get("Content-Type", ""),
            CONTENT_LENGTH=len(body),
            HTTP_CONTENT_ENCODING=self.headers.get("Content-Encoding", ""),
        )
        backend = subprocess.run(
            ["git", "http-backend"], input=body, env=environment, capture_output=True
        )
        output = io.BytesIO(backend.stdout)
        headers = dict(http.client.parse_headers(output))
        status = int(headers.pop("Status", "200").split()[0])
        self._reply(output.read(), headers, status)
