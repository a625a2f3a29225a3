"""A real `crux local`, under a cap on its memory, is sent small requests that inflate to 63 MiB."""

import gzip
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from crux_local.limits import MIB
from tests.support.outsized import FORMATS, PROTOBUF, cap_memory, peak_megabytes
from tests.support.spans import Span

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")

EXPORT = "/opentelemetry.proto.collector.trace.v1.TraceService/Export"
REQUESTS = [
    ("protobuf", "events", "50,000 events"),
    ("protobuf", "one wide text", ""),
    ("records", "one wide text", "16 MiB"),
    # The body of a refused request must not outlive it.
    *[("update", "one wide text", "16 MiB")] * 6,
]


def test_outsized_requests_over_http(new_site):
    site = new_site(preexec_fn=cap_memory)
    bodies = {(format, name): gzip.compress(FORMATS[format][2][name](63 * MIB), 1) for format, name, _ in set(REQUESTS)}
    for format, name, words in REQUESTS:
        path, content_type, _ = FORMATS[format]
        reply = site.post(bodies[format, name], path, {"content-type": content_type}, content_encoding="gzip")
        assert reply.status_code in (200, 202, 400) and words.encode() in reply.content
    site.send(Span())
    assert site.api("/status")["spans"] == 2
    assert peak_megabytes(site) < 400


def test_large_grpc_messages_at_once(new_site):
    site = new_site("--otlp-grpc-port", "0", preexec_fn=cap_memory)
    body = PROTOBUF["one wide text"](63 * MIB)
    with (
        grpc.insecure_channel(site.startup["otlp_grpc"].removeprefix("http://")) as channel,
        ThreadPoolExecutor(4) as pool,
    ):
        export = channel.unary_unary(EXPORT)
        replies = pool.map(lambda _: export(body, timeout=60, wait_for_ready=True), range(4))
        assert list(replies) == [b""] * 4
    assert peak_megabytes(site) < 400
