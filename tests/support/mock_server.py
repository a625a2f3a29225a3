"""An MCP server in the standard library alone, so that it starts in milliseconds and can misbehave.

As a script it serves stdio, and its argument is the path of a JSON file of settings:
  tools        the tool list            pages       {cursor or "first": page, or "error"}
  era          "handshake" or "modern"  versions    what it claims to speak
  log          a file that gets a line for each call and cancellation
  start_delay  seconds                  noise       {method: text printed before the reply}
  exit_on      {method: exit code}      hang_on     methods that get no reply
  stderr       text to print at start   pid_file    gets its pid, and any grandchild's
  stubborn     ignore EOF and SIGTERM   grandchild  start a process that holds its pipes
  replies      {method: result}         errors      {method: JSON-RPC error}

A call is answered with its arguments, or with the `reply` argument as the whole result.
An `announce` argument sends a change notice; in the modern era, set `list_changed` to offer them.
"""

import json
import os
import signal
import sys
import time

MODERN = "2026-07-28"


def tool(name, schema=None, **fields):
    schema = schema or {"type": "object", "properties": {"text": {"type": "string"}}}
    return {"name": name, "description": f"The {name} tool.", "inputSchema": schema, **fields}


def log(settings, entry):
    if "log" in settings:
        with open(settings["log"], "a") as file:  # noqa: PTH123
            file.write(json.dumps(entry) + "\n")


def answer(settings, request):
    """The JSON-RPC reply to a message, or None."""
    method, params = request.get("method"), request.get("params", {})
    if method in ("tools/call", "notifications/cancelled"):
        log(settings, {"method": method, **params})
    if "id" not in request or method is None or method in settings.get("hang_on", ()):
        return None
    return {"jsonrpc": "2.0", "id": request["id"], **outcome(settings, method, params)}


def outcome(settings, method, params):
    modern = settings.get("era") == "modern"
    versions = settings.get("versions", [MODERN if modern else "2025-06-18"])
    info = {"name": "mock", "version": "1.0"}
    if method in settings.get("errors", {}):
        return {"error": settings["errors"][method]}
    if method in settings.get("replies", {}):
        return {"result": settings["replies"][method]}
    if modern and params.get("_meta", {}).get("io.modelcontextprotocol/protocolVersion") not in versions:
        data = {"supported": versions, "requested": params.get("protocolVersion", MODERN)}
        return {"error": {"code": -32022, "message": "Unsupported protocol version", "data": data}}
    if method == "initialize":
        return {"result": {"protocolVersion": versions[0], "capabilities": {"tools": {}}, "serverInfo": info}}
    if method == "server/discover" and modern:
        meta = {"io.modelcontextprotocol/serverInfo": info}
        tools = {"listChanged": settings.get("list_changed", False)}
        return {"result": {"supportedVersions": versions, "capabilities": {"tools": tools}, "_meta": meta}}
    if method == "tools/list":
        pages = settings.get("pages", {"first": {"tools": settings.get("tools", [tool("echo")])}})
        page = pages[params.get("cursor", "first")]
        return {"error": {"code": -32603, "message": "no page"}} if page == "error" else {"result": page}
    if method == "tools/call":
        arguments = params.get("arguments", {})
        return {"result": arguments.get("reply", {"content": [{"type": "text", "text": json.dumps(arguments)}]})}
    return {"error": {"code": -32601, "message": "Method not found"}}


def send(message):
    print(json.dumps(message), flush=True)


def notify(about, params):
    send({"jsonrpc": "2.0", "method": f"notifications/{about}", "params": params})


def exit_with(code):
    """A negative code is a signal to die of."""
    if code >= 0:
        sys.exit(code)
    os.kill(os.getpid(), -code)


def serve(settings):
    listener = None if settings.get("era") == "modern" else {}
    pids = [os.getpid()]
    if settings.get("stubborn"):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if settings.get("grandchild"):
        pids.append(os.spawnvp(os.P_NOWAIT, "sleep", ["sleep", "120"]))
    if "pid_file" in settings:
        with open(settings["pid_file"], "a") as file:  # noqa: PTH123
            file.write("".join(f"{pid}\n" for pid in pids))
    print(settings.get("stderr", "").format(env=os.environ, argv=sys.argv, cwd=os.getcwd()), file=sys.stderr)  # noqa: PTH109
    time.sleep(settings.get("start_delay", 0))
    for line in sys.stdin:
        request = json.loads(line)
        method, params = request.get("method"), request.get("params", {})
        print(settings.get("noise", {}).get(method, ""), end="", flush=True)
        if method in settings.get("exit_on", {}):
            exit_with(settings["exit_on"][method])
        token = params.get("_meta", {}).get("progressToken")
        if token is not None:
            notify("progress", {"progressToken": token, "progress": 1, "total": 2})
        if method == "subscriptions/listen":
            listener = {"_meta": {"io.modelcontextprotocol/subscriptionId": request["id"]}}
            notify("subscriptions/acknowledged", listener | {"notifications": params["notifications"]})
            continue
        if params.get("arguments", {}).get("announce") and listener is not None:
            notify("tools/list_changed", listener)
        reply = answer(settings, request)
        if reply:
            send(reply)
    if settings.get("stubborn"):
        time.sleep(120)


if __name__ == "__main__":
    with open(sys.argv[1]) as file:  # noqa: PTH123
        serve(json.load(file))
