"""Times ingest through a real `crux local`, on every wire. Run: python -m benchmarks.ingest"""

import json
import selectors
import socket
import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from http.client import HTTPConnection
from itertools import count
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import TypeVar

import grpc
import msgspec
import psutil
from opentelemetry.proto.trace.v1.trace_pb2 import TracesData

from benchmarks.million import fill
from crux_local.store.database import size_on_disk
from tests.support.site import JSON, PROTOBUF, Site, crux
from tests.support.spans import CruxRun, Span, new_id, otlp_json, protobuf, record_batch, sdk_request, tool

T = TypeVar("T")

SPANS = 40_000
ROUNDS = 3
SENDERS = 8
# What an OpenTelemetry SDK and the Crux runtime send at most in one request.
SPANS_A_BATCH, RECORDS_A_BATCH = 512, 50


def agent_runs(random: Random) -> Iterator[CruxRun]:
    """Of 4 to 18 spans each, over 24 servers with 25 tools. One call in forty fails."""
    tools = [tool(f"action_{n}", f"Does job {n}.", **{f"field_{n}": "string"}) for n in range(25)]
    for start in count(0, 500):
        run, server = CruxRun(random.choice(("triage", "billing")), start), f"service-{random.randrange(24)}"
        run.discover(server, tools, f"{server}_")
        for _ in range(random.randrange(8)):
            run.chat(random.randrange(20_000), random.randrange(1000))
            failure = {"status": "error", "error": "timed out"} if random.random() < 0.025 else {}
            run.call(server, random.choice(tools)["name"], **failure)
        run.chat(random.randrange(20_000), random.randrange(1000))
        yield run


def distinct_values(random: Random) -> Iterator[list[Span]]:
    """Web traces in which no value comes twice, so that nothing can be remembered."""
    while True:
        root = Span("request")
        children = [
            root.child(f"GET /orders/{random.randrange(10**9)}", {
                "url.full": f"https://shop.example/orders/{random.randrange(10**9)}?cursor={new_id()}",
                "client.address": ".".join(str(random.randrange(256)) for _ in range(4)), "user.id": new_id(),
                "order.note": f"Leave at door {random.randrange(10**9)}", "order.total": random.random(),
                "http.response.body.size": random.randrange(10**9), "request.id": new_id(16).upper(),
            })
            for _ in range(9)
        ]  # fmt: skip
        yield [*children, root]


def large_attributes(random: Random) -> Iterator[list[Span]]:
    """Model calls that each carry about 16 kB of messages."""
    while True:
        root = Span("agent")
        messages = [{"role": "user", "content": f"{random.random()} and so on, " * 25} for _ in range(20)]
        sent = {"gen_ai.input.messages": json.dumps(messages), "gen_ai.request.model": "model-a"}
        yield [*(root.child("chat", sent | {"output.value": f"{new_id()} " * 100}) for _ in range(4)), root]


def bare_requests() -> Iterator[list[Span]]:
    """The official Python SDK with no span around its requests, so that each is a trace to be joined."""
    for session in count():
        methods = ["server/discover", "tools/list", *["tools/call"] * 6]
        yield [
            sdk_request(method, n + 1, 100 * session + 10 * n, tool="count" * (n > 1), process=f"client-{session % 4}")
            for n, method in enumerate(methods)
        ]


def take(groups: Iterator[list[T]], total: int) -> list[T]:
    items: list[T] = []
    while len(items) < total:
        items += next(groups)
    return items[:total]


def batches(items: list[T], size: int, encode: Callable[[list[T]], bytes]) -> list[bytes]:
    return [encode(items[first : first + size]) for first in range(0, len(items), size)]


def timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def bare_loop(bodies: Sequence[bytes]) -> float:
    """The least that any store must do: parse, and insert a row a span. No HTTP, redaction or meaning."""

    def store(body: bytes) -> None:
        scopes = (scope for resource in TracesData.FromString(body).resource_spans for scope in resource.scope_spans)
        rows = []
        for span in (span for scope in scopes for span in scope.spans):
            attributes = {}
            for pair in span.attributes:
                value = pair.value
                attributes[pair.key] = value.string_value or getattr(value, value.WhichOneof("value"))
            times = (span.start_time_unix_nano, span.end_time_unix_nano)
            rows.append((span.trace_id + span.span_id, span.parent_span_id, span.name, *times, encode(attributes)))
        with db:
            db.executemany("INSERT OR IGNORE INTO spans VALUES (?, ?, ?, ?, ?, ?)", rows)

    encode = msgspec.json.Encoder().encode
    with TemporaryDirectory() as folder, closing(sqlite3.connect(Path(folder, "bare.db"))) as db:
        db.execute("PRAGMA journal_mode = WAL")
        db.execute("CREATE TABLE spans (id UNIQUE, parent, name, started, ended, attributes)")
        return timed(lambda: [store(body) for body in bodies])


@contextmanager
def empty_site(env: dict[str, str] | None = None) -> Iterator[Site]:
    with TemporaryDirectory() as folder, Site(Path(folder), "--otlp-grpc-port", "0", env=env) as site:
        with grpc.insecure_channel(site.said["otlp_grpc"].removeprefix("http://")) as channel:
            grpc.channel_ready_future(channel).result(30)
        site.api("/status")
        time.sleep(1.5)  # for what it loads in the background after a start
        yield site


def post_all(site: Site, bodies: Sequence[bytes], headers: dict[str, str], path: str = "/v1/traces") -> None:
    with closing(HTTPConnection("127.0.0.1", site.port)) as connection:
        for body in bodies:
            connection.request("POST", path, body, headers)
            reply = connection.getresponse()
            text = reply.read()
            assert reply.status < 300 and b"rejected" not in text, text


def call_all(site: Site, bodies: Sequence[bytes]) -> None:
    with grpc.insecure_channel(site.said["otlp_grpc"].removeprefix("http://")) as channel:
        export = channel.unary_unary("/opentelemetry.proto.collector.trace.v1.TraceService/Export")
        for body in bodies:
            export(body)


def post_at_once(site: Site, bodies: Sequence[bytes]) -> None:
    """From plain sockets, as an HTTP library would be slower than the server."""
    head = b"POST /v1/traces HTTP/1.1\r\nhost: 127.0.0.1:%d\r\ncontent-type: application/x-protobuf\r\n" % site.port
    requests = (head + b"content-length: %d\r\n\r\n%s" % (len(body), body) for body in bodies)
    with selectors.DefaultSelector() as waiting:
        for _ in range(SENDERS):
            sender = socket.create_connection(("127.0.0.1", site.port))
            waiting.register(sender, selectors.EVENT_READ, sender)
            sender.sendall(next(requests))
        while waiting.get_map():
            for key, _ in waiting.select():
                reply = key.data.recv(4096)
                assert reply.startswith(b"HTTP/1.1 200") and reply.endswith(b"\r\n\r\n"), reply
                if request := next(requests, None):
                    key.data.sendall(request)
                else:
                    waiting.unregister(key.data).data.close()


def served(send: Callable[[Site], object], env: dict[str, str] | None = None) -> float:
    with empty_site(env) as site:
        return timed(lambda: send(site))


def imported(content: bytes) -> float:
    """The whole command, its start included."""
    with TemporaryDirectory() as folder:
        Path(folder, "traces").write_bytes(content)
        return timed(lambda: crux("import", "traces", "--db", "local.db", cwd=folder, check=True))


def best_rates(trials: dict[str, tuple[int, Callable[[], float]]]) -> dict[str, float]:
    """The trials take turns, so that a busy spell on the machine does not fall on one of them alone."""
    rounds = [{name: size / trial() for name, (size, trial) in trials.items()} for _ in range(ROUNDS)]
    return {name: max(rates[name] for rates in rounds) for name in trials}


