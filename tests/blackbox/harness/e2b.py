"""Points E2B's SDKs at a daemon. Without each of these, they would call a public host."""


def environment(api):
    return {
        "E2B_API_URL": api.url,
        "E2B_SANDBOX_URL": api.url,
        "E2B_VOLUME_API_URL": api.url,
        "E2B_DOMAIN": f"localhost:{api.port}",
        "E2B_API_KEY": api.key,
    }


def point_at(api, monkeypatch):
    for name, value in environment(api).items():
        monkeypatch.setenv(name, value)
