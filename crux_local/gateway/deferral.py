"""The three deferral tools, which stand in for all the others when their schemas would crowd the model's context."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from functools import cache
from typing import TYPE_CHECKING, Any

from crux_local.privacy.escaping import one_line
from crux_local.runs import advice
from crux_local.runtime.failure import Failure
from crux_local.runtime.selection import RawTool
from crux_local.runtime.tools import Tool

if TYPE_CHECKING:
    from crux_local.runtime.validation import SchemaChecker

DISCOVER = "discover_tools"
SCHEMA = "get_tool_schema"
INVOKE = "invoke_tool"
_BUDGET_PERCENT = 15
_DEFAULT_LIMIT = 50
_LONGEST_SUMMARY = 300
# This matches Claude Code's "anthropic/requiresUserInteraction" and marks like it. MCP has no standard mark for this.
_ASKS_FOR_CONSENT = re.compile(r"user.?interaction|consent|confirm|approval|consequential", re.IGNORECASE)
# Clients decide from these hints whether to ask a person, so the hints say the worst that a deferred tool could do.
_INVOKE_HINTS = {"readOnlyHint": False, "destructiveHint": True, "idempotentHint": False, "openWorldHint": True}


def _object_schema(*required: str, **properties: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(required), "additionalProperties": False}


_NAME_SCHEMA = {"type": "string", "minLength": 1, "description": f"A name from {DISCOVER}."}
INPUT_SCHEMAS = {
    DISCOVER: _object_schema(
        query={"type": "string", "description": "Words that must all occur in a tool's name or description."},
        source={"type": "string", "description": "Only the tools of this server."},
        limit={"type": "integer", "minimum": 1, "default": _DEFAULT_LIMIT},
    ),
    SCHEMA: _object_schema("name", name=_NAME_SCHEMA),
    INVOKE: _object_schema("name", name=_NAME_SCHEMA, args={"type": "object", "description": "The tool's arguments."}),
}


def is_over_budget(tokens: int, context_budget: int) -> bool:
    return tokens > context_budget * _BUDGET_PERCENT // 100


def can_be_deferred(tool: Tool) -> bool:
    """A client sees only `invoke_tool`, so a tool whose marks tell the client to ask or to hide has to stay listed."""
    marks: dict[str, Any] = {}
    for field in ("annotations", "_meta"):
        if isinstance(tool.raw.get(field), dict):
            marks |= tool.raw[field]
    if any(value and _ASKS_FOR_CONSENT.search(key) for key, value in marks.items()):
        return False
    # MCP Apps, and OpenAI's form of them, have tools that a page may call and the model may not.
    audience = marks["ui"].get("visibility") if isinstance(marks.get("ui"), dict) else None
    if isinstance(audience, list) and "model" not in audience:
        return False
    return marks.get("openai/visibility") != "private"


def not_deferred(name: str) -> Failure:
    return _usage_error(f"{INVOKE} calls only deferred tools", f"Call {name} directly.")


def list_deferral_tools(deferred: Collection[Tool]) -> list[RawTool]:
    counts = Counter(tool.server for tool in deferred)
    sources = ", ".join(f"{one_line(server)}: {count}" for server, count in counts.items())
    how_many = "1 tool is" if len(deferred) == 1 else f"{len(deferred)} tools are"
    descriptions = {
        DISCOVER: f"{how_many} deferred to save context ({sources}). Search them here, "
        f"read one's arguments with {SCHEMA}, then call it with {INVOKE}.",
        SCHEMA: "Get a deferred tool's whole description and its input schema.",
        INVOKE: f"Call a deferred tool, with arguments that fit the schema from {SCHEMA}.",
    }
    return [
        {
            "name": name,
            "description": text,
            "inputSchema": INPUT_SCHEMAS[name],
            "annotations": _INVOKE_HINTS if name == INVOKE else {"readOnlyHint": True},
        }
        for name, text in descriptions.items()
    ]


def _usage_error(summary: str, detail: str) -> Failure:
    return Failure("tool_error", summary, "No server was called. The model was told, and can try again.", detail=detail)


@cache
def _checker(name: str) -> "SchemaChecker":
    from crux_local.runtime.validation import SchemaChecker  # It is slow to import, and most sessions defer nothing.

    return SchemaChecker(INPUT_SCHEMAS[name])


def check_arguments(name: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a deferral tool's arguments without nulls, which models send for "not given". Raises `Failure`."""
    given = {key: value for key, value in arguments.items() if value is not None}
    violation = _checker(name).check_arguments(given)
    if violation:
        summary = f"the arguments do not fit the input schema: {violation.rule}"
        parameters = ", ".join(INPUT_SCHEMAS[name]["properties"])
        raise _usage_error(summary, f"{violation.message}. It takes {parameters}.")
    if name == INVOKE and given["name"] in INPUT_SCHEMAS:
        raise not_deferred(given["name"])
    return given


def search_tools(
    tools: Mapping[str, Tool], query: str = "", source: str = "", limit: int = _DEFAULT_LIMIT
) -> dict[str, Any]:
    """Answers `discover_tools`. `count` is the number of tools that match, however few are returned."""
    servers = {tool.server for tool in tools.values()}
    if source and servers and source not in servers:
        raise _usage_error("no server of this name offers tools", f"The sources are {', '.join(sorted(servers))}.")
    words = query.casefold().split()
    found = [
        tool
        for name, tool in sorted(tools.items())
        if source in ("", tool.server) and all(word in f"{name} {tool.description}".casefold() for word in words)
    ]
    shown = [
        {"name": tool.name, "description": _shortened(tool.description), "source": tool.server}
        for tool in found[: int(limit)]
    ]
    return {"count": len(found), "tools": shown}


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_SUMMARY else text[: _LONGEST_SUMMARY - 1] + "…"


def describe_tool(tools: Mapping[str, Tool], name: str) -> dict[str, Any]:
    """Answers `get_tool_schema`."""
    tool = tools.get(name)
    if tool is None:
        raise Failure.from_advice(advice.UNKNOWN_TOOL, detail=f"Search with {DISCOVER}.")
    facts = {"name": name, "description": tool.description, "source": tool.server, "input_schema": tool.input_schema}
    extras = {"output_schema": tool.definition.output_schema, "annotations": tool.definition.annotations}
    return facts | {key: value for key, value in extras.items() if value}
