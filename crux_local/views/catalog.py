"""The Catalog: a summary of each server, and which consumer uses which."""

from collections import Counter
from collections.abc import Collection
from datetime import datetime
from pathlib import PurePath
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from crux_local.catalog.availability import Availability
from crux_local.errors import CruxError
from crux_local.gateway.status import GatewayStatus, running_gateways
from crux_local.paths import CONFIG_NAME
from crux_local.runs.diagnosis import TOOL_PROBLEMS, Diagnosis
from crux_local.runs.spans import REPORTED
from crux_local.units import to_datetime
from crux_local.views.consumers import (
    ConsumerSelection,
    find_collisions,
    find_consumers,
    find_offers,
    find_selections,
    rule_hiding_from_all,
)
from crux_local.views.declarations import Consumer
from crux_local.views.history import read_history
from crux_local.views.lock_status import LockState, server_lock
from crux_local.views.portability import server_warnings
from crux_local.views.reader import Reader
from crux_local.views.server_state import is_present, read_server_state

ServerStatus = Literal["never_observed", "ok", "degraded", "failed"]
# `no` is for a server that only runs have shown, and `disabled` for one that its declaration turns off.
DeclaredState = Literal["yes", "no", "no_longer", "disabled"]


class ServerSummary(Struct):
    id: str
    status: ServerStatus
    declared: DeclaredState
    # True when no author named it, and the id is only what the server calls itself.
    self_reported: bool
    transport: str | None
    last_attempt_at: datetime | None
    last_success_at: datetime | None
    diagnosis: Diagnosis | None
    tool_counts: dict[Availability, int]
    # How many active tools no consumer is offered, because of a problem and because of a rule.
    withheld_count: int
    hidden_count: int
    # An estimate, for the tools that some consumer is offered.
    token_cost: int
    # None for a server that is in the lock and has yet to be listed.
    lock: LockState | None
    # These are about the latest discovery, and the rules as they are now. They do not degrade the server.
    warnings: list[Diagnosis]

    def shown_counts(self) -> dict[str, int]:
        """The counts as a person reads them, with the active tools that no model gets set apart."""
        counts = {
            "active": self.tool_counts.get("active", 0) - self.withheld_count - self.hidden_count,
            "withheld": self.withheld_count,
            "hidden": self.hidden_count,
            "stale": self.tool_counts.get("stale", 0),
            "removed": self.tool_counts.get("removed", 0),
            "expected": self.tool_counts.get("expected", 0),
        }
        return {kind: count for kind, count in counts.items() if count}


class Relation(Struct):
    """A consumer, and the ids of the servers that it uses."""

    user: Consumer
    servers: list[str]


class Catalog(Struct):
    # Servers with a problem come first, and those that are turned off or no longer declared last.
    servers: list[ServerSummary]
    relations: list[Relation]
    # What the Project Index could not read.
    index_notes: tuple[str, ...]
    gateways: list[GatewayStatus]


def catalog(reader: Reader) -> Catalog:
    servers = reader.servers()
    relations: dict[Consumer, list[str]] = {}
    for server in servers:
        for consumer in find_consumers(reader, server):
            # A config is one consumer, though it declares each server on another line.
            user = Consumer(consumer.id, "config") if consumer.kind == "config" else consumer
            relations.setdefault(user, []).append(reader.public_id(server))
    return Catalog(
        servers=sorted((summarize_server(reader, server) for server in servers), key=_sort_key),
        relations=[Relation(user, used) for user, used in sorted(relations.items(), key=lambda pair: pair[0].id)],
        index_notes=reader.declared.notes,
        gateways=running_gateways(reader.path),
    )


def summarize_server(reader: Reader, server: str) -> ServerSummary:
    # A collision depends on other servers too.
    collisions = tuple(diagnosis.summary for diagnosis in find_collisions(reader, server).values())
    key = ("summary", reader.public_id(server), hash(collisions))
    return reader.cache_for_server(server, key, lambda: _build_summary(reader, server))


def check_can_forget(reader: Reader, public_id: str) -> str:
    """Returns the server's key. A declared server is refused, since it would be back at once without its history."""
    server = reader.server_key(public_id)
    declarations = reader.declared.by_server.get(server)
    if declarations:
        place = f"{declarations[0].file}:{declarations[0].line or 1}"
        raise CruxError(f"{public_id} is still declared at {place}. Remove it there first")
    return server


def _sort_key(server: ServerSummary) -> tuple[bool, bool, bool]:
    is_set_aside = server.declared in ("no_longer", "disabled")
    return is_set_aside, server.diagnosis is None, server.lock != "differs"


