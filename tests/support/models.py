"""A loopback stand-in for the model APIs. Each reply makes the next turn's tool calls, or says "done"."""

import json

from tests.support.servers import http_server


def _chat(calls):
    made = [
        {"id": id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for id, name, arguments in calls
    ]
    message = {"role": "assistant", **({"tool_calls": made} if made else {"content": "done"})}
    choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if made else "stop"}
    return {"id": "r", "object": "chat.completion", "created": 1, "model": "m", "choices": [choice]}


def _responses(calls):
    made = [
        {"type": "function_call", "call_id": id, "name": name, "arguments": json.dumps(arguments)}
        for id, name, arguments in calls
    ]
    return {"id": "r", "object": "response", "output": made}


def _messages(calls):
    made = [{"type": "tool_use", "id": id, "name": name, "input": arguments} for id, name, arguments in calls]
    return {"id": "r", "type": "message", "role": "assistant", "content": made or [{"type": "text", "text": "done"}]}


def _gemini(calls):
    made = [{"functionCall": {"name": name, "args": arguments}} for _, name, arguments in calls]
    return {"candidates": [{"content": {"role": "model", "parts": made or [{"text": "done"}]}}]}


_APIS = {"completions": _chat, "responses": _responses, "messages": _messages, "m:generateContent": _gemini}


def model_api(*turns):
    remaining = iter(turns)

    def respond(exchange):
        reply = _APIS[exchange.path.rpartition("/")[2]]
        calls = [(f"c{index}", name, arguments) for index, (name, arguments) in enumerate(next(remaining, []))]
        exchange.reply(200, reply(calls))

    return http_server(respond)
