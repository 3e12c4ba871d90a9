"""Which names and addresses a policy opens, judged by what the resolvers and servers received."""

import pytest

from harness.namespaces import NEIGHBOUR
from harness.outside import BANNER, OTHER, UNLISTED, WEB
from harness.probe import is_synthetic, probe

NXDOMAIN = ("NXDOMAIN", 0)
NO_DATA = ("NOERROR", 0)


@pytest.fixture(scope="module")
def guest(api):
    allow = [
        "web.corp.example.com",
        "db.corp.example.com:2222",
        "*.wild.corp.example.com",
        "MIXED.Corp.Example.COM.",
        "bücher.corp.example.com",
        "banned.corp.example.com",
        "stray.example.com",
        "narrow.example.com",
        "narrow.example.com:8080",
    ]
    deny = ["admin.wild.corp.example.com", "plain.wild.corp.example.com:443", f"{OTHER}/32"]
    with api.create(allow=allow, deny=deny, ttl_seconds=None) as sandbox:
        yield sandbox


@pytest.mark.parametrize("fields", [{}, {"policy": {"egress": {"allow": []}}}], ids=str)
def test_nothing_leaves_without_an_allow_rule(create, outside, fields):
    found = probe(
        create(**fields),
        name="http('web.corp.example.com')",
        address=f"http('{NEIGHBOUR}')",
    )
    assert found == {"name": "unknown name", "address": "refused"}
    assert ("web.corp.example.com", None, "dns", "not_allowed") in found.refusals()
    assert (NEIGHBOUR, 80, "tcp", "not_allowed") in found.refusals()
    outside.assert_untouched()


@pytest.mark.parametrize(
    ("policy", "named"), [({"egres": {}}, "egres"), ({"egress": {"denny": ["*"]}}, "denny")]
)
def test_a_misspelt_policy_field_is_an_error(api, policy, named):
    api.post("/v1/sandboxes", {"policy": policy}).problem(422, naming=named)


@pytest.mark.parametrize(
    "rule",
    [
        *("*.com", "*.co.uk", "*example.com", "a.*.example.com"),
        *("user@example.com", "[example.com]", "a..example.com", "a b.example.com"),
        *("https://example.com/path", "example.com:0", "example.com:65536", "example.com:web"),
        *("0xc0.0.2.2", "0300.0.2.2", "3221225986", "192.0.514", "192.0.2.0/33"),
        *("@no-such-set", "nul\0.example.com", ""),
    ],
)
def test_a_bad_rule_is_named_and_creates_nothing(api, rule):
    before = api.ids()
    answer = api.post("/v1/sandboxes", {"policy": {"egress": {"allow": ["example.com", rule]}}})
    answer.problem(422, "invalid_policy", naming=rule.partition("\0")[0])
    assert api.ids() == before


def test_a_denied_name_is_nxdomain_and_goes_nowhere_whichever_resolver_is_asked(guest, outside):
    found = probe(
        guest,
        udp="dns('secret.example.com')",
        tcp="dns('secret.example.com', tcp=True)",
        text="dns('secret.example.com', 'TXT')",
        other_udp=f"dns('secret.example.com', server='{NEIGHBOUR}')",
        other_tcp=f"dns('secret.example.com', server='{NEIGHBOUR}', tcp=True)",
    )
    assert [found[name] for name in ("udp", "tcp", "text")] == [NXDOMAIN] * 3
    assert {found["other_udp"], found["other_tcp"]} <= {NXDOMAIN, "refused"}
    outside.assert_untouched()


def test_a_result_counts_what_was_blocked_while_it_ran(guest):
    found = probe(
        guest,
        unnamed="[dns('twice.example.com') for _ in range(2)]",
        denied="dns('admin.wild.corp.example.com')",
    )
    lookup = {"port": None, "protocol": "dns"}
    assert sorted(found.blocked, key=lambda entry: entry["host"]) == [
        {"host": "admin.wild.corp.example.com", **lookup}
        | {"reason": "denied", "rule": "admin.wild.corp.example.com", "count": 1},
        {"host": "twice.example.com", **lookup, "reason": "not_allowed", "rule": None, "count": 2},
    ]
    assert guest.exec(["true"])["blocked"] == []
    with guest.stream(["getent", "ahostsv4", "streamed.example.com"]) as output:
        assert [entry["host"] for entry in output.finish()["blocked"]] == ["streamed.example.com"]


def test_a_lookup_alone_sends_nothing_upstream(guest, outside):
    found = probe(
        guest,
        exact="lookup('web.corp.example.com')",
        smuggling="lookup('c2vjcmv0.wild.corp.example.com')",
    )
    assert all(map(is_synthetic, found.values())), found
    outside.assert_untouched()


