"""Runs in a guest. A probe that is turned away gives "refused"; one left waiting is an error.

Imports are slow under emulation, so `ssl` is loaded only by the probes that need it.
"""

import socket
import struct

RESOLVER = "198.18.0.1"
# Fewer than the queries that the daemon answers at once.
BATCH = 25
TYPES = {"A": 1, "NS": 2, "CNAME": 5, "MX": 15, "TXT": 16, "AAAA": 28, "SRV": 33, "HTTPS": 65}
CODES = {0: "NOERROR", 1: "FORMERR", 2: "SERVFAIL", 3: "NXDOMAIN", 4: "NOTIMP", 5: "REFUSED"}


def report(expressions, patience):
    socket.setdefaulttimeout(patience)
    print(repr({name: eval(expression) for name, expression in expressions.items()}))


def repeat(expression):
    import contextlib
    import time

    socket.setdefaulttimeout(0.5)
    for _ in range(3000):
        with contextlib.suppress(TimeoutError):
            eval(expression)
        time.sleep(0.1)


def refusable(function):
    def attempt(*arguments, **options):
        try:
            return function(*arguments, **options)
        except TimeoutError:
            raise
        except socket.gaierror:
            return "unknown name"
        except OSError:
            return "refused"

    return attempt


@refusable
def lookup(name):
    """Through the C library, as most programs do."""
    return socket.getaddrinfo(name.encode(), None, socket.AF_INET)[0][4][0]


def question(name, kind="A", extra=b""):
    labels = name.encode().split(b".") if isinstance(name, str) else name
    encoded = b"".join(bytes([len(label)]) + label for label in labels) + b"\0"
    head = struct.pack("!6H", 7, 0x0100, 1, 0, 0, 1 if extra else 0)
    return head + encoded + struct.pack("!2H", TYPES[kind], 1) + extra


def edns(data):
    """An OPT record that carries `data` in an option for local use."""
    option = struct.pack("!2H", 65001, len(data)) + data
    return b"\0" + struct.pack("!HHIH", 41, 1232, 0, len(option)) + option


@refusable
def dns(name, kind="A", *, server=RESOLVER, tcp=False, extra=b""):
    """The answer's code and its number of records."""
    packet = question(name, kind, extra)
    with socket.socket(type=socket.SOCK_STREAM if tcp else socket.SOCK_DGRAM) as client:
        client.connect((server, 53))
        client.sendall(len(packet).to_bytes(2) + packet if tcp else packet)
        answer = client.makefile("rb").read(14)[2:] if tcp else client.recv(4096)
    return (CODES[answer[3] & 15], int.from_bytes(answer[6:8])) if answer else "refused"


def names_until_refused(domain, most):
    """How many new names under `domain` get an address."""
    with socket.socket(type=socket.SOCK_DGRAM) as client:
        client.connect((RESOLVER, 53))
        template = question(f"00000.{domain}")
        # Several at a time, because each round trip is slow under emulation.
        for first in range(0, most, BATCH):
            for number in range(first, first + BATCH):
                client.send(template.replace(b"00000", b"%05d" % number))
            served = sum(client.recv(512)[6:8] != b"\0\0" for _ in range(BATCH))
            if served < BATCH:
                return first + served
    return most


def connect(host, port):
    client = socket.create_connection((host.encode(), port))
    client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return client


def request(host, path="/"):
    return f"GET {path} HTTP/1.1\r\nHost: {host}\r\n\r\n".encode()


def exchange(client, data):
    """The body of a 200, and "refused" for anything else."""
    client.sendall(data)
    reader = client.makefile("rb")
    if reader.readline().split()[1:2] != [b"200"]:
        return "refused"
    length = 0
    while line := reader.readline().strip().lower():
        if line.startswith(b"content-length:"):
            length = int(line.split(b":")[1])
    return reader.read(length).decode()


@refusable
def http(name, port=80, *, via=None, path="/"):
    """Asks for `name`, at the address of `via` if that is given."""
    with connect(via or name, port) as client:
        return exchange(client, request(name if port == 80 else f"{name}:{port}", path))


@refusable
def two_requests(first, second):
    with connect(first, 80) as client:
        answer = exchange(client, request(first, "/first"))
        return answer, refusable(exchange)(client, request(second, "/second"))


def tls_context():
    import ssl

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    return context


@refusable
def https(name, *, via=None):
    client = tls_context().wrap_socket(connect(via or name, 443), server_hostname=name)
    with client:
        return exchange(client, request(name))


