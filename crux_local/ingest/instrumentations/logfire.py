"""Logfire's `instrument_mcp()`."""

import re
from typing import Any

from msgspec import Struct

from crux_local.ingest.instrumentations.conventions import request_fact
from crux_local.ingest.instrumentations.reading import Findings, parsed, text
from crux_local.ingest.instrumentations.results import read_handshake, read_listing
from crux_local.runs.spans import Report

_NAME = re.compile(r"MCP (?:(request)|server handle request|client handle request): (\S+)(?: (.+))?")


class _Scrubbed(Struct):
    path: list[Any]


class _Params(Struct):
    name: str


class _Call(Struct):
    params: _Params


def read(report: Report, findings: Findings) -> None:
    get = report.detail.attributes.get
    if not (name := _NAME.fullmatch(report.span.name)):
        return
    fact = request_fact(report, name[2], "client" if name[1] else "server")
    request, result = get("request"), get("response")
    if fact.phase == "connect":
        read_handshake(fact, result)
    elif fact.phase == "discover":
        paths = [each.path for each in parsed(get("logfire.scrubbed"), list[_Scrubbed]) or ()]
        damaged = [path[3] for path in paths if len(path) > 3 and path[1:3] == ["response", "tools"]]
        read_listing(fact, request, result, findings, damaged)
    elif fact.phase == "call":
        call = parsed(request, _Call)
        fact.tool = text(call.params.name) if call else name[3]
        if get("error.type") == "tool_error" or (parsed(result, dict[str, Any]) or {}).get("isError") is True:
            fact.status, fact.details = "error", {"tool_answered": True}