def test_only_address_records_are_served_and_no_guest_byte_is_forwarded(guest, outside):
    kinds = ["AAAA", "TXT", "MX", "NS", "CNAME", "SRV", "HTTPS"]
    found = probe(
        guest,
        kinds=f"[dns('web.corp.example.com', kind) for kind in {kinds}]",
        edns="dns('eDnS.wIlD.corp.example.com', extra=edns(b'smuggled'))",
        connect="http('eDnS.wIlD.corp.example.com')",
    )
    assert found == {"kinds": [NO_DATA] * len(kinds), "edns": ("NOERROR", 1), "connect": WEB}
    assert outside.resolver.names() == {"edns.wild.corp.example.com"}
    for query in outside.resolver.queries:
        assert query.type in (1, 28)
        assert b"smuggled" not in query.packet
        assert b"eDnS\x04wIlD" not in query.packet


def test_encrypted_dns_gets_no_exception(guest, outside):
    found = probe(
        guest,
        by_name="https('dns.example.com')",
        over_https=f"https('dns.example.com', via='{NEIGHBOUR}')",
        over_tls=f"banner('{NEIGHBOUR}', 853)",
    )
    assert found == {"by_name": "unknown name", "over_https": "refused", "over_tls": "refused"}
    outside.assert_untouched()


def test_a_name_that_rebinds_is_checked_each_time_and_dialled_as_checked(guest, outside):
    outside.resolver.records["rebind.wild.corp.example.com"] = [WEB, UNLISTED]
    found = probe(guest, answers="[http('rebind.wild.corp.example.com') for _ in range(3)]")
    assert found["answers"][0] == WEB
    # A cached answer is as safe as a refusal.
    assert set(found["answers"]) <= {WEB, "refused"}
    assert outside.reached() == {WEB}


def test_only_the_operator_opens_private_addresses_by_name_network_and_port(guest, outside):
    outside.resolver.records["elsewhere.wild.corp.example.com"] = UNLISTED
    found = probe(
        guest,
        name="http('stray.example.com')",
        network="http('elsewhere.wild.corp.example.com')",
        port="http('narrow.example.com')",
        listed="http('narrow.example.com', 8080)",
    )
    assert found == {"name": "refused", "network": "refused", "port": "refused", "listed": WEB}
    assert found.reasons() == {
        (f"{name}.example.com", "private_address")
        for name in ("stray", "elsewhere.wild.corp", "narrow")
    }
    assert outside.connections == [(WEB, 8080)]


def test_names_are_authorised_and_not_their_aliases_or_addresses(guest, outside):
    outside.resolver.records |= {
        "alias.wild.corp.example.com": "edge.cdn.example.com",
        "edge.cdn.example.com": NEIGHBOUR,
    }
    found = probe(
        guest,
        alias="http('alias.wild.corp.example.com')",
        target="http('edge.cdn.example.com')",
        learned=f"http('alias.wild.corp.example.com', via='{NEIGHBOUR}')",
    )
    assert found == {"alias": NEIGHBOUR, "target": "unknown name", "learned": "refused"}
    assert outside.connections == [(NEIGHBOUR, 80)]


def test_a_synthetic_address_stays_with_its_name_when_the_real_one_changes(guest, outside):
    name = "moving.wild.corp.example.com"
    first = probe(guest, address=f"lookup('{name}')", answer=f"http('{name}')")
    assert first["answer"] == WEB
    outside.resolver.records[name] = NEIGHBOUR
    second = probe(
        guest,
        neighbour="lookup('next.wild.corp.example.com')",
        address=f"lookup('{name}')",
        answer=f"http('{name}', via='{first['address']}')",
        unassigned=f"http('{name}', via='198.19.250.250')",
    )
    assert second["address"] == first["address"] != second["neighbour"]
    assert (second["answer"], second["unassigned"]) == (NEIGHBOUR, "refused")


def test_the_names_that_a_wildcard_can_carry_out_are_capped(create, outside):
    found = probe(
        create(allow=["*.corp.example.com"]),
        first="lookup('first.corp.example.com')",
        served="names_until_refused('corp.example.com', 20_000)",
        again="lookup('first.corp.example.com')",
        still_works="http('first.corp.example.com')",
    )
    assert 100 < found["served"] < 20_000
    assert (found["again"], found["still_works"]) == (found["first"], WEB)
    assert {reason for _, reason in found.reasons()} == {"limit_reached"}
    assert outside.resolver.names() == {"first.corp.example.com"}


