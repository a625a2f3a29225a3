"""Gives a model the tools of MCP servers, under the application's policies, and records each step as spans."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from crux_local.runtime.approval import (
        Approval,
        ApprovalInvalid,
        ApprovalRequest,
        ApprovalRequired,
        FileLedger,
        Ledger,
    )
    from crux_local.runtime.exporter import export_to_crux_local
    from crux_local.runtime.failure import SourceError
    from crux_local.runtime.invocation import Tools
    from crux_local.runtime.policy import Block, Rewrite, tool_middleware, tool_policy
    from crux_local.runtime.prompts import Prompt, prompt
    from crux_local.runtime.results import ToolResult
    from crux_local.runtime.sources import Source, mcp_source
    from crux_local.runtime.tools import Tool, ToolCall
    from crux_local.runtime.transports import OAuth, fixture, sse, stdio, streamable_http

__all__ = [
    "Approval",
    "ApprovalInvalid",
    "ApprovalRequest",
    "ApprovalRequired",
    "Block",
    "FileLedger",
    "Ledger",
    "OAuth",
    "Prompt",
    "Rewrite",
    "Source",
    "SourceError",
    "Tool",
    "ToolCall",
    "ToolResult",
    "Tools",
    "export_to_crux_local",
    "fixture",
    "mcp_source",
    "prompt",
    "sse",
    "stdio",
    "streamable_http",
    "tool_middleware",
    "tool_policy",
]

# The modules that define those names. The exporter is the slowest to import, so it is searched last.
_MODULES = (
    "failure",
    "transports",
    "sources",
    "results",
    "tools",
    "policy",
    "approval",
    "invocation",
    "prompts",
    "exporter",
)


def __getattr__(name: str) -> Any:
    """Imports a public name at its first use, since the tap and the commands need only parts of this package."""
    if name in __all__:
        for module in _MODULES:
            names = vars(import_module(f"{__name__}.{module}"))
            if name in names:
                return names[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
