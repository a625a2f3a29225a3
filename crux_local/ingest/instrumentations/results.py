"""Reads the MCP results that some instrumentations copy into a span."""

from collections.abc import Container
from typing import Any

from msgspec import Struct

from crux_local.catalog.definitions import PARTIAL, Definition, ListedTool, Listing, Scope
from crux_local.ingest.instrumentations.reading import Findings, parsed, text
from crux_local.paths import local_key
from crux_local.runs.spans import REPORTED, Fact


class _ServerInfo(Struct):
    name: str | None = None
    version: str | None = None


class _Handshake(Struct, rename="camel"):
    protocol_version: str
    server_info: _ServerInfo | None = None


class _Page(Struct, rename="camel"):
    tools: list[dict[str, Any]]
    next_cursor: str | None = None


def read_handshake(fact: Fact, result: object) -> None:
    if handshake := parsed(result, _Handshake):
        info = handshake.server_info or _ServerInfo()
        facts = {"protocol": handshake.protocol_version, "reported_name": info.name, "reported_version": info.version}
        fact.details = (fact.details or {}) | {name: value for name, value in facts.items() if value}
        fact.status, fact.server = "ok", REPORTED + info.name if info.name else None


def note_tools(fact: Fact, definitions: list[Definition], scope: Scope, findings: Findings) -> None:
    listing = Listing(tuple(ListedTool(definition, definition.name) for definition in definitions), scope)
    fact.listing = findings.add_listing(listing)
    fact.names = tuple(definition.name for definition in definitions) if fact.listing else ()


def _as_sent(tool: dict[str, Any]) -> Definition:
    # Pydantic's dump adds nulls, and spells `_meta` without its underscore.
    if isinstance(annotations := tool.get("annotations"), dict):
        annotations = {name: value for name, value in annotations.items() if value is not None}
    sent = tool | {"_meta": tool.get("_meta") or tool.get("meta"), "annotations": annotations}
    return Definition.from_wire(sent, local_key())


def read_listing(fact: Fact, request: object, result: object, findings: Findings, damaged: Container[int] = ()) -> None:
    """`damaged` has the places of tools that the sender scrubbed. Only their names are believed."""
    if not (page := parsed(result, _Page)):
        return
    definitions = [
        Definition(name) if place in damaged else _as_sent(tool)
        for place, tool in enumerate(page.tools)
        if (name := text(tool.get("name"))) and not name.startswith("[Scrubbed")
    ]
    sent = parsed(request, dict[str, Any]) or {}
    params = sent.get("params", sent)
    is_one_page_of_many = page.next_cursor is not None or (
        isinstance(params, dict) and params.get("cursor") is not None
    )
    note_tools(
        fact, definitions, PARTIAL if is_one_page_of_many or len(definitions) < len(page.tools) else "whole", findings
    )