def verified(name):
    """A connection that passed Python's own checks, which are strict since 3.13."""
    import ssl

    context = ssl.create_default_context()
    assert context.verify_flags & ssl.VERIFY_X509_STRICT
    return context.wrap_socket(connect(name, 443), server_hostname=name)


def certificate(name):
    """Its issuer's name, and the seconds for which it has been valid."""
    import ssl
    import time

    with verified(name) as client:
        found = client.getpeercert()
        exchange(client, request(name))
    issuer = dict(pair for part in found["issuer"] for pair in part)["commonName"]
    return issuer, time.time() - ssl.cert_time_to_seconds(found["notBefore"])


def secure(name):
    return tls_context().wrap_socket(connect(name, 443), server_hostname=name)


def statuses(name, data):
    """Sends `data` inside TLS, and gives the status of each answer that comes before the end."""
    import contextlib

    received = b""
    with secure(name) as client, contextlib.suppress(ConnectionError):
        client.sendall(data)
        while more := client.recv(65536):
            received += more
    return [int(part[:3]) for part in received.split(b"HTTP/1.1 ")[1:]]


def websocket(name, path, message):
    """The message that comes back, or the status of the refusal."""
    upgrade = (
        "Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\n"
        "Sec-WebSocket-Key: MDEyMzQ1Njc4OWFiY2RlZg==\r\n\r\n"
    )
    with secure(name) as client:
        client.sendall(request(name, path)[:-2] + upgrade.encode())
        reader = client.makefile("rb")
        if (status := int(reader.readline().split()[1])) != 101:
            return status
        while reader.readline().strip():
            pass
        client.sendall(bytes([0x81, 0x80 | len(message)]) + bytes(4) + message)
        return reader.read(2 + len(message))[2:]


def client_hello(name, *, padding=0, extension=b""):
    """A real ClientHello message, without its record header, with more extensions at its end."""
    import ssl

    outgoing = ssl.MemoryBIO()
    try:
        tls_context().wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname=name).do_handshake()
    except ssl.SSLWantReadError:
        body = outgoing.read()[9:]
    at = 35 + body[34]
    at += 2 + int.from_bytes(body[at : at + 2])
    at += 1 + body[at]
    if padding:
        extension += struct.pack("!2H", 0xFAFA, padding) + bytes(padding)
    extensions = body[at + 2 :] + extension
    body = body[:at] + len(extensions).to_bytes(2) + extensions
    return b"\x01" + len(body).to_bytes(3) + body


def decoy_encrypted_hello():
    data = b"\0\0\1\0\1\x2a" + b"\0\x20" + bytes(range(32)) + b"\0\x90" + bytes(range(144))
    return struct.pack("!2H", 0xFE0D, len(data)) + data


def records(message, size=16384):
    pieces = (message[at : at + size] for at in range(0, len(message), size))
    return b"".join(b"\x16\x03\x01" + len(piece).to_bytes(2) + piece for piece in pieces)


@refusable
def handshake(host, data, *, trickle=0):
    """Sends `data` to port 443, the first `trickle` bytes in a packet each."""
    with connect(host, 443) as client:
        for at in range(trickle):
            client.sendall(data[at : at + 1])
        client.sendall(data[trickle:])
        return "server hello" if client.recv(1) == b"\x16" else "refused"


@refusable
def banner(host, port, then=b""):
    """Reads a line before sending anything; then sends, half-closes and reads to the end."""
    with connect(host, port) as client:
        reader = client.makefile("rb")
        first = reader.readline()
        if not first:
            return "refused"
        client.sendall(then)
        client.shutdown(socket.SHUT_WR)
        return first + reader.read()


@refusable
def udp(host, port):
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as client:
        client.connect((host, port))
        client.send(b"datagram")
        return client.recv(100)


@refusable
def ping(host):
    """Needs root."""
    ip_recverr = 11
    with socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_ICMP) as client:
        client.setsockopt(socket.IPPROTO_IP, ip_recverr, 1)
        client.connect((host, 0))
        client.send(b"\x08\x00\xf7\xfd\x00\x01\x00\x01")
        return "echoed" if client.recv(100)[20] == 0 else "refused"


def spoofed(host, source):
    """Connects and sends a query from another address, to which no answer finds its way."""
    for kind, port in ((socket.SOCK_STREAM, 80), (socket.SOCK_DGRAM, 53)):
        with socket.socket(type=kind) as client:
            client.bind((source, 0))
            client.setblocking(False)
            client.connect_ex((host, port))
            if kind == socket.SOCK_DGRAM:
                client.send(question("secret.example.com"))
    return "sent"
