import gzip
import json
import os
import queue
import shutil
import socket
import ssl
import struct
import subprocess

import pytest

from crux_local import limits
from crux_local.runtime import sse, streamable_http
from tests.support import mock_server
from tests.support.servers import http_server

TOKEN = "hunter2-dummy-value"
BEARER = {"Authorization": f"Bearer {TOKEN}"}
ENDPOINT_EVENT = "event: endpoint\r\ndata: /messages?session_id=1\r\n\r\n"


@pytest.fixture
def diagnose(discover_one):
    def run(respond, path="/mcp", transport=streamable_http, **options):
        with http_server(respond) as server:
            return discover_one(transport(url=server.origin + path, **options), timeout_secs=10).diagnosis

    return run


@pytest.mark.parametrize("era", ["handshake", "modern"])
def test_both_eras_get_the_header_on_every_request(discover_one, era):
    with http_server(lambda exchange: exchange.mcp({"era": era})) as server:
        result = discover_one(streamable_http(url=server.url, headers=BEARER))
    assert result.status == "ok" and len(result.listing.tools) == 1
    assert {request.headers["authorization"] for request in server.requests} == {BEARER["Authorization"]}


@pytest.mark.parametrize(("status", "outcome"), [(200, "ok"), (405, "ok"), (500, "error")])
def test_the_session_is_ended_and_a_refusal_fails_only_the_cleanup(discover_one, recorded, status, outcome):
    def respond(exchange):
        exchange.reply(status) if exchange.command == "DELETE" else exchange.mcp(mcp_session_id="s1")

    with http_server(respond) as server:
        assert discover_one(streamable_http(url=server.url)).status == "ok"
    assert recorded.values("mcp.cleanup", "crux.cleanupStep") == ["delete"]
    assert recorded.values("mcp.cleanup", "crux.outcome") == [outcome]


def test_a_session_that_will_not_end_times_out(discover_one, recorded, monkeypatch):
    monkeypatch.setattr("crux_local.runtime.client.channel.CLOSE_SECS", 0.3)

    def respond(exchange):
        exchange.hold_open() if exchange.command == "DELETE" else exchange.mcp(mcp_session_id="s1")

    with http_server(respond) as server:
        assert discover_one(streamable_http(url=server.url)).status == "ok"
    assert recorded.values("mcp.cleanup", "crux.outcome") == ["timeout"]


def redirecting(start, target, status=307):
    return lambda exchange: exchange.reply(status, location=target) if exchange.path == start else exchange.mcp()


@pytest.mark.parametrize(("start", "target"), [("/mcp", "/mcp/"), ("/mcp/", "/mcp")])
def test_a_redirect_is_refused_with_the_url_to_use(discover_one, start, target):
    with http_server(redirecting(start, target)) as server:
        diagnosis = discover_one(streamable_http(url=server.origin + start)).diagnosis
        assert [request.path for request in server.requests] == [start]
        assert diagnosis.cause == "redirect" and f"set url to {server.origin}{target} " in diagnosis.fix
        followed = discover_one(streamable_http(url=server.origin + start, headers=BEARER, redirect="follow"))
    assert followed.status == "ok" and server.requests[-1].headers["authorization"] == BEARER["Authorization"]


def test_a_cross_origin_hop_drops_every_configured_header(discover_one):
    with http_server() as second, http_server(redirecting("/mcp", second.url)) as first:
        headers = BEARER | {"X-Api-Key": TOKEN}
        url = first.url.replace("//", f"//me:{TOKEN}@")
        assert discover_one(streamable_http(url=url, headers=headers, redirect="follow")).status == "ok"
    assert second.requests
    assert not any({"authorization", "x-api-key"} & set(map(str.lower, each.headers)) for each in second.requests)


@pytest.mark.parametrize(("target", "status"), [("/mcp", 307), ("/login", 302)])
def test_a_loop_or_a_change_of_method_is_never_followed(diagnose, target, status):
    assert diagnose(redirecting("/mcp", target, status), redirect="follow").cause == "redirect"


def test_a_wrong_path_is_told_from_a_forgotten_session(diagnose):
    wrong = diagnose(lambda exchange: exchange.reply(404), "/api")
    assert (wrong.phase, wrong.cause, wrong.evidence) == ("connect", "not_found", {"http_status": 404})
    assert "/api" in wrong.summary

    def restarts(exchange):
        exchange.reply(404) if exchange.body.get("method") == "tools/list" else exchange.mcp(mcp_session_id="s1")

    forgotten = diagnose(restarts)
    assert (forgotten.phase, forgotten.cause) == ("discover", "not_found")
    assert "no longer knows this session" in forgotten.summary


