"""What the lists of runs and of calls share: a time range, and the kinds of step that a filter means."""

from msgspec import Struct

from crux_local.runs.diagnosis import Phase
from crux_local.runs.spans import REPORTED, StepStatus, server_name
from crux_local.store.database import Connection
from crux_local.store.sql import END_OF_TIME, Sql, all_of

# The outcome that stands for all of these. A step that waits for a person has not gone wrong.
WENT_WRONG = "wrong"
_WRONG = "('error', 'invalid', 'denied', 'blocked')"


class TimeRange(Struct, frozen=True):
    """In Unix nanoseconds. `until` is the first moment outside it."""

    since: int = 0
    until: int = END_OF_TIME


class Position(Struct, frozen=True):
    """A place in a list, and the way to go from it."""

    key: tuple[int, ...]
    newer: bool = False


class StepKind(Struct, frozen=True, gc=False):
    phase: Phase
    status: StepStatus
    # With its prefix, if the name is only what the server calls itself.
    server: str | None
    tool: str | None
    remote_name: str | None
    cause: str | None
    # As SQLite gives them: whether the server is inferred, and whether there is any sign of MCP.
    is_inferred: int
    is_mcp: int


IS_INFERRED = "(infer_by IS NOT NULL AND server IS NOT NULL)"
KIND_COLUMNS = f"""phase, kinds.status, iif(is_self_reported, '{REPORTED}' || server, server), tool, remote_name, cause,
                   {IS_INFERRED}, is_mcp OR server IS NOT NULL"""


def kind_conditions(
    *, server: str = "", tool: str = "", phase: str = "", outcome: str = "", cause: str = ""
) -> list[Sql]:
    """On a row of `step_kinds AS kinds`. Each empty filter is left out."""
    conditions: list[Sql] = []
    if server:
        conditions.append(("server = ?", [server_name(server)]))
    if tool:
        conditions.append(("? IN (tool, remote_name)", [tool]))
    if phase:
        conditions.append(("phase = ?", [phase]))
    if outcome == WENT_WRONG:
        conditions.append((f"kinds.status IN {_WRONG}", []))
    elif outcome:
        conditions.append(("kinds.status = ?", [outcome]))
    if cause:
        conditions.append(("cause = ?", [cause]))
    return conditions


def kinds_where(conditions: list[Sql]) -> Sql:
    text, values = all_of(conditions)
    return f"SELECT id FROM step_kinds AS kinds WHERE {text}", values


def server_names(db: Connection) -> list[str]:
    """Of every server that a step names."""
    query = "SELECT DISTINCT server FROM step_kinds WHERE server IS NOT NULL ORDER BY server"
    return [name for (name,) in db.execute(query)]


def causes_of_calls(db: Connection) -> list[str]:
    query = "SELECT DISTINCT cause FROM step_kinds WHERE phase = 'call' AND cause IS NOT NULL ORDER BY cause"
    return [cause for (cause,) in db.execute(query)]
