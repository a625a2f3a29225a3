"""Times ingest through a real `crux local`, in every format and for several shapes of traffic."""

import selectors
import socket
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from http.client import HTTPConnection

import grpc
import msgspec
from opentelemetry.proto.trace.v1.trace_pb2 import Span, TracesData

from benchmarks import workloads
from benchmarks.bench import Bench
from benchmarks.tables import Row, row
from benchmarks.timing import time_command, timed, wait_for_search_index, wait_until_idle
from benchmarks.workloads import request_bodies, take
from tests.support.crux_runs import record_batch
from tests.support.site import JSON, PROTOBUF, Site
from tests.support.spans import otlp_json

SPANS = 20_000
_SENDERS = 8
# The most that the Crux runtime sends in one request.
_RECORDS_PER_REQUEST = 50
_GRPC_EXPORT = "/opentelemetry.proto.collector.trace.v1.TraceService/Export"

Send = Callable[[Site, list[bytes]], None]


@dataclass
class Trial:
    """One way to store a number of items. `run` does it once, and returns the seconds that it took."""

    items: int
    run: Callable[[], float]
    # The least share of the usual rate that it should reach.
    target: float | None = None


def measure(bench: Bench) -> Iterator[Row]:
    spans = workloads.usual_spans(bench.scaled(SPANS))
    bodies = request_bodies(spans)
    single_spans = request_bodies(spans[: len(spans) // 6], per_request=1)
    compared = _other_formats(bench, spans) | _other_shapes(bench)
    trials = {
        "bare loop": Trial(len(spans), partial(_time_bare_loop, bench, bodies)),
        "usual": Trial(len(spans), partial(time_on_new_site, bench, post_each, bodies)),
        "single spans": Trial(len(single_spans), partial(time_on_new_site, bench, _post_at_once, single_spans)),
    }
    rates = best_rates(bench, trials | compared)

    usual = rates["usual"]
    share = usual / rates["bare loop"]
    measured = f"{usual:,.0f} spans/s, {share:.2f} of a bare loop"
    yield row("Protobuf over HTTP: the usual rate", measured, "0.6 of it", is_met=share >= 0.6)
    for name, trial in compared.items():
        share = rates[name] / usual
        measured = f"{rates[name]:,.0f}/s, {share:.2f} of the usual rate"
        if trial.target is None:
            yield row(name, measured)
        else:
            yield row(name, measured, f"{trial.target} of it", is_met=share >= trial.target)
    rate = rates["single spans"]
    yield row(f"One-span requests, {_SENDERS} senders", f"{rate:,.0f}/s", "1,500/s", is_met=rate >= 1500)


def _other_formats(bench: Bench, spans: list) -> dict[str, Trial]:
    bodies = request_bodies(spans)
    records = take((run.records() for run in workloads.agent_runs()), len(spans) // 2)
    record_bodies = request_bodies(records, record_batch, _RECORDS_PER_REQUEST)
    post_json = partial(post_each, headers=JSON)
    post_records = partial(post_json, path="/api/observability/records")

    def trial(send: Send, sent: list[bytes], items: int = len(spans)) -> Trial:
        return Trial(items, partial(time_on_new_site, bench, send, sent), target=0.5)

    return {
        "Protobuf, until a search has answered": trial(_post_and_search, bodies),
        "OTLP JSON": trial(post_json, request_bodies(spans, otlp_json)),
        "gRPC": trial(_export_each, bodies),
        "Crux records": trial(post_records, record_bodies, items=len(records)),
        "`crux import`, with its start": Trial(len(spans), partial(_time_import, bench, bodies), target=0.5),
    }


def _other_shapes(bench: Bench) -> dict[str, Trial]:
    def trial(traces: Iterator[list], total: int, target: float | None = None) -> Trial:
        spans = take(traces, bench.scaled(total))
        return Trial(len(spans), partial(time_on_new_site, bench, post_each, request_bodies(spans)), target)

    return {
        "Requests with no root span": trial(workloads.sessions_without_a_root(), SPANS, target=0.8),
        "No value repeated": trial(workloads.traces_without_repeats(), SPANS, target=0.8),
        "16 kB of attributes a span": trial(workloads.traces_with_large_attributes(), SPANS // 5),
    }


def best_rates(bench: Bench, trials: dict[str, Trial], rounds: int = 3) -> dict[str, float]:
    """The trials take turns, so that a busy spell on the machine does not fall on one of them alone."""
    rates = dict.fromkeys(trials, 0.0)
    for _ in range(bench.scaled(rounds)):
        for name, trial in trials.items():
            rates[name] = max(rates[name], trial.items / trial.run())
    return rates


@contextmanager
def started_site(bench: Bench, env: dict[str, str] | None = None) -> Iterator[Site]:
    """A `crux local` with a new database, which has finished starting."""
    with Site(bench.new_folder(), "--otlp-grpc-port", "0", env=env) as site:
        with _grpc_channel(site) as channel:
            grpc.channel_ready_future(channel).result(30)
        site.api("/status")
        wait_until_idle(site.process.pid)
        yield site


def time_on_new_site(bench: Bench, send: Send, bodies: list[bytes], env: dict[str, str] | None = None) -> float:
    with started_site(bench, env) as site:
        return timed(send, site, bodies)


def post_each(site: Site, bodies: list[bytes], headers: dict[str, str] = PROTOBUF, path: str = "/v1/traces") -> None:
    with closing(HTTPConnection("127.0.0.1", site.port)) as connection:
        for body in bodies:
            connection.request("POST", path, body, headers)
            reply = connection.getresponse()
            text = reply.read()
            assert reply.status < 300 and b"rejected" not in text, text


def _post_and_search(site: Site, bodies: list[bytes]) -> None:
    post_each(site, bodies)
    wait_for_search_index(site)


def _grpc_channel(site: Site) -> grpc.Channel:
    return grpc.insecure_channel(site.startup["otlp_grpc"].removeprefix("http://"), [("grpc.enable_http_proxy", 0)])


def _export_each(site: Site, bodies: list[bytes]) -> None:
    with _grpc_channel(site) as channel:
        export = channel.unary_unary(_GRPC_EXPORT)
        for body in bodies:
            export(body)


def _post_at_once(site: Site, bodies: list[bytes]) -> None:
    """Posts from plain sockets, because an HTTP library would be slower than the server."""
    head = b"POST /v1/traces HTTP/1.1\r\nhost: 127.0.0.1:%d\r\ncontent-type: application/x-protobuf\r\n" % site.port
    requests = (head + b"content-length: %d\r\n\r\n%s" % (len(body), body) for body in bodies)
    with selectors.DefaultSelector() as waiting:

        def send_next_or_close(sender: socket.socket) -> None:
            request = next(requests, None)
            if request:
                sender.sendall(request)
            else:
                waiting.unregister(sender)
                sender.close()

        for _ in range(_SENDERS):
            sender = socket.create_connection(("127.0.0.1", site.port))
            waiting.register(sender, selectors.EVENT_READ, sender)
            send_next_or_close(sender)
        while waiting.get_map():
            for key, _ in waiting.select():
                reply = key.data.recv(4096)
                assert reply.startswith(b"HTTP/1.1 200") and reply.endswith(b"\r\n\r\n"), reply
                send_next_or_close(key.data)


def _time_import(bench: Bench, bodies: list[bytes]) -> float:
    folder = bench.new_folder()
    (folder / "traces.pb").write_bytes(b"".join(bodies))
    return time_command(folder, "import", "traces.pb")


def _time_bare_loop(bench: Bench, bodies: list[bytes]) -> float:
    """The least that any store must do: parse, and insert a row a span, with no HTTP, redaction or interpreting."""
    encode = msgspec.json.Encoder().encode

    def to_row(span: Span) -> tuple:
        attributes = {}
        for pair in span.attributes:
            value = pair.value
            attributes[pair.key] = value.string_value or getattr(value, value.WhichOneof("value"))
        times = (span.start_time_unix_nano, span.end_time_unix_nano)
        return span.trace_id + span.span_id, span.parent_span_id, span.name, *times, encode(attributes)

    def store(body: bytes) -> None:
        resources = TracesData.FromString(body).resource_spans
        rows = [to_row(span) for resource in resources for scope in resource.scope_spans for span in scope.spans]
        with db:
            db.executemany("INSERT OR IGNORE INTO spans VALUES (?, ?, ?, ?, ?, ?)", rows)

    with closing(sqlite3.connect(bench.new_folder() / "bare.db")) as db:
        db.execute("PRAGMA journal_mode = WAL")
        db.execute("CREATE TABLE spans (id UNIQUE, parent, name, started, ended, attributes)")
        return sum(timed(store, body) for body in bodies)
