"""One HTTP server on loopback that stands in for a model provider and for an OTLP receiver."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from uuid import uuid4

from opentelemetry.proto.trace.v1.trace_pb2 import TracesData

ANSWER = "Done, CANARY_answer"


def chat_completion(calls, tokens_in, tokens_out, *, streamed):
    tool_calls = [
        {"index": n, "id": uuid4().hex, "type": "function", "function": {"name": name, "arguments": json.dumps(given)}}
        for n, (name, given) in enumerate(calls)
    ]
    message = {"role": "assistant", "tool_calls": tool_calls} if calls else {"role": "assistant", "content": ANSWER}
    finish = {"index": 0, "finish_reason": "tool_calls" if calls else "stop"}
    usage = {"prompt_tokens": tokens_in, "completion_tokens": tokens_out, "total_tokens": tokens_in + tokens_out}
    head = {"id": uuid4().hex, "created": 1, "model": "gpt-4o"}
    if not streamed:
        return head | {"object": "chat.completion", "choices": [finish | {"message": message}], "usage": usage}
    head["object"] = "chat.completion.chunk"
    deltas = [message | {"tool_calls": [call]} for call in tool_calls] or [message]
    return [
        *(head | {"choices": [{"index": 0, "delta": delta}]} for delta in deltas),
        head | {"choices": [finish | {"delta": {}}]},
        head | {"choices": [], "usage": usage},
    ]


def response(calls, tokens_in, tokens_out):
    items = [
        {"type": "function_call", "call_id": uuid4().hex, "name": name, "arguments": json.dumps(given)}
        for name, given in calls
    ]
    text = {"type": "output_text", "text": ANSWER, "annotations": []}
    items = items or [{"type": "message", "role": "assistant", "content": [text]}]
    return {
        "id": uuid4().hex,
        "object": "response",
        "created_at": 1,
        "model": "gpt-4o",
        "status": "completed",
        "output": [item | {"id": uuid4().hex, "status": "completed"} for item in items],
        "usage": {
            "input_tokens": tokens_in,
            "output_tokens": tokens_out,
            "total_tokens": tokens_in + tokens_out,
            "input_tokens_details": {"cached_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": 0},
        },
    }


def gemini_content(calls, tokens_in, tokens_out):
    parts = [{"functionCall": {"name": name, "args": given}} for name, given in calls] or [{"text": ANSWER}]
    return {
        "candidates": [{"content": {"role": "model", "parts": parts}, "finishReason": "STOP"}],
        "usageMetadata": {
            "promptTokenCount": tokens_in,
            "candidatesTokenCount": tokens_out,
            "totalTokenCount": tokens_in + tokens_out,
        },
    }


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.read_body()
        if self.path == "/v1/traces":
            self.server.traces.MergeFromString(body)
            self.reply("application/x-protobuf", "")
            return
        answer = self.server.answer(self.path, json.loads(body))
        if isinstance(answer, list):
            events = [*map(json.dumps, answer), "[DONE]"]
            self.reply("text/event-stream", "".join(f"data: {event}\n\n" for event in events))
        else:
            self.reply("application/json", json.dumps(answer))

    def read_body(self):
        if "Content-Length" in self.headers:
            return self.rfile.read(int(self.headers["Content-Length"]))
        body = b""
        while True:  # Node's exporter sends chunks.
            size = int(self.rfile.readline(), 16)
            body += self.rfile.read(size + 2)[:-2]
            if size == 0:
                return body

    def reply(self, content_type, text):
        self.send_response(200)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *arguments):
        pass


class StandIns(ThreadingHTTPServer):
    """The model asks for the calls of each turn in order, and then answers in words."""

    def __init__(self, turns):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.turns = list(turns)
        self.traces = TracesData()
        self.tokens = {"model_calls": 0, "input": 0, "output": 0}
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def answer(self, path, request):
        calls = self.turns.pop(0) if self.turns else []
        # Each call costs a different amount, so that counting the wrong one shows in the sum.
        self.tokens["model_calls"] += 1
        tokens_in, tokens_out = 100 * self.tokens["model_calls"], 10 + self.tokens["model_calls"]
        self.tokens["input"] += tokens_in
        self.tokens["output"] += tokens_out
        if path.endswith("/responses"):
            return response(calls, tokens_in, tokens_out)
        if ":generateContent" in path:
            return gemini_content(calls, tokens_in, tokens_out)
        return chat_completion(calls, tokens_in, tokens_out, streamed=request.get("stream"))
