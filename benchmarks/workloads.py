"""The spans and tool listings that the benchmarks send."""

import json
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, count, islice
from random import Random
from typing import Any, TypeVar

from tests.support.crux_runs import CruxRun, tool
from tests.support.spans import Span, new_id, protobuf, sdk_request

T = TypeVar("T")
Tool = dict[str, Any]

# The most that an OpenTelemetry SDK sends in one request.
SPANS_PER_REQUEST = 512


def agent_runs() -> Iterator[CruxRun]:
    """Runs of 4 to 18 spans, over 24 servers with 25 tools each. One call in forty fails."""
    random = Random(1)
    tools = [tool(f"action_{n}", f"Does job {n}.", **{f"field_{n}": "string"}) for n in range(25)]
    for start in count(0, 500):
        run = CruxRun(random.choice(("triage", "billing")), start)
        server = f"service-{random.randrange(24)}"
        run.discover(server, tools, f"{server}_")
        for _ in range(random.randrange(8)):
            run.chat(random.randrange(20_000), random.randrange(1000))
            failure = {"status": "error", "error": "timed out"} if random.random() < 0.025 else {}
            run.call(server, random.choice(tools)["name"], **failure)
        run.chat(random.randrange(20_000), random.randrange(1000))
        yield run


def usual_spans(total: int) -> list[Span]:
    """The same work at each call, under new ids."""
    return take((run.otel() for run in agent_runs()), total)


def traces_without_repeats() -> Iterator[list[Span]]:
    """Web traces in which no value comes twice, so that no cache can help."""
    random = Random(3)
    while True:
        root = Span("request")
        for _ in range(9):
            attributes = {
                "url.full": f"https://shop.example/orders/{random.randrange(10**9)}?cursor={new_id()}",
                "client.address": ".".join(str(random.randrange(256)) for _ in range(4)),
                "user.id": new_id(),
                "order.note": f"Leave at door {random.randrange(10**9)}",
                "order.total": random.random(),
                "http.response.body.size": random.randrange(10**9),
                "request.id": new_id(16).upper(),
            }
            yield [root.child(f"GET /orders/{random.randrange(10**9)}", attributes)]
        yield [root]


def traces_with_large_attributes() -> Iterator[list[Span]]:
    """Model calls that each carry about 16 kB of messages."""
    random = Random(4)
    while True:
        root = Span("agent")
        messages = [{"role": "user", "content": f"{random.random()} and so on, " * 25} for _ in range(20)]
        sent = {"gen_ai.input.messages": json.dumps(messages), "gen_ai.request.model": "model-a"}
        calls = [root.child("chat", sent | {"output.value": f"{new_id()} " * 100}) for _ in range(4)]
        yield [*calls, root]


def sessions_without_a_root() -> Iterator[list[Span]]:
    """The official Python SDK with no span around its requests, so that each request is a trace to be joined."""
    methods = ["server/discover", "tools/list", *["tools/call"] * 6]
    for session in count():
        for n, method in enumerate(methods):
            start = 100 * session + 10 * n
            name = "count" if method == "tools/call" else ""
            yield [sdk_request(method, n + 1, start, tool=name, process=f"client-{session % 4}")]


def take(groups: Iterable[list[T]], total: int) -> list[T]:
    return list(islice(chain.from_iterable(groups), total))


def request_bodies(
    items: list[T], encode: Callable[[list[T]], bytes] = protobuf, per_request: int = SPANS_PER_REQUEST
) -> list[bytes]:
    return [encode(items[first : first + per_request]) for first in range(0, len(items), per_request)]


def search_tool(number: int) -> Tool:
    """A definition of ordinary size, whose schema is like no other number's."""
    properties = {
        "query": {"type": "string", "description": f"What to look for in collection {number}.", "maxLength": 200},
        "limit": {"type": "integer", "minimum": 1, "maximum": 100 + number, "default": 10},
        "order": {"type": "string", "enum": ["newest", "oldest", "best"]},
        "filter": {
            "type": "object",
            "properties": {
                "tags": {"type": "array", "items": {"type": "string"}},
                f"owner_{number}": {"anyOf": [{"type": "string"}, {"type": "null"}]},
            },
        },
    }
    schema = {"type": "object", "properties": properties, "required": ["query", "order"]}
    return {"name": f"search_{number}", "description": f"Search collection {number}.", "inputSchema": schema}


def search_tools(total: int) -> list[Tool]:
    return [search_tool(number) for number in range(total)]
