import gzip
import json
import shutil
import socket
import ssl
import subprocess
import zlib

import pytest
from google.rpc.status_pb2 import Status
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from tests.support.crux_runs import CruxRun, record_batch, tool
from tests.support.site import JSON, PROTOBUF
from tests.support.spans import Span, crux_array, json_spans, otlp_document, otlp_json, protobuf

MIB = 2**20


def in_pieces(body, size=7):
    return (body[start : start + size] for start in range(0, len(body), size))


def test_each_encoding_is_answered_in_kind_and_makes_one_trace(site):
    parent = Span("parent")
    child = otlp_document([parent.child("child")]) | {"somethingNew": 1}
    sent = json_spans(child)[0]
    sent |= {"traceId": parent.trace.upper(), "parentSpanId": parent.id.upper()}
    sent["endTimeUnixNano"] = int(sent["endTimeUnixNano"])

    as_json = site.post(json.dumps(child), headers={"content-type": "Application/JSON; charset=utf-8"})
    assert (as_json.status_code, as_json.headers["content-type"], as_json.json()) == (200, "application/json", {})
    assert [run["status"] for run in site.runs()] == ["incomplete"]
    as_protobuf = site.post(protobuf([parent]))
    assert (as_protobuf.headers["content-type"], as_protobuf.content) == ("application/x-protobuf", b"")

    run = site.api(f"/runs/{parent.trace}")
    assert [(span["name"], span["parent_id"]) for span in run["spans"]] == [("parent", None), ("child", parent.id)]
    assert run["status"] == "ok"


def test_compressed_and_chunked_bodies(site):
    whole = protobuf([Span("members")])
    bodies = [
        (gzip.compress(protobuf([Span("gzip")])), "gzip"),
        (in_pieces(gzip.compress(protobuf([Span("chunked")]))), "gzip"),
        (gzip.compress(whole[:20]) + gzip.compress(whole[20:]), "gzip"),
        (zlib.compress(protobuf([Span("deflate")])), "deflate"),
    ]
    assert [site.post(body, content_encoding=encoding).status_code for body, encoding in bodies] == [200] * 4
    assert {run["name"] for run in site.runs()} == {"gzip", "chunked", "members", "deflate"}


def test_bad_requests_are_named_in_their_own_encoding_and_store_nothing(site):
    good = protobuf([Span()])
    cases = [
        (gzip.compress(good)[:-9], {"content_encoding": "gzip"}, 400, "cut short"),
        (zlib.compress(good)[:-6], {"content_encoding": "deflate"}, 400, "cut short"),
        (good, {"content_encoding": "gzip"}, 400, "not compressed"),
        (good, {"content_encoding": "zstd"}, 415, "gzip"),
        (gzip.compress(bytes(64 * MIB + 1), 1), {"content_encoding": "gzip"}, 413, "64 MiB"),
        (in_pieces(bytes(65 * MIB), MIB), {}, 413, "64 MiB"),
        (b"\xff\xff\xff", {}, 400, "not an OTLP protobuf"),
        (otlp_json([Span()]), {}, 400, "Content-Type: application/json"),
    ]
    for body, headers, status, words in cases:
        reply = site.post(body, **headers)
        assert reply.status_code == status, words
        assert words in Status.FromString(reply.content).message

    broken = site.post(b'{"resourceSpans": [', headers=JSON)
    assert (broken.status_code, broken.json()["code"]) == (400, 3)
    assert site.post(good, headers={"content-type": "text/plain"}).status_code == 415
    assert site.api("/status")["spans"] == 0
    assert "the gzip body is cut short" in {refusal["reason"] for refusal in site.refusals()}
    site.send(Span())


def exchange(site, opening):
    with socket.create_connection(("127.0.0.1", site.port)) as connection:
        connection.sendall(opening)
        return connection.recv(4096).decode()


def head(*headers):
    lines = ["POST /v1/traces HTTP/1.1", "host: localhost", "content-type: application/x-protobuf", *headers]
    return "\r\n".join([*lines, "", ""]).encode()


def test_a_declared_length_past_the_limit_is_refused_before_the_body(site):
    assert exchange(site, head(f"content-length: {10**12}")).startswith("HTTP/1.1 413")


@pytest.mark.parametrize("step", [7, 10_000])
def test_an_offer_to_upgrade_is_served_over_http_1_1(site, step):
    offer = ("connection: Upgrade, HTTP2-Settings", "upgrade: h2c", "http2-settings: AAEAAEAA")
    sized, chunked, plain = (protobuf([Span(name)]) for name in ("sized", "chunked", "plain"))
    requests = [
        head(f"content-length: {len(sized)}", *offer) + sized,
        head("transfer-encoding: chunked", *offer) + b"%x\r\n%s\r\n0\r\n\r\n" % (len(chunked), chunked),
        head(f"content-length: {len(plain)}", "connection: close") + plain,
    ]
    with socket.create_connection(("127.0.0.1", site.port)) as connection:
        for piece in in_pieces(b"".join(requests), step):
            connection.sendall(piece)
        replies = connection.makefile("rb").read()
    assert replies.count(b"HTTP/1.1 200 OK") == 3
    assert {run["name"] for run in site.runs()} == {"sized", "chunked", "plain"}


