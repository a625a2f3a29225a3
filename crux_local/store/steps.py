"""The steps of runs: how they are written, and the conditions by which the lists of runs and calls filter them.

Steps that differ only in their time are of one *kind*, and share a row of `step_kinds`. That table is small, so a
filter is asked of it first.
"""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from hashlib import blake2b

from msgspec import Struct
from msgspec.structs import asdict, astuple

from crux_local.runs.diagnosis import Phase
from crux_local.runs.run import Run
from crux_local.runs.spans import REPORTED, StepStatus, server_name
from crux_local.runs.steps import Step, named_servers
from crux_local.runs.vocabulary import GATEWAY_SERVICE
from crux_local.store.database import Connection
from crux_local.store.inference import first_tools
from crux_local.store.sql import END_OF_TIME, IN_LIST, all_of, encode, insert_rows, json_list

# The value of the `outcome` filter that stands for every status in `HAS_GONE_WRONG`.
WENT_WRONG = "wrong"
# What pages say of a call for which `IS_NOT_MCP` holds.
NOT_MCP = "not known to be MCP"

# Conditions on a row of `step_kinds AS kinds`. A step that waits for a person has not gone wrong.
HAS_GONE_WRONG = "kinds.status IN ('error', 'invalid', 'denied', 'blocked')"
IS_INFERRED = "(called_as IS NOT NULL AND server IS NOT NULL)"
IS_NOT_MCP = "(NOT is_mcp AND server IS NULL)"
# The fields of a `StepKind`, in order.
KIND_COLUMNS = f"""phase, kinds.status, iif(is_self_reported, '{REPORTED}' || server, server), tool, remote_name, cause,
                   {IS_INFERRED}, NOT {IS_NOT_MCP}"""
# Joins a row of `runs` to its rows of `run_steps`.
IS_STEP_OF_RUN = "run_steps.run_started = runs.started AND run_steps.run = runs.n"


class StepKind(Struct, frozen=True, gc=False):
    phase: Phase
    status: StepStatus
    # Begins with `REPORTED` if the name is only what the server calls itself.
    server: str | None
    tool: str | None
    remote_name: str | None
    cause: str | None
    # These two are 0 or 1, as SQLite gives them.
    is_inferred: int
    is_mcp: int


class TimeRange(Struct, frozen=True):
    """In Unix nanoseconds. `until` is the first moment outside the range."""

    since: int = 0
    until: int = END_OF_TIME


class Position(Struct, frozen=True):
    """A place in a list of runs or calls, and which way to go from it."""

    key: tuple[int, ...]
    newer: bool = False


class KindFilter(Struct, frozen=True):
    """What a step must be. An empty field allows anything."""

    server: str = ""
    tool: str = ""
    phase: str = ""
    outcome: str = ""
    cause: str = ""

    def conditions(self) -> list[str]:
        """Conditions on `step_kinds AS kinds`, which need `parameters`."""
        conditions = []
        if self.server:
            conditions.append("server = :server")
        if self.tool:
            conditions.append(":tool IN (tool, remote_name)")
        if self.phase:
            conditions.append("phase = :phase")
        if self.outcome:
            conditions.append(HAS_GONE_WRONG if self.outcome == WENT_WRONG else "kinds.status = :outcome")
        if self.cause:
            conditions.append("cause = :cause")
        return conditions

    def parameters(self) -> dict[str, object]:
        return asdict(self) | {"server": server_name(self.server)}


def select_kinds(conditions: list[str]) -> str:
    return f"SELECT id FROM step_kinds AS kinds WHERE {all_of(conditions)}"


def server_names(db: Connection) -> list[str]:
    """Every server that a step names."""
    query = "SELECT DISTINCT server FROM step_kinds WHERE server IS NOT NULL ORDER BY server"
    return [name for (name,) in db.execute(query)]


def causes_of_calls(db: Connection) -> list[str]:
    query = "SELECT DISTINCT cause FROM step_kinds WHERE phase = 'call' AND cause IS NOT NULL ORDER BY cause"
    return [cause for (cause,) in db.execute(query)]


class _InferenceColumns(Struct, frozen=True, gc=False):
    """The columns of `step_kinds` that matter only where the spans name no server. The schema describes them."""

    is_mcp: bool = True
    called_as: str | None = None
    servers_of_run: str | None = None
    tools_of_connection: str | None = None


_NOTHING_TO_INFER = _InferenceColumns()
_KindRow = tuple[object, ...]
_INSERT_KIND = """
    INSERT INTO step_kinds
    VALUES (?, ?, ?, nullif(?, ''), ?, nullif(?, ''), nullif(?, ''), nullif(?, ''), ?, ?, ?, ?, FALSE)
"""


