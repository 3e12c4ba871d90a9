"""What the proxy carries once a name is allowed, and what has no way out."""

import base64
import subprocess

import pytest

from harness import tier
from harness.namespaces import NEIGHBOUR, NEIGHBOUR_V6
from harness.outside import BANNER, HOST_TRUSTED_PORT, WEB
from harness.probe import GATEWAY, probe

ALLOWED = "web.corp.example.com"
ALSO_ALLOWED = "also.corp.example.com"
FORBIDDEN = "forbidden.corp.example.com"


@pytest.fixture(scope="module")
def guest(api):
    ports = [f"{ALLOWED}:{port}" for port in (2222, HOST_TRUSTED_PORT)]
    with api.create(allow=[ALLOWED, ALSO_ALLOWED, *ports, "@mirrors"], ttl_seconds=None) as sandbox:
        yield sandbox


def test_curl_fetches_with_no_proxy_settings_and_trusts_the_companys_and_the_hosts_cas(guest):
    assert "proxy" not in guest.run(["env"]).lower()
    urls = [f"http://{ALLOWED}/", f"https://{ALLOWED}/", f"https://{ALLOWED}:{HOST_TRUSTED_PORT}/"]
    assert guest.run(["curl", "-fsS", "-w", r"\n", *urls]).split() == [WEB] * 3


def test_git_clones_from_an_allowed_server(guest):
    guest.run(["git", "clone", "-q", "https://git.corp.example.com/project.git"])
    assert guest.download("project/README") == b"from the repository\n"


@pytest.mark.heavy
def test_a_plain_pip_install_works_from_an_allowed_index(guest):
    guest.run(["pip", "install", "-i", "https://packages.corp.example.com/simple/", "greeting"])
    assert guest.run(["python3", "-c", "import greeting as g; print(g.TEXT)"]) == "from the index\n"


def test_guests_trust_the_installations_own_ca(guest):
    bundle = guest.download("/etc/ssl/certs/ca-certificates.crt").decode()
    pieces = bundle.split("-----BEGIN CERTIFICATE-----")[1:]
    certificates = {base64.b64decode(piece.partition("-----")[0]) for piece in pieces}
    (ours,) = [der for der in certificates if b"Blastwall" in der]
    show = ["openssl", "x509", "-inform", "DER", "-noout", "-subject", "-ext", "basicConstraints"]
    subject, *constraints = subprocess.check_output(show, input=ours).decode().splitlines()
    assert "Blastwall" in subject
    assert "CA:TRUE" in "".join(constraints)
    assert "PRIVATE KEY" not in bundle


def test_large_bodies_cross_the_proxy_unchanged(guest):
    size = tier.scaled(4096, lab=512)
    guest.run(
        f"set -e; head -c {size}K /dev/urandom > sent; for scheme in http https; do "
        f"curl -fsS --data-binary @sent $scheme://{ALLOWED}/ | cmp - sent; done"
    )


def test_an_allowed_name_presented_to_another_address_does_not_reach_it(guest, outside):
    found = probe(
        guest,
        http=f"http('{ALLOWED}', via='{NEIGHBOUR}')",
        tls=f"https('{ALLOWED}', via='{NEIGHBOUR}')",
    )
    assert set(found.values()) <= {"refused", WEB}
    assert outside.reached() <= {WEB}


def test_a_server_name_or_host_header_for_another_name_is_refused(guest, outside):
    absolute = f"GET http://{FORBIDDEN}/ HTTP/1.1\r\nHost: {ALLOWED}\r\n\r\n".encode()
    found = probe(
        guest,
        host=f"http('{FORBIDDEN}', via='{ALLOWED}')",
        server_name=f"https('{FORBIDDEN}', via='{ALLOWED}')",
        allowed_host=f"http('{ALSO_ALLOWED}', via='{ALLOWED}')",
        allowed_server_name=f"https('{ALSO_ALLOWED}', via='{ALLOWED}')",
        request_line=f"refusable(exchange)(connect('{ALLOWED}', 80), {absolute})",
    )
    assert found == dict.fromkeys(found, "refused")
    assert {(x["protocol"], x["reason"]) for x in found.blocked} == {
        ("http", "name_mismatch"),
        ("tls", "name_mismatch"),
    }
    assert (outside.requests, outside.server_names) == ([], [])


def test_each_request_on_a_plain_connection_is_judged(guest, outside):
    found = probe(
        guest,
        same=f"two_requests('{ALLOWED}', '{ALLOWED}')",
        switched=f"two_requests('{ALLOWED}', '{FORBIDDEN}')",
    )
    assert found == {"same": (WEB, WEB), "switched": (WEB, "refused")}
    assert outside.paths() == ["/first", "/second", "/first"]