def _build_summary(reader: Reader, server: str) -> ServerSummary:
    state = read_server_state(reader, server)
    offers = find_offers(reader, server)
    latest = state.latest.outcome if state.latest else None
    active = [remote for remote, tool in state.tools.items() if tool.availability == "active"]
    unoffered = [remote for remote in active if not any(offer.state == "offered" for offer in offers[remote])]
    problems = [offer.problem for remote in active for offer in offers[remote] if offer.problem]
    if latest and not latest.listing:
        problems += [warning for warning in latest.warnings if warning.cause in TOOL_PROBLEMS]

    status: ServerStatus = "degraded" if problems else "ok"
    diagnosis = problems[0] if problems else None
    if latest and state.is_failing:
        status = "failed"
        diagnosis = latest.diagnosis
    elif latest is None and not active:
        status = "never_observed"

    token_cost = 0
    for remote, tool in state.tools.items():
        is_offered = any(offer.state in ("offered", "unknown") for offer in offers[remote])
        if is_offered and is_present(tool) and tool.listed and tool.listed.has_schema:
            token_cost += tool.listed.token_cost
    transport = latest.connection.get("transport") if latest else None
    return ServerSummary(
        id=reader.public_id(server),
        status=status,
        declared=_find_declared_state(reader, server),
        self_reported=server.startswith(REPORTED),
        transport=transport or (state.authored.transport if state.authored else None),
        last_attempt_at=to_datetime(state.latest.at) if state.latest else None,
        last_success_at=to_datetime(state.last_success.at) if state.last_success else None,
        diagnosis=diagnosis,
        tool_counts=dict(Counter(tool.availability for tool in state.tools.values())),
        withheld_count=sum(any(offer.problem for offer in offers[remote]) for remote in unoffered),
        hidden_count=sum(rule_hiding_from_all(offers[remote]) is not None for remote in unoffered),
        token_cost=token_cost,
        lock=server_lock(reader, server).state,
        warnings=_collect_warnings(reader, server) + server_warnings(reader, server),
    )


def _find_declared_state(reader: Reader, server: str) -> DeclaredState:
    declarations = reader.declared.by_server.get(server)
    if declarations:
        return "disabled" if all(each.not_started for each in declarations) else "yes"
    latest = read_server_state(reader, server).latest
    if latest and latest.outcome.prompt in reader.declared.known_prompts and not find_consumers(reader, server):
        # The prompt that last used it is in the source, and no longer does.
        return "no_longer"
    authored = latest.outcome.connection.get("authored", {}) if latest else {}
    # Format 1 did not name the file, but only crux.toml has rules that are globs.
    config = authored.get("config", CONFIG_NAME if authored.get("globs") else None)
    present_config = reader.declared.config_name
    return "no_longer" if present_config and config == PurePath(present_config).name else "no"


def _collect_warnings(reader: Reader, server: str) -> list[Diagnosis]:
    """The warnings about each consumer's rules, and the other warnings of the latest discovery that worked."""
    state = read_server_state(reader, server)
    selections = find_selections(reader, server)
    remote_names = None
    if any(each.names_every_tool for each in read_history(reader, server).discoveries):
        remote_names = [remote for remote, tool in state.tools.items() if is_present(tool)]
    warnings = [each for selection in selections for each in _rule_warnings(selection, remote_names)]

    latest = state.last_success
    if latest is None:
        return warnings
    # What is wrong with a tool is said beside the tool, for each consumer.
    shown_elsewhere = set(TOOL_PROBLEMS)
    if latest.outcome.prompt or any(latest in selection.discoveries[-1:] for selection in selections):
        shown_elsewhere.add("rule_unmatched")
    return warnings + [each for each in latest.outcome.warnings if each.cause not in shown_elsewhere]


def _rule_warnings(selection: ConsumerSelection, remote_names: Collection[str] | None) -> list[Diagnosis]:
    """Warns of rules that match no tool. They are as the files read now, or else as last discovered."""
    rules = selection.use.rules if selection.use else None
    if rules is not None and remote_names is not None:
        warnings = rules.unmatched_rules(remote_names)
    else:
        reported = selection.discoveries[-1].outcome.warnings if selection.discoveries else ()
        warnings = [warning for warning in reported if warning.cause == "rule_unmatched"]
    consumer = selection.consumer
    if consumer is None or consumer.kind == "config":
        return warnings
    return [replace(each, summary=f"in the {consumer.kind} {consumer.id}, {each.summary}") for each in warnings]
