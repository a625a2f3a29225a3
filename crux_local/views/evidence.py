"""A server's present state, and its attempts, as several views need them."""

from datetime import datetime
from typing import Any

import msgspec
from msgspec import Struct

from crux_local.catalog.availability import ServerStatus, ToolState, availability, server_status
from crux_local.catalog.comparison import Difference, differences
from crux_local.catalog.evidence import UPDATE, Discovery, Proof
from crux_local.runs.diagnosis import Diagnosis
from crux_local.runs.vocabulary import Authored
from crux_local.store import catalog_queries
from crux_local.store.catalog_queries import DiscoveryRow
from crux_local.views.authorship import User
from crux_local.views.common import RunLink, moment
from crux_local.views.reader import Reader

_OUTCOMES_READ = 500


class ServerState(Struct):
    status: ServerStatus
    # By remote name.
    tools: dict[str, ToolState]
    authored: Authored | None
    latest: DiscoveryRow | None
    last_success: DiscoveryRow | None
    # The first and last discovery of each kind, oldest first.
    rows: list[DiscoveryRow]
    proofs: dict[Proof, int]

    @property
    def stale_count(self) -> int:
        return sum(tool.availability == "stale" for tool in self.tools.values())


class Attempt(Struct):
    at: datetime
    succeeded: bool
    run: RunLink | None
    diagnosis: Diagnosis | None
    warnings: tuple[Diagnosis, ...]
    list_fingerprint: str | None
    # None when the list was not reported.
    tool_count: int | None
    # `reported_name` and `reported_version` are the server's own word.
    connection: dict[str, Any]


class SinceItWorked(Struct):
    at: datetime
    run: RunLink | None
    differences: list[Difference]


def as_discoveries(reader: Reader, server: str, rows: list[DiscoveryRow]) -> list[Discovery]:
    return [Discovery(server, row.at, row.attempt, reader.outcome(row.outcome)) for row in rows]


def _work_out(reader: Reader, server: str) -> ServerState:
    rows = sorted(catalog_queries.firsts_and_lasts(reader.db, server), key=lambda r: (r.at, r.signature, r.attempt))
    discoveries, proofs = as_discoveries(reader, server, rows), catalog_queries.proofs(reader.db, server)
    tools = availability(discoveries, proofs, reader.outline)
    status = server_status(discoveries[-1] if discoveries else None, tools.values())

    declared = reader.authorship.declarations.get(server)
    observed = (each.outcome.connection.get("authored") for each in reversed(discoveries))
    authored = declared.authored if declared else msgspec.convert(next(filter(None, observed), None), Authored | None)
    for remote in (authored and authored.allow) or ():
        if authored and remote not in tools and not (authored.globs and set(remote) & set("*?[{")):
            tools[remote] = ToolState(remote, authored.prefix + remote, "expected")
    successes = [row for row, each in zip(rows, discoveries, strict=True) if each.outcome.kind != "failed"]
    return ServerState(
        status, tools, authored, rows[-1] if rows else None, successes[-1] if successes else None, rows, proofs
    )


def state_of(reader: Reader, server: str) -> ServerState:
    return reader.remembered(server, "state", lambda: _work_out(reader, server))


def attempt_of(reader: Reader, server: str, row: DiscoveryRow) -> Attempt:
    """Crux reports an attempt twice, as spans and as an index update. Each knows something that the other lacks."""
    twin = catalog_queries.twin(reader.db, server, row)
    traced, updated = (twin or row, row) if row.attempt.startswith(UPDATE) else (row, twin or row)
    outcome, other = reader.outcome(traced.outcome), reader.outcome(updated.outcome)
    listing = outcome.listing or other.listing
    return Attempt(
        moment(row.at),
        outcome.kind != "failed",
        reader.run_links([traced.run]).get(traced.run),
        outcome.diagnosis,
        outcome.warnings,
        outcome.fingerprint,
        len(reader.outline(listing.id).entries) if listing else None,
        other.connection | outcome.connection,
    )


def since_it_worked(reader: Reader, server: str, at: int, connection: dict[str, Any]) -> SinceItWorked | None:
    row = catalog_queries.last_success(reader.db, server, at)
    if row is None:
        return None
    worked = attempt_of(reader, server, row)
    return SinceItWorked(worked.at, worked.run, list(differences(worked.connection, connection)))


def users_of(reader: Reader, server: str) -> list[User]:
    """The prompts and contexts that use the server, as written in source or seen in runs."""

    def seen_in_runs() -> list[str]:
        outcomes = map(reader.outcome, catalog_queries.recent_outcomes(reader.db, server, _OUTCOMES_READ))
        return sorted({outcome.prompt for outcome in outcomes if outcome.prompt})

    written = reader.authorship.users.get(server, ())
    known = {user.id for user in written}
    return [*written, *(User(each) for each in reader.remembered(server, "users", seen_in_runs) if each not in known)]
