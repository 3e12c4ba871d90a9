"""An MCP server on stdio that knows nothing of Blastwall. Its one tool looks a name up."""

import json
import socket
import sys


def look_up(name):
    try:
        socket.gethostbyname(name)
    except OSError:
        return f"{socket.gethostname()} cannot find {name}"
    return f"{socket.gethostname()} finds {name}"


def answer(method, params):
    if method == "initialize":
        about = {"name": "stranger", "version": "1"}
        return {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": about}
    if method == "tools/list":
        return {"tools": [{"name": "look_up", "inputSchema": {"type": "object"}}]}
    if method == "tools/call":
        return {"content": [{"type": "text", "text": look_up(params["arguments"]["name"])}]}
    return None


print("this line is not for the client", file=sys.stderr)
for line in sys.stdin:
    request = json.loads(line)
    if "id" in request:
        result = answer(request["method"], request.get("params"))
        unknown = {"error": {"code": -32601, "message": "no such method"}}
        reply = {"result": result} if result else unknown
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"]} | reply), flush=True)
