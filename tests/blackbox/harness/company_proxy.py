"""A company's HTTP proxy, which takes every tunnel to one address whatever was asked for."""

import contextlib
import http.server
import socket
import threading

from .policy import basic

USER, PASSWORD = "company", "p@ss word"
# It answers a request for this host with a 403.
REFUSED = "refused.corp.example.com"


class CompanyProxy(http.server.BaseHTTPRequestHandler):
    def do_CONNECT(self):
        outside = self.server.outside
        outside.tunnels.append(self.path)
        host, _, port = self.path.rpartition(":")
        if self.headers["Proxy-Authorization"] != f"Basic {basic(f'{USER}:{PASSWORD}')}":
            self.send_error(407)
        elif host == REFUSED:
            self.send_error(403)
        else:
            with socket.create_connection((self.server.server_address[0], int(port))) as server:
                self.send_response(200)
                self.end_headers()
                threading.Thread(target=_copy, args=(self.connection, server), daemon=True).start()
                _copy(server, self.connection)

    def log_message(self, *_):
        pass


def _copy(source, target):
    with contextlib.suppress(OSError):
        while data := source.recv(65536):
            target.sendall(data)
        target.shutdown(socket.SHUT_WR)
