"""A daemon that must go through a company's HTTP proxy keeps the same policy in front of it."""

import json
from urllib.parse import quote

from harness.company_proxy import PASSWORD, REFUSED_PORT, USER
from harness.lifecycle import reaches
from harness.outside import BANNER_PORT, OTHER, PROXY_PORT, UNTRUSTED_PORT, WEB
from harness.policy import API, ELSEWHERE, URL, Secret, basic, bearer, curl

PROXY = f"http://{USER}:{quote(PASSWORD)}@{OTHER}:{PROXY_PORT}"
DIRECT = "direct.corp.example.com"


def test_only_what_the_policy_allows_goes_to_the_upstream_proxy(own_daemon, outside):
    api = own_daemon.start(egress={"proxy": PROXY, "no_proxy": [DIRECT]})
    secret = Secret(api).store()
    ports = (443, UNTRUSTED_PORT, REFUSED_PORT)
    seen = [{"host": f"{API}:{port}", "methods": ["GET"]} for port in ports]
    allow = [*seen, ELSEWHERE, f"{ELSEWHERE}:{BANNER_PORT}", DIRECT, "stray.example.com"]
    sandbox = api.create(policy={"egress": {"allow": allow}, "secrets": {"TOKEN": secret.name}})

    urls = [f"{bearer()} {URL}/", f"https://{ELSEWHERE}/", f"http://{ELSEWHERE}/"]
    replies = curl(sandbox, *urls, f"https://{DIRECT}/")
    assert [reply.body for reply in replies] == [OTHER, OTHER, OTHER, WEB]
    assert reaches(sandbox, ELSEWHERE)
    assert outside.proxied == [
        f"CONNECT {WEB}:443",
        f"CONNECT {WEB}:443",
        f"GET http://{ELSEWHERE}/",
        f"CONNECT {WEB}:{BANNER_PORT}",
    ]
    assert outside.header("Authorization")[0] == f"Bearer {secret.value}"
    assert not any(outside.header("Proxy-Authorization"))

    outside.reset()
    refused = curl(
        sandbox,
        f"-X DELETE {URL}/",
        "https://unnamed.corp.example.com/",
        "https://stray.example.com/",
        f"{URL}:{UNTRUSTED_PORT}/",
        f"{URL}:{REFUSED_PORT}/",
    )
    assert refused.statuses() == [403, 0, 0, 502, 502]
    assert refused.reasons() == {"not_allowed", "private_address"}
    assert outside.proxied == [f"CONNECT {WEB}:{port}" for port in ports[1:]]
    assert (outside.requests, outside.reached()) == ([], {OTHER})

    told = own_daemon.log.read_text() + json.dumps(sandbox.events()) + str(refused)
    for form in (PASSWORD, quote(PASSWORD), basic(f"{USER}:{PASSWORD}")):
        assert form not in told
    secret.delete().expect(204)


def test_the_operator_can_leave_lookups_to_the_upstream_proxy(own_daemon, outside):
    sandbox = own_daemon.start(egress={"proxy": PROXY, "proxy_resolves": True}).create(allow=[API])
    assert curl(sandbox, f"{URL}/", f"https://{ELSEWHERE}/").statuses() == [200, 0]
    assert (outside.proxied, outside.resolver.queries) == ([f"CONNECT {API}:443"], [])