@pytest.mark.parametrize(
    ("status", "challenge", "headers", "cause", "expected"),
    [
        (401, "Bearer", {}, "unauthorized", "none is configured"),
        (401, "Bearer", BEARER, "unauthorized", "rejected the credential"),
        (401, 'Bearer resource_metadata="{}/oauth"', {}, "unauthorized", "OAuth"),
        (401, 'Bearer resource_metadata="{}/oauth"', BEARER, "unauthorized", "rejected the credential"),
        (403, "", BEARER, "forbidden", "refused access"),
        (429, "", {}, "server_error", "limiting"),
        (503, "", {}, "server_error", "HTTP 503"),
    ],
)
def test_statuses_are_told_apart(discover_one, recorded, status, challenge, headers, cause, expected):
    def respond(exchange):
        body = f"refused {exchange.headers['authorization']}".encode()
        exchange.reply(status, body, www_authenticate=challenge.format(server.origin))

    with http_server(respond) as server:
        result = discover_one(streamable_http(url=server.url, headers=headers))
    assert (result.diagnosis.cause, result.diagnosis.evidence) == (cause, {"http_status": status})
    assert expected in result.diagnosis.summary
    # A filter in front of an older server may forbid only the probe, so the handshake is tried too.
    sent = [request.body["method"] for request in server.requests if "/.well-known/" not in request.path]
    assert sent == (["server/discover", "initialize"] if status == 403 else ["server/discover"])
    assert TOKEN not in recorded.text + result.detail


@pytest.mark.parametrize(
    ("path", "headers", "named"),
    [
        ("/mcp?api_key=stale", {"X-Tenant": "acme"}, "the credential in url"),
        ("/mcp", {"X-Tenant": "acme", "X-Functions-Key": "stale"}, "the X-Functions-Key header"),
        ("/mcp", {"Idempotency-Key": "1", "X-Token": "stale"}, "the X-Token header"),
    ],
)
def test_a_rejected_credential_is_told_from_the_other_headers(diagnose, path, headers, named):
    assert named in diagnose(lambda exchange: exchange.reply(401), path, headers=headers).fix


def test_the_credential_that_a_redirect_dropped_is_named(diagnose):
    with http_server(lambda exchange: exchange.reply(401)) as second:
        diagnosis = diagnose(redirecting("/mcp", second.url), headers={"X-Tenant": "acme"} | BEARER, redirect="follow")
    assert diagnosis.fix.startswith("Authorization is not sent")


@pytest.mark.parametrize("post", ["streams", 405, 404])
def test_a_legacy_server_is_recognised(diagnose, post):
    def respond(exchange):
        if exchange.command == "POST" and post != "streams":
            return exchange.reply(post)
        exchange.stream(ENDPOINT_EVENT)
        return exchange.hold_open()

    assert diagnose(respond).cause == "legacy_sse"


def test_a_legacy_server_works_when_configured(discover_one):
    replies = queue.Queue()

    def respond(exchange):
        if exchange.command == "POST":
            exchange.reply(202)
            reply = mock_server.answer({}, exchange.body)
            if reply:
                replies.put(reply)
            return
        exchange.stream(ENDPOINT_EVENT)
        for _ in ("initialize", "tools/list"):
            exchange.wfile.write(f"data: {json.dumps(replies.get(timeout=20))}\n\n".encode())
        exchange.hold_open()

    with http_server(respond) as server:
        result = discover_one(sse(url=server.url, headers=BEARER))
    assert result.status == "ok" and len(result.listing.tools) == 1
    assert all(request.headers["authorization"] for request in server.requests)


def test_legacy_transport_failures_are_explained_too(diagnose):
    assert diagnose(lambda exchange: exchange.reply(401), transport=sse).cause == "unauthorized"
    assert '"http"' in diagnose(lambda exchange: exchange.mcp(), transport=sse).fix


@pytest.mark.parametrize(
    "respond",
    [
        lambda exchange: exchange.reply(200, b"<html>Sign in</html>", content_type="text/html"),
        lambda exchange: exchange.reply(200, {"hello": "world"}),
        lambda exchange: exchange.reply(405),
        lambda exchange: exchange.reply(202),
    ],
)
def test_something_that_is_no_mcp_server(diagnose, respond, capfd):
    assert diagnose(respond).cause == "not_mcp"
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    "respond",
    [
        lambda exchange: exchange.reply(202),
        lambda exchange: exchange.reply(200, b"<html>", content_type="text/html"),
        lambda exchange: exchange.reply(200, b"{", content_type="application/json"),
        lambda exchange: exchange.stream("data: {\n\n"),
    ],
)
def test_a_malformed_reply_within_a_session_is_named(diagnose, respond):
    diagnosis = diagnose(lambda each: respond(each) if each.body.get("method") == "tools/list" else each.mcp())
    assert (diagnosis.cause, diagnosis.summary) == ("not_mcp", "the reply to tools/list is not valid MCP")


def test_a_servers_own_parse_error_is_not_taken_for_a_malformed_reply(diagnose):
    errors = {"tools/list": {"code": -32603, "message": "Failed to parse JSON response: from its own backend"}}
    diagnosis = diagnose(lambda exchange: exchange.mcp({"errors": errors}))
    assert (diagnosis.cause, diagnosis.evidence) == ("server_error", {"rpc_code": -32603})


def test_an_event_stream_that_ends_without_a_reply(diagnose):
    diagnosis = diagnose(
        lambda each: each.stream(": bye\n\n") if each.body.get("method") == "tools/list" else each.mcp()
    )
    assert diagnosis.summary == "the server closed the connection"


