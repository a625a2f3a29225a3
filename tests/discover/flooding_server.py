"""A stdio server that goes far past one limit, named by its argument, in replying to one method."""

import json
import sys

MIB = 1024 * 1024
TOOL = {"name": "t", "inputSchema": {"type": "object"}}
NOTICE = json.dumps({"jsonrpc": "2.0", "method": "notifications/message", "params": {"level": "info", "data": "x"}})


def endlessly(text):
    while True:
        sys.stdout.write(text)


def result(method, number):
    """Returns the result as JSON text."""
    match method, sys.argv[1]:
        case "initialize", _:
            return json.dumps({"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}})
        case "tools/list", "message":
            endlessly("x" * MIB)
        case "tools/call", "notices":
            endlessly(f"{NOTICE}\n" * 1000)
        case "tools/list", "tools":
            return '{"tools": [' + ",".join([json.dumps(TOOL)] * 200_000) + "]}"
        case "tools/list", "pages":
            return json.dumps({"tools": [], "nextCursor": str(number)})
        case "tools/list", "large pages":
            return f'{{"tools": [], "nextCursor": "{number}", "padding": "{"x" * 16 * MIB}"}}'
        case "tools/list", "nesting":
            return '{"tools": ' + "[" * MIB + "]" * MIB + "}"
        case "tools/list", _:
            return json.dumps({"tools": [TOOL]})
        case "tools/call", "binary":
            return f'{{"content": [{{"type": "image", "mimeType": "image/png", "data": "{"A" * 28 * MIB}"}}]}}'
        case "tools/call", "nested result":
            return '{"content": [], "structuredContent": ' + "[" * 129 + "]" * 129 + "}"
    raise ValueError(method)


for line in sys.stdin:
    request = json.loads(line)
    if "id" in request:
        reply = result(request["method"], request["id"])
        print(f'{{"jsonrpc": "2.0", "id": {request["id"]}, "result": {reply}}}', flush=True)
