"""A call that a person makes with `crux call` or from a page, as a run of its own.

Pages import this module, so it loads the rest of the gateway only when a call is made.
"""

import asyncio
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from crux_local.runs import vocabulary

if TYPE_CHECKING:
    from opentelemetry.trace import TracerProvider

    from crux_local.gateway.calls import AskForApproval
    from crux_local.privacy.settings import Capture
    from crux_local.project.config import Config
    from crux_local.runtime.failure import SourceError
    from crux_local.runtime.protocol import OnProgress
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


async def call_by_hand(
    request: CallRequest,
    *,
    config: "Config",
    database: Path,
    provider: "TracerProvider",
    capture: "Capture",
    ask: "AskForApproval | None",
    on_progress: "OnProgress | None",
) -> CallAnswer:
    """Makes the call. Cancelling this tells the server to stop, closes it, and still gives an answer.

    Raises `CruxError`, and records nothing, if the config, its hooks or the lock cannot be used.
    """
    from crux_local.gateway.single_call import call_once
    from crux_local.privacy.names import safe_unlisted_name
    from crux_local.runtime.failure import SourceError
    from crux_local.runtime.tracing import TracedRun

    attributes: dict[str, Any] = {vocabulary.BY_HAND: True}
    if request.repeats:
        run_id, span_id = request.repeats
        attributes |= {vocabulary.REPEATS_RUN: run_id, vocabulary.REPEATS_SPAN: span_id}
    # The database indexes repeats by this form of name.
    name = f"call {safe_unlisted_name(request.tool)}{' again' if request.repeats else ''}"
    run = TracedRun(name, provider, capture, attributes)
    try:
        result = await call_once(
            config,
            database,
            run,
            server=request.server,
            tool=request.tool,
            arguments=request.arguments,
            ask=ask,
            on_progress=on_progress,
        )
    except SourceError as error:
        run.end(f"{error.server}: {error.diagnosis.summary}")
        return CallAnswer(run.id, error=error)
    except asyncio.CancelledError:
        run.end("it was cancelled")
        return CallAnswer(run.id)
    run.end()
    return CallAnswer(run.id, result=result)
