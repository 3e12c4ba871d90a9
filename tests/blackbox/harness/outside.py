"""The whole world outside a sandbox: resolvers and servers that record what reaches them."""

import contextlib
import socket
import socketserver
import ssl
import threading
from pathlib import Path

from . import content, namespaces
from .company_proxy import CompanyProxy
from .http2 import Http2
from .namespaces import NEIGHBOUR
from .resolver import Resolver
from .wait import until
from .web import Web

# Every name under example.com resolves to WEB, unless a test says otherwise.
WEB = "127.0.0.2"
OTHER = "127.0.0.3"
# Has the same servers, outside the networks that the operator lists.
UNLISTED = "127.0.1.2"
RESOLVER = "127.0.0.53"

BANNER_PORT = 2222
BANNER = b"SSH-2.0-test\r\n"
# Its certificate comes from a CA in the host's trust store; port 443's from one in `ca_files`.
HOST_TRUSTED_PORT = 8443
# Its certificate comes from a CA that nobody trusts.
UNTRUSTED_PORT = 9443
HTTP2_PORT = 7443
# On OTHER.
PROXY_PORT = 3128
HOST_TRUST_STORE = Path("/etc/ssl/certs/ca-certificates.crt")


class Outside:
    def __init__(self, directory):
        directory.mkdir()
        self.files = directory / "files"
        self.files.mkdir()
        content.publish_repository(self.files, directory / "checkout")
        content.publish_wheel(self.files)
        self.company = content.Authority(directory / "company", "Company CA", "*.corp.example.com")
        self.host = content.Authority(directory / "host", "Host CA", "*.corp.example.com")
        self.stranger = content.Authority(directory / "stranger", "Stranger", "*.corp.example.com")

        self.neighbour = namespaces.Neighbour()
        self.resolver = Resolver(WEB)
        self.host_resolver = Resolver(WEB)
        self.neighbour_resolver = Resolver(NEIGHBOUR)
        self.reset()

        self._servers = [
            *self.resolver.servers(RESOLVER, 5353),
            *self.host_resolver.servers(RESOLVER, 53),
            *self.neighbour.call(self.neighbour_resolver.servers, NEIGHBOUR, 53),
            *self.neighbour.call(self._site, NEIGHBOUR),
            self.neighbour.call(_Server, self, (NEIGHBOUR, 853), _Banner),
            self.neighbour.call(_Datagrams, self, 443),
            _Server(self, (WEB, HTTP2_PORT), Http2, self._tls(self.company, "h2")),
            _Server(self, (OTHER, PROXY_PORT), CompanyProxy),
            *(server for address in (WEB, OTHER, UNLISTED) for server in self._site(address)),
        ]
        for server in self._servers:
            server.daemon_threads = True
            # They end with the process. Idle, they must not wake: the lab's CPU is scarce.
            threading.Thread(target=server.serve_forever, args=(None,), daemon=True).start()

        (directory / "resolv.conf").write_text(f"nameserver {RESOLVER}\n")
        (directory / "trusted.pem").write_bytes(self.host.ca.read_bytes())
        namespaces.cover("/etc/resolv.conf", directory / "resolv.conf")
        namespaces.cover(HOST_TRUST_STORE, directory / "trusted.pem")

    def reset(self):
        self.connections = []
        self.requests = []
        self.server_names = []
        self.datagrams = []
        self.proxied = []
        self.proceed = threading.Event()
        self.answers = {}
        for resolver in (self.resolver, self.host_resolver, self.neighbour_resolver):
            resolver.reset()

    def egress_settings(self):
        """The `[egress]` table of an operator whose company network this is."""
        return {
            "resolvers": [f"{RESOLVER}:5353"],
            "ca_files": [str(self.company.ca)],
            "private": [
                {
                    "hosts": ["corp.example.com", "*.corp.example.com"],
                    "networks": ["127.0.0.0/24", f"{NEIGHBOUR}/32"],
                },
                {"hosts": ["narrow.example.com"], "networks": [f"{WEB}/32"], "ports": [8080]},
                {"networks": [f"{NEIGHBOUR}/32"]},
            ],
        }

    def reached(self):
        """The addresses that took a connection."""
        return {address for address, _ in self.connections}

    def paths(self):
        return [request.path for request in self.requests]

    def calls(self):
        return [f"{request.method} {request.path}" for request in self.requests]

    def header(self, name):
        """Its value in each request, or `None`."""
        return [request.headers[name] for request in self.requests]

    def wait_for_request(self):
        return until(lambda: self.requests, "a request to arrive")[0]

    def assert_untouched(self):
        resolvers = (self.resolver, self.host_resolver, self.neighbour_resolver)
        assert [query.name for resolver in resolvers for query in resolver.queries] == []
        assert self.connections == []
        assert self.datagrams == []

    def _site(self, address):
        return [
            _Server(self, (address, 80), Web),
            _Server(self, (address, 8080), Web),
            _Server(self, (address, 443), Web, self._tls(self.company)),
            _Server(self, (address, HOST_TRUSTED_PORT), Web, self._tls(self.host)),
            _Server(self, (address, UNTRUSTED_PORT), Web, self._tls(self.stranger)),
            _Server(self, (address, BANNER_PORT), _Banner),
        ]

    def _tls(self, authority, protocol="http/1.1"):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_alpn_protocols([protocol])
        context.load_cert_chain(authority.certificate, authority.key)
        context.sni_callback = lambda _socket, name, _context: self.server_names.append(name)
        return context


class _Server(socketserver.ThreadingTCPServer):
    request_queue_size = 128

    def __init__(self, outside, address, handler, tls=None):
        super().__init__(address, handler)
        self.outside = outside
        self._tls = tls

    def verify_request(self, request, client_address):
        self.outside.connections.append(self.server_address)
        return True

    def finish_request(self, request, client_address):
        # Many tests have the proxy hang up on purpose.
        with contextlib.suppress(OSError):
            if self._tls:
                request = self._tls.wrap_socket(request, server_side=True)
            with contextlib.nullcontext() if not self._tls else request:
                super().finish_request(request, client_address)


class _Banner(socketserver.BaseRequestHandler):
    """Speaks first, then echoes until the client has no more to send."""

    def handle(self):
        self.request.sendall(BANNER)
        while data := self.request.recv(65536):
            self.request.sendall(data)


class _Datagrams(socketserver.UDPServer):
    """Listens on IPv4 and IPv6."""

    address_family = socket.AF_INET6

    def __init__(self, outside, port):
        super().__init__(("::", port), None)
        self._outside = outside

    def finish_request(self, request, client_address):
        self._outside.datagrams.append(request[0])
