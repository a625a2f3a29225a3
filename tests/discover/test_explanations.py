"""Each HTTP status, JSON-RPC code, exit code and mistake in a config gets its own diagnosis."""

import sys

import pytest

from crux_local.runs.advice import HTTP_STATUSES, RPC_CODES
from crux_local.runtime import stdio, streamable_http
from tests.support.servers import Exchange, Mock, http_server


def test_no_two_statuses_or_codes_share_a_summary():
    summaries = [meaning.summary for meaning in [*HTTP_STATUSES.values(), *RPC_CODES.values()]]
    assert len(set(summaries)) == len(summaries)


@pytest.mark.parametrize(
    ("status", "body", "headers", "cause", "expected"),
    [
        (301, b"", {}, "redirect", "without saying where to"),
        (304, b"", {}, "bad_request", "a cache answered"),
        (401, b"", {"www_authenticate": 'Basic realm="a, b"'}, "unauthorized", '"Basic <'),
        (401, b"", {"www_authenticate": 'Basic realm="a", Bearer'}, "unauthorized", '"Bearer <'),
        (401, b"", {"www_authenticate": "Negotiate, NTLM"}, "unauthorized", "takes Negotiate authentication"),
        (499, b"", {}, "server_error", "abandoned"),
        (406, b"", {}, "bad_request", "Accept header"),
        (407, b"", {}, "connection_refused", "HTTPS_PROXY"),
        (421, b"Invalid Host header", {}, "forbidden", "allowed hosts"),
        (403, b"Invalid Host: example", {}, "forbidden", "allowed hosts"),
        (403, b"", {"cf_mitigated": "challenge"}, "forbidden", "only a browser"),
        (400, b"The plain HTTP request was sent to HTTPS port", {}, "tls", "https://"),
        (429, b"", {"retry_after": 30}, "server_error", "a wait of 30 s"),
        (504, b"", {"retry_after": "<b>"}, "server_error", "proxy timed out"),
    ],
)
def test_statuses(discover_one, status, body, headers, cause, expected):
    with http_server(lambda exchange: exchange.reply(status, body, **headers)) as server:
        found = discover_one(streamable_http(url=server.url)).diagnosis
    assert (found.cause, found.evidence) == (cause, {"http_status": status})
    assert expected in f"{found.summary} {found.fix}"


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        (-32021, "-32021: it needs a capability"),
        (-32022, "does not say which it speaks"),
        (-32001, "usually a timeout behind the server"),
        (-32601, "does not know tools/list"),
    ],
)
def test_a_json_rpc_code(discover_one, tmp_path, code, expected):
    found = discover_one(Mock(tmp_path, errors={"tools/list": {"code": code, "message": "no"}}).transport())
    assert expected in found.diagnosis.summary


@pytest.mark.parametrize(
    ("script", "code", "expected"),
    [("/absent/program", 127, "was not found"), ("/", 126, "is not executable"), ("exit 137", 137, "SIGKILL")],
)
def test_an_exit_code_with_a_meaning_of_its_own(discover_one, script, code, expected):
    found = discover_one(stdio(command="sh", args=["-c", script])).diagnosis
    assert (found.cause, found.evidence) == ("process_exited", {"exit_code": code})
    assert expected in found.summary


@pytest.mark.parametrize(
    ("variable", "value", "expected"),
    [
        ("SSL_CERT_FILE", "/absent/ca.pem", "SSL_CERT_FILE cannot be read"),
        ("SSL_CERT_FILE", __file__, "SSL_CERT_FILE holds no certificate"),
        ("all_proxy", "socks://hunter2@127.0.0.1:1", "a proxy variable cannot be used"),
    ],
)
def test_an_unusable_network_setting_is_named(discover_one, recorded, monkeypatch, variable, value, expected):
    with http_server(lambda exchange: exchange.mcp()) as server:
        monkeypatch.setenv(variable, value)
        result = discover_one(streamable_http(url=server.url), capture="errors")
        assert expected in result.diagnosis.summary and server.requests == []
        assert "hunter2" not in result.detail + recorded.text
        monkeypatch.delenv(variable)
        assert discover_one(streamable_http(url=server.url)).status == "ok"


@pytest.mark.parametrize(("status", "expected"), [(407, HTTP_STATUSES[407].summary), (403, "the proxy refused")])
def test_a_proxy_that_refuses_to_connect(discover_one, monkeypatch, status, expected):
    monkeypatch.setattr(Exchange, "do_CONNECT", Exchange.handle_any, raising=False)
    with http_server(lambda exchange: exchange.reply(status)) as proxy:
        monkeypatch.setenv("https_proxy", proxy.origin)
        monkeypatch.setenv("no_proxy", "")
        diagnosis = discover_one(streamable_http(url="https://crm.invalid/mcp")).diagnosis
    assert diagnosis.summary.startswith(expected) and len(proxy.requests) == 1


def test_a_mistyped_path_is_shown_but_not_kept_even_with_capture(discover_one, recorded, tmp_path):
    script = tmp_path / "sever.py"
    result = discover_one(stdio(command=sys.executable, args=["-IS", script]), capture="errors")
    assert str(script) in result.stderr
    assert "sever.py" not in recorded.text

    result = discover_one(stdio(command=sys.executable, cwd=tmp_path / "absent"), capture="errors")
    assert result.detail == f"cwd: {tmp_path}/absent"
    assert "absent" not in recorded.text


def test_a_command_line_in_command_is_shown_without_its_secrets(discover_one, recorded):
    result = discover_one(stdio(command="npx -y @scope/some-server Zq81secretValue --token plain"), capture="errors")
    assert result.detail == "command: npx -y @scope/some-server ••• --token •••"
    assert "each argument in args" in result.diagnosis.fix
    assert "some-server" not in recorded.text


def test_a_child_gets_certificate_settings_and_the_fix_names_what_it_did_not_get(discover_one, monkeypatch):
    monkeypatch.setenv("NODE_EXTRA_CA_CERTS", "ca.pem")
    monkeypatch.setenv("CRM_API_KEY", "k")
    script = 'echo "$NODE_EXTRA_CA_CERTS CRM_API_KEY is unset$CRM_API_KEY." >&2; exit 1'
    result = discover_one(stdio(command="sh", args=["-c", f"{script} # "]))
    assert result.stderr.startswith("ca.pem")
    assert "It mentions CRM_API_KEY" in result.diagnosis.fix