def test_a_connection_that_breaks_off(diagnose):
    assert diagnose(lambda exchange: None).cause == "server_error"


def test_a_silent_server_times_out(discover_one):
    with http_server(lambda exchange: exchange.hold_open()) as server:
        for transport in (streamable_http, sse):
            assert discover_one(transport(url=server.url), timeout_secs=0.3).diagnosis.cause == "timeout"


def test_a_closed_port(discover_one):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        diagnosis = discover_one(streamable_http(url=f"http://127.0.0.1:{unused.getsockname()[1]}/")).diagnosis
    assert (diagnosis.cause, diagnosis.evidence) == ("connection_refused", {"errno": "ECONNREFUSED"})


def test_a_name_that_does_not_resolve(discover_one, monkeypatch):
    def no_such_name(*_, **__):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", no_such_name)
    monkeypatch.setenv("no_proxy", "*")
    assert discover_one(streamable_http(url="http://crm.invalid/mcp")).diagnosis.cause == "dns"


def test_https_to_a_plain_port(discover_one):
    with http_server() as server:
        diagnosis = discover_one(streamable_http(url=server.url.replace("http", "https"))).diagnosis
    assert diagnosis.cause == "tls" and "http://" in diagnosis.fix


@pytest.fixture
def tls(tmp_path):
    """A server's context, whose self-signed certificate is the file `cert`."""
    if not shutil.which("openssl"):
        pytest.skip("openssl is needed to make a certificate")
    make = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=crm"
    make += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(make.split(), cwd=tmp_path, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    return context


@pytest.mark.parametrize("ending", ["close", "reset", "garble"])
def test_an_https_connection_that_breaks_off_is_no_failed_handshake(discover_one, tls, tmp_path, monkeypatch, ending):
    def respond(exchange):
        if ending == "reset":
            exchange.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            socket.close(exchange.connection.detach())
        elif ending == "garble":
            os.write(exchange.connection.fileno(), b"no TLS record")

    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert"))
    with http_server(respond, tls=tls) as server:
        assert "broke off" in discover_one(streamable_http(url=server.url)).diagnosis.summary


def test_an_untrusted_certificate_and_its_fix(discover_one, tls, tmp_path, monkeypatch):
    with http_server(tls=tls) as server:
        diagnosis = discover_one(streamable_http(url=server.url)).diagnosis
        assert diagnosis.cause == "tls" and "SSL_CERT_FILE" in diagnosis.fix
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert"))
        assert discover_one(streamable_http(url=server.url)).status == "ok"


@pytest.mark.parametrize("form", ["gzip", "events"])
def test_the_size_limit_applies_after_inflating_and_to_events(diagnose, monkeypatch, form):
    monkeypatch.setattr(limits, "MCP_MESSAGE_BYTES", limits.MIB)
    flood = " " * (limits.MIB + 1)

    def respond(exchange):
        if form == "events":
            return exchange.stream(f"data: {flood}\n\n")
        return exchange.reply(
            200, gzip.compress(flood.encode()), content_type="application/json", content_encoding="gzip"
        )

    assert diagnose(respond).cause == "message_too_large"


@pytest.mark.parametrize("form", ["json", "events"])
def test_deep_nesting_is_refused_by_name(diagnose, form):
    def respond(exchange):
        reply = f'{{"jsonrpc": "2.0", "id": {exchange.body["id"]}, "result": {{"a": {"[" * 5000}{"]" * 5000}}}}}'
        if form == "events":
            return exchange.stream(f"data: {reply}\n\n")
        return exchange.reply(200, reply.encode(), content_type="application/json")

    diagnosis = diagnose(respond)
    assert diagnosis.cause == "message_too_large" and "128 levels" in diagnosis.summary


@pytest.mark.parametrize("form", ["json", "events"])
def test_half_an_emoji_costs_no_tool(discover_one, form):
    settings = {"tools": [mock_server.tool("a", description="😀 \\ud83d cut \ud83d" * 20_000)]}

    def respond(exchange):
        if form == "events" and "id" in exchange.body:
            return exchange.stream(f"data: {json.dumps(mock_server.answer(settings, exchange.body))}\n\n")
        return exchange.mcp(settings)

    with http_server(respond) as server:
        (listed,) = discover_one(streamable_http(url=server.url)).listing.tools
    assert listed.definition.description == "😀 \\ud83d cut ?" * 20_000


def test_a_line_break_in_a_header_is_never_sent(discover_one, recorded):
    with http_server() as server:
        result = discover_one(streamable_http(url=server.url, headers={"X-Key": f"{TOKEN}\r\nX-Admin: 1"}))
    assert "X-Key" in result.diagnosis.summary and server.requests == [] and TOKEN not in recorded.text


@pytest.mark.parametrize("url", ["127.0.0.1/mcp", "unix:///tmp/mcp.sock", "http://", "http://127.0.0.1:99999/"])
def test_a_url_that_cannot_be_used(discover_one, url):
    assert "not a valid http" in discover_one(streamable_http(url=url)).diagnosis.summary