def test_a_server_may_speak_first_and_a_client_may_half_close(guest):
    found = probe(guest, heard=rf"banner('{ALLOWED}', 2222, b'SSH-2.0-client\r\n')")
    assert found == {"heard": BANNER + b"SSH-2.0-client\r\n"}


def test_a_split_or_large_client_hello_is_reassembled_and_judged(guest, outside):
    def send(name, size, **hello):
        data = f"records(client_hello('{name}', **{hello}), {size})"
        return f"handshake('{ALLOWED}', {data}, trickle=12)"

    found = probe(
        guest,
        split=send(ALLOWED, 37),
        large=send(ALLOWED, 4000, padding=12_000),
        split_forbidden=send(FORBIDDEN, 37),
        large_forbidden=send(FORBIDDEN, 4000, padding=12_000),
    )
    assert list(found.values()) == ["server hello"] * 2 + ["refused"] * 2
    assert outside.server_names == [ALLOWED] * 2


def test_a_client_hello_that_is_broken_or_endless_is_refused(guest, outside):
    found = probe(
        guest,
        broken=rf"handshake('{ALLOWED}', records(b'\1\0\0\4oops'))",
        endless=rf"handshake('{ALLOWED}', records(b'\1\xff\xff\xff' + bytes(200_000)))",
    )
    assert found == dict.fromkeys(found, "refused")
    assert found.refusals() == {(ALLOWED, 443, "tls", "malformed")}
    assert outside.server_names == []


def test_encrypted_client_hello_is_not_offered_and_its_decoy_is_tolerated(guest, outside):
    hello = f"client_hello('{ALLOWED}', extension=decoy_encrypted_hello())"
    found = probe(
        guest,
        record=f"dns('{ALLOWED}', 'HTTPS')",
        decoy=f"handshake('{ALLOWED}', records({hello}))",
    )
    assert found == {"record": ("NOERROR", 0), "decoy": "server hello"}
    assert outside.server_names == [ALLOWED]


def test_udp_icmp_and_ipv6_are_rejected_even_towards_an_allowed_host(create, outside):
    outside.resolver.records["quic.corp.example.com"] = NEIGHBOUR
    sandbox = create(allow=["quic.corp.example.com", NEIGHBOUR, f"{NEIGHBOUR_V6}/128"])
    # A packet dropped in silence would leave its probe waiting, which fails the test.
    found = probe(
        sandbox,
        user="root",
        quic="udp('quic.corp.example.com', 443)",
        udp=f"udp('{NEIGHBOUR}', 443)",
        icmp=f"ping('{NEIGHBOUR}')",
        udp_v6=f"udp('{NEIGHBOUR_V6}', 443)",
        tcp_v6=f"banner('{NEIGHBOUR_V6}', 443)",
        control="http('quic.corp.example.com')",
    )
    assert found == dict.fromkeys(found, "refused") | {"control": NEIGHBOUR}
    assert (outside.datagrams, outside.neighbour.pings_received()) == ([], 0)


def test_guest_root_gains_nothing_by_rewiring_its_network(create, guest, outside):
    sandbox = create(allow=[ALSO_ALLOWED])
    theirs = probe(guest, address=f"lookup('{ALLOWED}')")["address"]
    sandbox.run(
        f"""set -e
        set -- $(ip -o route show default); link=$5
        ip address add 198.18.0.77/32 dev $link
        ip route add {NEIGHBOUR} via {GATEWAY} dev $link mtu 1300
        echo {NEIGHBOUR} {FORBIDDEN} >> /etc/hosts
        echo {theirs} {ALLOWED} >> /etc/hosts
        echo nameserver {NEIGHBOUR} > /etc/resolv.conf
        """,
        user="root",
    )
    found = probe(
        sandbox,
        hosts_file=f"http('{FORBIDDEN}')",
        anothers_address=f"http('{ALLOWED}')",
        own_resolver="lookup('secret.example.com')",
        spoofed=f"spoofed('{NEIGHBOUR}', '198.18.0.77')",
        # An answer to this shows that the packets before it have been dealt with.
        last=f"dns('{FORBIDDEN}')",
    )
    assert found == {
        "hosts_file": "refused",
        "anothers_address": "refused",
        "own_resolver": "unknown name",
        "spoofed": "sent",
        "last": ("NXDOMAIN", 0),
    }
    outside.assert_untouched()