JAVA_SENDER = """
import java.net.URI;
import java.net.http.*;
import java.nio.file.Path;

class Sender {
    public static void main(String[] arguments) throws Exception {
        var request = HttpRequest.newBuilder(URI.create(arguments[0])).header("Content-Type", "application/x-protobuf")
            .POST(HttpRequest.BodyPublishers.ofFile(Path.of(arguments[1]))).build();
        var reply = HttpClient.newHttpClient().send(request, HttpResponse.BodyHandlers.discarding());
        System.out.print(reply.statusCode() + " " + reply.version());
    }
}
"""


@pytest.mark.skipif(not shutil.which("javac"), reason="needs a JDK")
def test_javas_own_http_client(site, tmp_path):
    (tmp_path / "Sender.java").write_text(JAVA_SENDER)
    (tmp_path / "body").write_bytes(protobuf([Span("from java", {"input.value": "x" * 300_000})]))
    command = ["java", "Sender.java", f"{site.url}/v1/traces", "body"]
    assert subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout == "200 HTTP_1_1"
    assert [run["name"] for run in site.runs()] == ["from java"]


def test_too_much_at_once_is_retryable(site):
    with socket.create_connection(("127.0.0.1", site.port)) as slow:
        slow.sendall(head(f"content-length: {64 * MIB}") + bytes(63 * MIB))
        busy = site.post(bytes(40 * MIB))
        assert (busy.status_code, busy.headers["retry-after"]) == (503, "1")
        site.send(Span())


def test_one_bad_span_is_a_partial_success(site):
    spans = [Span("kept"), Span("lost", id="00" * 8)]
    partial = ExportTraceServiceResponse.FromString(site.post(protobuf(spans)).content).partial_success
    assert (partial.rejected_spans, "span id" in partial.error_message) == (1, True)
    assert site.post(otlp_json(spans), headers=JSON).json()["partialSuccess"]["rejectedSpans"] == "1"
    assert [run["name"] for run in site.runs()] == ["kept"]
    assert "A span was rejected" in site.page("/setup")


def test_logs_and_metrics_succeed_and_are_counted(site):
    assert site.post(b"\n\x00", "/v1/logs").status_code == 200
    assert [site.post(b"{}", "/v1/metrics", JSON).json() for _ in range(2)] == [{}, {}]
    assert site.api("/setup")["not_stored"] == {"logs": 1, "metrics": 2}
    assert "2 requests received, not stored" in site.page("/setup")


def test_a_crux_runtime_on_all_its_paths_is_one_run(site):
    run = CruxRun()
    run.discover("crm", [tool("search", q="string")], prefix="crm_")
    run.call("crm", "search")
    run.cleanup("crm")
    snapshot = {"schemaVersion": 1, "prompts": [], "contexts": []}
    assert site.http.post("/api/index/snapshot", json=snapshot).status_code == 204
    for span in run.array():
        assert site.post(crux_array([span]), headers=JSON).status_code == 200
    records = run.records()
    receipt = site.post(record_batch([*records, {"recordId": "odd"}]), "/api/observability/records", JSON)
    site.send_run(run)

    assert receipt.status_code == 202
    *accepted, rejected = receipt.json()["dispositions"]
    assert [(each["recordId"], each["outcome"]) for each in accepted] == [(r["recordId"], "accepted") for r in records]
    assert (rejected["recordId"], rejected["outcome"], rejected["retryable"]) == ("odd", "rejected", False)
    assert [each["id"] for each in site.runs()] == [run.id]
    steps = site.api(f"/runs/{run.id}")["steps"]
    assert [step["phase"] for step in steps] == ["connect", "discover", "call", "cleanup"]
    assert site.api("/catalog/crm/tools/crm_search")["parameters"][0]["name"] == "q"


@pytest.mark.parametrize("path", ["/", "/v1/trace", "/v1/traces/", "/v1/traces/v1/traces"])
def test_a_wrong_path_is_shown_with_the_setting_to_change(site, path):
    assert site.post(protobuf([Span()]), path, PROTOBUF).status_code == 404
    [refusal] = site.refusals()
    assert refusal["request"] == f"POST {path}"
    assert f"OTEL_EXPORTER_OTLP_ENDPOINT={site.url}" in refusal["fix"]
    assert ("doubled" in refusal["reason"]) == (path.count("v1") == 2)
    assert refusal["fix"] in site.page("/") and refusal["fix"] in site.log


def test_grpc_and_tls_on_the_http_port_are_recognised(site):
    exchange(site, b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
    with socket.create_connection(("127.0.0.1", site.port)) as connection, pytest.raises(ssl.SSLError):
        ssl.create_default_context().wrap_socket(connection, server_hostname="localhost")
    tls, grpc = site.refusals()
    assert "OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf" in grpc["fix"]
    assert "http://" in tls["fix"]