def posted(bodies: list[bytes], headers: dict[str, str] = PROTOBUF, path: str = "/v1/traces") -> Callable[[], float]:
    return partial(served, partial(post_all, bodies=bodies, headers=headers, path=path))


def wires(spans: list[Span], bodies: list[bytes]) -> Iterator[tuple[str, str, str]]:
    records = take((run.records() for run in agent_runs(Random(2))), SPANS // 2)
    record_bodies = batches(records, RECORDS_A_BATCH, record_batch)

    def post_and_search(site: Site) -> None:
        post_all(site, bodies, PROTOBUF)
        site.runs(q="billing")

    others = {
        "Protobuf, until a search has answered": (SPANS, partial(served, post_and_search)),
        "OTLP JSON": (SPANS, posted(batches(spans, SPANS_A_BATCH, otlp_json), JSON)),
        "gRPC": (SPANS, partial(served, partial(call_all, bodies=bodies))),
        "Crux records": (len(records), posted(record_bodies, JSON, "/api/observability/records")),
        "crux import": (SPANS, partial(imported, b"".join(bodies))),
    }
    rates = best_rates({"bare": (SPANS, partial(bare_loop, bodies)), "protobuf": (SPANS, posted(bodies))} | others)
    rate = rates["protobuf"]
    yield "Protobuf over HTTP", f"{rate:,.0f} spans/s, {rate / rates['bare']:.2f} of a bare loop", "0.6 of it"
    for name in others:
        yield name, f"{rates[name]:,.0f}/s, {rates[name] / rate:.2f} of protobuf", "0.5 of it"


def other_shapes(spans: list[Span]) -> Iterator[tuple[str, str, str]]:
    shapes = {
        "No value repeated": take(distinct_values(Random(3)), SPANS // 2),
        "16 kB of attributes a span": take(large_attributes(Random(4)), SPANS // 10),
        "Requests with no root span": take(bare_requests(), SPANS // 4),
    }
    for name, shape in shapes.items():
        bodies = batches(shape, SPANS_A_BATCH, protobuf)
        rates = best_rates({"bare": (len(shape), partial(bare_loop, bodies)), "ours": (len(shape), posted(bodies))})
        yield name, f"{rates['ours']:,.0f} spans/s, {rates['ours'] / rates['bare']:.2f} of a bare loop", "–"
    singles = batches(spans[: SPANS // 8], 1, protobuf)
    [rate] = best_rates({"singles": (len(singles), partial(served, partial(post_at_once, bodies=singles)))}).values()
    yield f"One-span requests, {SENDERS} senders", f"{rate:,.0f}/s", "1,500/s"


def at_a_million(bodies: list[bytes]) -> Iterator[tuple[str, str, str]]:
    share, empty, full = len(bodies) // ROUNDS, [], []
    with empty_site() as site:
        fill(site)
        for part in (bodies[n * share : (n + 1) * share] for n in range(ROUNDS)):
            empty.append(posted(part)())
            full.append(timed(partial(post_all, site, part, PROTOBUF)))
        site.http.get("/api/runs?q=billing", timeout=600).raise_for_status()  # waits for the search index
        stored, memory = site.api("/status")["spans"], psutil.Process(site.process.pid).memory_info().rss
        yield f"Protobuf at {stored:,} spans", f"{min(empty) / min(full):.2f} of the rate when empty", "0.8 of it"
        yield "Memory after all those", f"{memory / 1e6:.0f} MB", "150 MB"
        yield "Disk, WAL included", f"{size_on_disk(Path(site.said['database'])) / stored:.0f} bytes a span", "1,000"


def measure() -> Iterator[tuple[str, str, str]]:
    spans = take((run.otel() for run in agent_runs(Random(1))), SPANS)
    bodies = batches(spans, SPANS_A_BATCH, protobuf)
    yield from wires(spans, bodies)
    yield from other_shapes(spans)
    yield from at_a_million(bodies)


if __name__ == "__main__":
    for row in measure():
        print(*row, sep=" | ", flush=True)