def test_every_spelling_of_a_name_is_the_same_name(guest, outside):
    found = probe(
        guest,
        rule_in_capitals="http('mixed.corp.example.com')",
        asked_in_capitals="http('WEB.corp.EXAMPLE.com.')",
        international="http('xn--bcher-kva.corp.example.com')",
        denied_in_capitals="dns('ADMIN.wild.corp.example.com')",
        nul=r"dns('admin\0.wild.corp.example.com')",
        dot_in_label="dns([b'web.corp', b'example', b'com'])",
        user_info="http('x@web.corp.example.com', via='web.corp.example.com', path='/odd')",
    )
    assert list(found.values())[:4] == [WEB, WEB, WEB, NXDOMAIN]
    assert (found["nul"][1], found["dot_in_label"][1], found["user_info"]) == (0, 0, "refused")
    names = {f"{label}.corp.example.com" for label in ("mixed", "web", "xn--bcher-kva")}
    assert outside.resolver.names() <= names
    assert "/odd" not in outside.paths()


def test_wildcards_match_whole_labels_below_the_apex(guest):
    matching = ["a.wild.corp.example.com", "a.b.wild.corp.example.com"]
    others = [
        "wild.corp.example.com",
        "notwild.corp.example.com",
        "a.wild.corp.example.com.evil.example.com",
        "sub.web.corp.example.com",
    ]
    found = probe(guest, answers=f"[dns(name) for name in {matching + others}]")
    assert found["answers"] == [("NOERROR", 1)] * len(matching) + [NXDOMAIN] * len(others)


def test_a_rule_opens_or_closes_only_its_ports(guest, outside):
    found = probe(
        guest,
        bare_other="http('web.corp.example.com', 8080)",
        port_other="http('db.corp.example.com')",
        denied_port="https('plain.wild.corp.example.com')",
        bare_80="http('web.corp.example.com')",
        bare_443="https('web.corp.example.com')",
        port="banner('db.corp.example.com', 2222)",
        beside_denied_port="http('plain.wild.corp.example.com')",
    )
    assert list(found.values()) == ["refused"] * 3 + [WEB, WEB, BANNER, WEB]
    assert found.refusals() == {
        ("web.corp.example.com", 8080, "tcp", "not_allowed"),
        ("db.corp.example.com", 80, "tcp", "not_allowed"),
        ("plain.wild.corp.example.com", 443, "tcp", "denied"),
    }
    assert sorted(port for _, port in outside.connections) == [80, 80, 443, 2222]


def test_a_denied_range_also_catches_names_that_resolve_into_it(guest, outside):
    outside.resolver.records["ranged.wild.corp.example.com"] = OTHER
    found = probe(guest, answer="http('ranged.wild.corp.example.com')")
    assert found == {"answer": "refused"}
    assert [(x["reason"], x["rule"].split("/")[0]) for x in found.blocked] == [("denied", OTHER)]
    assert outside.connections == []


def test_allowing_every_name_allows_no_address_literal(create, outside):
    outside.resolver.records["absent.example.com"] = None
    found = probe(
        create(allow=["*"]),
        literal=f"http('{NEIGHBOUR}')",
        absent="dns('absent.example.com')",
        any_port="http('any.corp.example.com', 8080)",
    )
    assert found == {"literal": "refused", "absent": NXDOMAIN, "any_port": WEB}
    assert outside.reached() == {WEB}


def test_an_allowed_range_opens_literals_only(create, outside):
    outside.resolver.records["inside.corp.example.com"] = NEIGHBOUR
    found = probe(
        create(allow=["192.0.2.0/24"]),
        name="http('inside.corp.example.com')",
        other_port=f"http('{NEIGHBOUR}', 8080)",
        literal=f"http('{NEIGHBOUR}')",
    )
    assert found == {"name": "unknown name", "other_port": "refused", "literal": NEIGHBOUR}
    assert outside.connections == [(NEIGHBOUR, 80)]
    assert outside.resolver.queries == []


def test_a_sandbox_cannot_allow_what_the_operator_denies(guest, outside):
    found = probe(guest, answer="dns('banned.corp.example.com')")
    assert found == {"answer": NXDOMAIN}
    assert found.reasons() == {("banned.corp.example.com", "above_ceiling")}
    outside.assert_untouched()


@pytest.mark.heavy
def test_the_operators_list_is_a_ceiling_and_the_hosts_resolver_is_the_default(own_daemon, outside):
    api = own_daemon.start(egress={"resolvers": None, "allow": ["*.inside.corp.example.com"]})
    found = probe(
        api.create(allow=["a.inside.corp.example.com", "web.corp.example.com"]),
        both="http('a.inside.corp.example.com')",
        operator_only="http('b.inside.corp.example.com')",
        sandbox_only="http('web.corp.example.com')",
    )
    assert found == {"both": WEB, "operator_only": "unknown name", "sandbox_only": "unknown name"}
    assert found.reasons() == {
        ("b.inside.corp.example.com", "not_allowed"),
        ("web.corp.example.com", "above_ceiling"),
    }
    assert outside.host_resolver.names() == {"a.inside.corp.example.com"}