def save_steps(db: Connection, runs: Mapping[int, Run]) -> None:
    """Takes the runs by their numbers. They must have no stored steps."""
    kinds: dict[object, _KindRow] = {}
    rows = []
    for number, run in runs.items():
        inference = _inference_columns(run.steps)
        for n, step in enumerate(run.steps):
            cause = step.diagnosis.cause if step.diagnosis else ""
            kind = _kind_row((step.phase, step.status, step.server, step.tool, step.remote, cause), inference[n])
            kind_id = kind[0]
            kinds[kind_id] = kind
            # Python binds None and bool several times more slowly than a number.
            duration = -1 if step.end is None else max(step.end - step.start, 0)
            is_call = 1 if step.phase == "call" else 0
            rows.append((run.start, number, n, kind_id, is_call, step.start, duration, step.node.span.span_id))

    query = "SELECT value FROM json_each(?) WHERE value NOT IN (SELECT id FROM step_kinds)"
    new_kinds = [kinds[kind_id] for (kind_id,) in db.execute(query, (json_list(kinds),))]
    db.executemany(_INSERT_KIND, new_kinds)
    insert_rows(db, "INSERT INTO run_steps", "(?, ?, ?, ?, ?, ?, nullif(?, -1), ?)", rows)

    unoffered = [row for number, run in runs.items() if run.status != "ok" for row in _unoffered_calls(number, run)]
    db.executemany("INSERT INTO unoffered_calls VALUES (?, ?, ?, ?, ?)", unoffered)


def delete_steps(db: Connection, runs: list[int]) -> None:
    """The rows of these runs must still be there, since a step is found by the start of its run."""
    numbers = (json_list(runs),)
    starts = f"SELECT started, n FROM runs WHERE n {IN_LIST}"
    db.execute(f"DELETE FROM run_steps WHERE (run_started, run) IN ({starts})", numbers)
    db.execute(f"DELETE FROM unoffered_calls WHERE run {IN_LIST}", numbers)


def delete_unused_kinds(db: Connection) -> None:
    db.execute("DELETE FROM step_kinds WHERE NOT EXISTS (SELECT 1 FROM run_steps WHERE kind = step_kinds.id)")


@lru_cache(maxsize=8192)
def _kind_row(step: tuple[str, str, str | None, str | None, str | None, str], inference: _InferenceColumns) -> _KindRow:
    """A row of `step_kinds`, whose id is a digest of its other columns."""
    phase, status, server, tool, remote_name, cause = step
    server = server or ""
    tool = tool or ""
    is_self_reported = int(server.startswith(REPORTED))
    from_step = (phase, status, server_name(server), is_self_reported, tool, remote_name or tool, cause)
    columns = (*from_step, *astuple(inference))
    digest = blake2b(encode(columns), digest_size=8).digest()
    return int.from_bytes(digest, signed=True), *columns


def _inference_columns(steps: list[Step]) -> list[_InferenceColumns]:
    """For each step of a run, what `store.inference` needs in order to find its server."""
    columns = [_NOTHING_TO_INFER] * len(steps)
    without_server = [(n, step) for n, step in enumerate(steps) if not step.server]
    if not without_server:
        return columns

    servers_of_run = json_list(named_servers(steps))
    tools_by_connection = first_tools(steps)
    for n, step in without_server:
        called_as = step.infer_by
        if step.inferred:
            goes_by_connection = called_as == "" and step.phase != "call"
            tools = tools_by_connection.get(step.connection) if goes_by_connection else None
            columns[n] = _InferenceColumns(
                is_mcp=step.tool_kind == "mcp",
                called_as=called_as,
                tools_of_connection=json_list(tools) if tools else None,
            )
        elif step.tool:
            columns[n] = _InferenceColumns(called_as=called_as, servers_of_run=servers_of_run)
    return columns


def _unoffered_calls(number: int, run: Run) -> Iterator[tuple[object, ...]]:
    """The run's rows of `unoffered_calls`."""
    prefixes: dict[str, str] = {}
    for step in run.steps:
        if step.server and step.phase == "connect":
            prefixes.setdefault(step.server, step.details.get("authored", {}).get("prefix", ""))
        elif step.server and step.tool and step.remote:
            prefixes[step.server] = step.tool.removesuffix(step.remote)

    for n, step in enumerate(run.steps):
        if step.phase != "call" or not step.failed or not step.tool or step.server or step.inferred:
            continue
        if step.node.span.service == GATEWAY_SERVICE:
            yield number, n, "", step.tool, step.start
            continue
        for server, prefix in prefixes.items():
            if step.tool.startswith(prefix):
                yield number, n, server, step.tool.removeprefix(prefix), step.start
