"""A status, a code or a slip in the config is explained as what it is."""

import sys

import pytest

from crux_local.runs.error_codes import HTTP_STATUSES, RPC_CODES
from crux_local.runtime import stdio, streamable_http
from tests.support.servers import Mock, http_server


def test_no_two_statuses_or_codes_share_an_explanation():
    summaries = [meaning.summary for meaning in [*HTTP_STATUSES.values(), *RPC_CODES.values()]]
    assert len(set(summaries)) == len(summaries)


@pytest.mark.parametrize(
    ("status", "body", "headers", "cause", "expected"),
    [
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


def test_a_json_rpc_code(discover_one, tmp_path):
    found = discover_one(Mock(tmp_path, errors={"tools/list": {"code": -32021, "message": "no"}}).transport())
    assert "-32021: it needs a capability" in found.diagnosis.summary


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
