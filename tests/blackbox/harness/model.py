"""Calls tools as a model's host does: through the official MCP client, here without `async`.

The client is imported on first use, since that takes long in the lab.
"""

import contextlib
import re
from urllib.parse import urlencode

from . import tier


class Model:
    def __init__(self, portal, client):
        self._portal = portal
        self._client = client
        self.called = set()
        self.sandbox_id = None

    @property
    def version(self):
        return self._client.protocol_version

    def tools(self):
        return {tool.name: tool for tool in self._portal.call(self._client.list_tools).tools}

    def begin(self, tool, /, **arguments):
        """The call's future. Cancelling that cancels the call."""
        self.called.add(tool)
        return self._portal.start_task_soon(self._client.call_tool, tool, arguments)

    def finish(self, call, *, fails=False):
        """Its text, less the line that announces a new sandbox, which becomes `news`."""
        result = call.result()
        (content,) = result.content
        assert result.is_error == fails, content.text
        news = re.match(r"\[(.*(?:Started s|\. S)andbox (\w{32}).*)\]\n", content.text)
        self.news = news and news[1]
        if news:
            self.sandbox_id = news[2]
        return content.text[news.end() if news else 0 :]

    def __call__(self, tool, /, **arguments):
        return self.finish(self.begin(tool, **arguments))

    def refusal(self, tool, /, **arguments):
        return self.finish(self.begin(tool, **arguments), fails=True)

    def run(self, command, **arguments):
        """The standard output of a command that must succeed."""
        text = self("run", command=command, wait_seconds=tier.PATIENCE, **arguments)
        found = re.fullmatch(r"(?:<stdout>\n(.*)\n</stdout>\n)?exit code 0", text, re.DOTALL)
        assert found, text
        return found[1]


def handle(text):
    return re.search(r"still running\. .* handle (\S+)", text)[1]


@contextlib.contextmanager
def _connected(transport, mode):
    from anyio.from_thread import start_blocking_portal
    from mcp import Client

    with (
        start_blocking_portal() as portal,
        portal.wrap_async_context_manager(Client(transport, mode=mode)) as client,
    ):
        yield Model(portal, client)


def over_stdio(api, home, *arguments, mode="auto", **variables):
    """`arguments` follow `blastwall`. The mode `legacy` opens with the `initialize` handshake."""
    from mcp import StdioServerParameters, stdio_client

    env = tier.environment(home, BLASTWALL_URL=api.url, BLASTWALL_API_KEY=api.key, **variables)
    server = StdioServerParameters(command=str(tier.BIN), args=list(arguments), env=env, cwd=home)
    return _connected(stdio_client(server), mode)


def over_http(api, *, mode="auto", headers=None, **query):
    import httpx2
    from mcp.client.streamable_http import streamable_http_client

    @contextlib.asynccontextmanager
    async def transport():
        sent = {"Authorization": f"Bearer {api.key}"} | (headers or {})
        url = f"{api.url}/mcp?{urlencode(query)}"
        async with (
            httpx2.AsyncClient(headers=sent, timeout=2 * tier.PATIENCE, trust_env=False) as http,
            streamable_http_client(url, http_client=http) as streams,
        ):
            yield streams

    return _connected(transport(), mode)
