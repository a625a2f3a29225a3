"""The request and the answer of `call_by_hand`. They are apart from it, so that pages need not import the gateway."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from crux_local.runtime.failure import SourceError
    from crux_local.runtime.results import ToolResult


@dataclass(frozen=True)
class CallRequest:
    server: str
    tool: str
    arguments: dict[str, Any] = field(repr=False)
    # If this repeats a recorded call, the ids of that call's run and span.
    repeats: tuple[str, str] | None = None


@dataclass(frozen=True)
class CallAnswer:
    """With neither a result nor an error, the call was cancelled."""

    run_id: str
    result: "ToolResult | None" = None
    error: "SourceError | None" = None
