"""Runs in a guest: an HTTP and WebSocket server on 8000, and two raw TCP servers."""

import base64
import hashlib
import json
import socket
import socketserver
import struct
import threading
from urllib.parse import parse_qsl

WEBSOCKET_GUID = "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"


class Web(socketserver.StreamRequestHandler):
    """Describes the request. Under `/answer`, the query gives the answer's status and headers."""

    def handle(self):
        method, target, _ = self.rfile.readline().decode().split()
        lines = iter(self.rfile.readline, b"\r\n")
        pairs = [line.decode().strip().split(":", 1) for line in lines]
        headers = {name.lower(): value.strip() for name, value in pairs}
        seen = {"method": method, "target": target, "headers": headers}
        path, _, query = target.partition("?")
        if headers.get("upgrade") == "websocket":
            self.websocket(seen)
        elif path == "/not-http":
            self.wfile.write(b"hello\r\n\r\n")
        elif path == "/endless":
            self.head(200, [])
            self.wfile.write(b"first\n")
            self.rfile.read()
        else:
            body = self.body(headers)
            if path != "/echo":
                body = json.dumps(seen | {"body": body.decode()}).encode()
            asked = parse_qsl(query) if path.startswith("/answer") else []
            self.head(dict(asked).get("status", 200), [*asked, ("Content-Length", len(body))])
            self.wfile.write(b"" if method == "HEAD" else body)

    def body(self, headers):
        if "transfer-encoding" not in headers:
            return self.rfile.read(int(headers.get("content-length", 0)))
        body = b""
        while chunk := self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2]:
            body += chunk
        return body

    def head(self, status, headers):
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers)
        self.wfile.write(f"HTTP/1.1 {status} Answer\r\n{lines}\r\n".encode())

    def websocket(self, seen):
        """Describes the request, then echoes short messages."""
        digest = hashlib.sha1((seen["headers"]["sec-websocket-key"] + WEBSOCKET_GUID).encode())
        accept = ("Sec-WebSocket-Accept", base64.b64encode(digest.digest()).decode())
        self.head(101, [("Connection", "Upgrade"), ("Upgrade", "websocket"), accept])
        description = json.dumps(seen | {"type": "request"}).encode()
        self.wfile.write(struct.pack("!BBH", 0x81, 126, len(description)) + description)
        while head := self.rfile.read(6):
            size, mask = head[1] & 0x7F, head[2:]
            payload = bytes(byte ^ mask[at % 4] for at, byte in enumerate(self.rfile.read(size)))
            self.wfile.write(bytes([head[0], size]) + payload)


class Echo(socketserver.BaseRequestHandler):
    """Speaks first, echoes, and has the last word."""

    def handle(self):
        self.request.sendall(b"<")
        while data := self.request.recv(65536):
            self.request.sendall(data)
        self.request.sendall(b">")


class Listener(socketserver.StreamRequestHandler):
    """Ends its own side first, and then keeps what it hears."""

    def handle(self):
        self.wfile.write(b"over to you")
        self.request.shutdown(socket.SHUT_WR)
        heard = self.rfile.read()
        with open("/tmp/heard", "wb") as file:
            file.write(heard)


class Server(socketserver.ThreadingTCPServer):
    request_queue_size = 128


for port, handler in [(8000, Web), (8001, Echo), (8002, Listener)]:
    threading.Thread(
        target=Server(("127.0.0.1", port), handler).serve_forever, args=(None,)
    ).start()
print("listening", flush=True)
