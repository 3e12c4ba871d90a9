"""A DNS server that remembers every question. It speaks just enough DNS to be asked."""

import socket
import socketserver
import struct
from dataclasses import dataclass

A, CNAME = 1, 5
NXDOMAIN = 3


@dataclass
class Query:
    name: str
    type: int
    packet: bytes


class Resolver:
    """Answers with TTL 0, so that every lookup by the daemon is seen."""

    def __init__(self, default):
        self._default = default
        self.reset()

    def reset(self):
        self.queries = []
        # A name's value: an address, another name, `None` for no such name, or a list of
        # addresses to give in turn, the last one for good.
        self.records = {}

    def names(self):
        return {query.name for query in self.queries}

    def servers(self, address, port):
        resolver = self

        class Datagram(socketserver.BaseRequestHandler):
            def handle(self):
                packet, server = self.request
                server.sendto(resolver.answer(packet), self.client_address)

        class Stream(socketserver.StreamRequestHandler):
            def handle(self):
                while length := self.rfile.read(2):
                    answer = resolver.answer(self.rfile.read(int.from_bytes(length)))
                    self.wfile.write(len(answer).to_bytes(2) + answer)

        return [
            socketserver.UDPServer((address, port), Datagram),
            socketserver.ThreadingTCPServer((address, port), Stream),
        ]

    def answer(self, packet):
        labels, at = [], 12
        while length := packet[at]:
            labels.append(packet[at + 1 : at + 1 + length].decode("latin-1").lower())
            at += 1 + length
        name, kind = ".".join(labels), int.from_bytes(packet[at + 1 : at + 3])
        self.queries.append(Query(name, kind, packet))

        answers = []
        while isinstance(value := self._value(name), str) and value.endswith(".example.com"):
            answers.append(_record(name, CNAME, _name(value)))
            name = value
        if value and kind == A:
            if isinstance(value, list):
                value = value.pop(0) if len(value) > 1 else value[0]
            answers.append(_record(name, A, socket.inet_aton(value)))
        flags = 0x8180 | (0 if value else NXDOMAIN)
        head = packet[:2] + struct.pack("!5H", flags, 1, len(answers), 0, 0)
        return head + packet[12 : at + 5] + b"".join(answers)

    def _value(self, name):
        known = f".{name}".endswith(".example.com")
        return self.records.get(name, self._default if known else None)


def _name(name):
    return b"".join(bytes([len(x)]) + x.encode("latin-1") for x in name.split(".")) + b"\0"


def _record(name, kind, data):
    return _name(name) + struct.pack("!HHIH", kind, 1, 0, len(data)) + data
