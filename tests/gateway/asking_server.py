"""A server with prompts, resources, a log and questions, in one protocol era. Its arguments are its name and the era.

It uses only the standard library, so that it starts in milliseconds.
"""

import json
import os
import sys
import threading
import time
from queue import Queue

NAME, IS_MODERN = sys.argv[1], sys.argv[2] == "modern"
KEY = "io.modelcontextprotocol/"
CAPABILITIES = {
    "tools": {},
    "prompts": {"listChanged": True},
    "resources": {"subscribe": True},
    "logging": {},
    "completions": {},
}
state = {"subscribed": [], "listening": {}}
replies, writing = {}, threading.Lock()


def send(**message):
    with writing:
        print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def text(value):
    return {"content": [{"type": "text", "text": json.dumps(value)}]}


def ask(id, params, question):
    if not IS_MODERN:
        replies[f"q{id}"] = Queue()
        send(id=f"q{id}", **question)
        reply = replies[f"q{id}"].get()
        return text(reply.get("result") or reply["error"])
    if params.get("requestState") == "asked":
        return text(params["inputResponses"]["it"])
    return {"resultType": "input_required", "inputRequests": {"it": question}, "requestState": "asked"}


def call(id, params):
    arguments, meta = params["arguments"], params.get("_meta", {})
    if "question" in arguments:
        return ask(id, params, arguments["question"])
    for number in range(arguments.get("steps", 0)):
        time.sleep(0.2)
        send(method="notifications/progress", params={"progressToken": meta["progressToken"], "progress": number})
    level = meta.get(KEY + "logLevel") if IS_MODERN else state.get("level", "debug")
    if "log" in arguments and level in ("debug", "info"):
        send(method="notifications/message", params={"level": "info", "data": arguments["log"]})
    if arguments.get("touch") in state["subscribed"]:
        send(method="notifications/resources/updated", params={"uri": arguments["touch"], **state["listening"]})
    if "link" in arguments:
        return {"content": [{"type": "resource_link", "uri": arguments["link"], "name": "link"}]}
    capabilities = meta.get(KEY + "clientCapabilities", state.get("capabilities"))
    return text({"capabilities": capabilities, "meta": meta, "pid": os.getpid(), "subscribed": state["subscribed"]})


def result_of(id, method, params):
    introduction = {"capabilities": CAPABILITIES, "instructions": f"Use {NAME} with care."}
    match method:
        case "initialize" if not IS_MODERN:
            state["capabilities"] = params["capabilities"]
            return introduction | {"protocolVersion": "2025-11-25", "serverInfo": {"name": NAME, "version": "1"}}
        case "server/discover" if IS_MODERN:
            return introduction | {"supportedVersions": ["2026-07-28"]}
        case "tools/list":
            return {"tools": [{"name": NAME, "inputSchema": {"type": "object"}}]}
        case "tools/call":
            return call(id, params)
        case "prompts/list" if not params.get("cursor"):
            return {"prompts": [{"name": "review"}], "nextCursor": "more"}
        case "prompts/list":
            return {"prompts": [{"name": f"only_{NAME}"}], "nextCursor": ""}
        case "prompts/get" if "link" in params.get("arguments", {}):
            link = {"type": "resource_link", "name": "report", "uri": params["arguments"]["link"]}
            return {"messages": [{"role": "user", "content": link}]}
        case "prompts/get":
            return {"messages": [{"role": "user", "content": {"type": "text", "text": f"{NAME} {params['name']}"}}]}
        case "completion/complete":
            return {"completion": {"values": [NAME, params["ref"].get("name") or params["ref"]["uri"]]}}
        case "resources/list":
            return {"resources": [{"uri": uri, "name": "note"} for uri in (f"notes://{NAME}", "notes://index")]}
        case "resources/templates/list":
            return {"resourceTemplates": [{"uriTemplate": f"notes://{NAME}/{{id}}", "name": "notes"}]}
        case "resources/read":
            return {"contents": [{"uri": params["uri"], "text": NAME}]}
        case "resources/subscribe" if not IS_MODERN:
            state["subscribed"].append(params["uri"])
        case "resources/unsubscribe" if not IS_MODERN:
            state["subscribed"].remove(params["uri"])
        case "logging/setLevel" if not IS_MODERN:
            state["level"] = params["level"]
        case _:
            return None
    return {}


def serve(id, method, params):
    if method == "subscriptions/listen":
        state["listening"] = {"_meta": {KEY + "subscriptionId": id}}
        state["subscribed"] = params["notifications"].get("resourceSubscriptions", [])
        return
    result = result_of(id, method, params)
    if result is None:
        send(id=id, error={"code": -32601, "message": "Method not found"})
    else:
        send(id=id, result=result)


for line in sys.stdin:
    message = json.loads(line)
    if "method" not in message:
        replies[message["id"]].put(message)
    elif "id" in message:
        arguments = (message["id"], message["method"], message.get("params", {}))
        threading.Thread(target=serve, args=arguments, daemon=True).start()
