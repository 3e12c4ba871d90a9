"""A company's HTTP proxy. Whatever it is asked for, it reaches only servers at its own address."""

import contextlib
import http.server
import socket
import threading

from .policy import basic

USER, PASSWORD = "company", "p@ss word"
# It refuses a tunnel to this port.
REFUSED_PORT = 8080


class CompanyProxy(http.server.BaseHTTPRequestHandler):
    def do_CONNECT(self):
        port = int(self.path.rpartition(":")[2])
        if not self._admit():
            return
        if port == REFUSED_PORT:
            self.send_error(403)
            return
        with socket.create_connection((self.server.server_address[0], port)) as server:
            self.send_response(200)
            self.end_headers()
            threading.Thread(target=_copy, args=(self.connection, server), daemon=True).start()
            _copy(server, self.connection)

    def do_GET(self):
        """Answers as those servers would."""
        if self._admit():
            self.send_response(200)
            self.end_headers()
            self.wfile.write(self.server.server_address[0].encode())

    def log_message(self, *_):
        pass

    def _admit(self):
        self.server.outside.proxied.append(f"{self.command} {self.path}")
        known = self.headers["Proxy-Authorization"] == f"Basic {basic(f'{USER}:{PASSWORD}')}"
        if not known:
            self.send_error(407)
        return known


def _copy(source, target):
    with contextlib.suppress(OSError):
        while data := source.recv(65536):
            target.sendall(data)
        target.shutdown(socket.SHUT_WR)
