"""What the gateway says on stderr, which most clients keep as the server's log."""

import logging
import sys

from crux_local.privacy.inert import one_line, visible
from crux_local.runtime.failure import SourceError

_QUOTED_LINES = 12


class _Inert(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return f"crux gateway: {visible(record.getMessage())}"


def log_to_stderr() -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Inert())
    logging.getLogger("crux_local").addHandler(handler)
    logging.getLogger("crux_local").setLevel(logging.INFO)
    # The libraries log URLs and message bodies, and a hooks file may well turn the root logger on.
    for name in ("crux_local", "mcp", "client", "httpx2", "httpcore2", "sse_starlette", "uvicorn"):
        logging.getLogger(name).addHandler(logging.NullHandler())
        logging.getLogger(name).propagate = False


def explanation(error: SourceError) -> str:
    """With the server's own words, which are scrubbed, and shown but never kept."""
    diagnosis = error.diagnosis
    lines = [f"{one_line(error.server)} failed: {diagnosis.summary} [{diagnosis.cause}]", f"  Fix: {diagnosis.fix}"]
    for text in (error.detail, error.stderr):
        lines += [f"  │ {line}" for line in text.splitlines()[-_QUOTED_LINES:]]
    return "\n".join(lines)
