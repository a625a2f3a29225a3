"""What the Catalog is built from: discoveries, and calls that show that a tool was there.

A `Discovery` is found in a run and stored. A `ResolvedDiscovery` is read back, with its listing looked up.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any, Literal
from urllib.parse import urlsplit

from msgspec import Struct

from crux_local.catalog.definitions import PARTIAL, ListingEntry, Scope, StoredListing
from crux_local.privacy.digests import digests_differ
from crux_local.runs.diagnosis import Diagnosis
from crux_local.runs.run import Run
from crux_local.runs.spans import ListingRef
from crux_local.runs.steps import Step
from crux_local.runs.vocabulary import GATEWAY_SERVICE, SIGN_IN_STAGE, Capabilities, capabilities_among

# This starts the attempt id of a discovery that came as a Project Index update, and not from a span.
INDEX_UPDATE_PREFIX = "update:"

# The details of a connect that are kept with a discovery, so that it can be compared with the last that worked.
_CONNECTION_DETAILS = (
    "authored",
    "transport",
    "endpoint",
    "protocol",
    "reported_name",
    "reported_version",
    "implementation",
)
_CONNECTION_VALUE_LABELS = {
    "transport": "transport",
    "executable": "executable",
    "protocol": "protocol",
    "reported_version": "reported version",
    "reported_name": "reported name",
    "implementation": "client",
}
_CONNECTION_NAME_LABELS = {"variable_names": "variable", "header_names": "header"}

# `unseen` is a success whose listing was not reported.
OutcomeKind = Literal["listed", "unseen", "failed"]
ToolNames = frozenset[str]
# The time and the attempt id, which identify a discovery and put discoveries in order.
DiscoveryKey = tuple[int, str]


class DiscoveryOutcome(Struct, frozen=True, omit_defaults=True):
    """Part of the database format. Most discoveries repeat an earlier outcome, so each outcome is stored once."""

    kind: OutcomeKind
    listing: ListingRef | None = None
    fingerprint: str | None = None
    diagnosis: Diagnosis | None = None
    warnings: tuple[Diagnosis, ...] = ()
    connection: dict[str, Any] = {}
    prompt: str | None = None
    # How many tools the server listed, where the listing itself was not reported.
    tool_count: int | None = None
    by_gateway: bool = False
    # What the client declared. A server may list other tools to a client that declares other capabilities.
    capabilities: Capabilities = ()
    # The name that a tapped client gives itself.
    editor: str | None = None


class Discovery(Struct, gc=False):
    server: str
    at: int
    # An id that is the same in every report of this discovery.
    attempt: str
    outcome: DiscoveryOutcome


class CalledTool(Struct, frozen=True, array_like=True, gc=False):
    """A call that reached a tool."""

    server: str
    remote: str
    tool: str
    list_fingerprint: str = ""
    input_fingerprint: str = ""
    output_fingerprint: str = ""


def find_discoveries(run: Run) -> list[Discovery]:
    """The run's discover steps and failed connects, and the tools that its models were offered."""
    discoveries = []
    # The latest connect, both by its server and by the id of its attempt.
    connects: dict[str, Step] = {}
    offered_servers = {fact.server for _, fact in run.model_listings}
    for step in run.steps:
        server = step.server
        if not server:
            continue
        if step.phase == "connect":
            connects[server] = step
            connects[step.fact.ref or server] = step
            if step.failed and step.details.get("stage") != SIGN_IN_STAGE:
                discoveries.append(_make_discovery(step, server, connect=None, prompt=run.prompt))
        elif step.phase == "discover" and (step.failed or (step.status == "ok" and server not in offered_servers)):
            connect = connects.get(step.fact.ref or server)
            discoveries.append(_make_discovery(step, server, connect=connect, prompt=run.prompt))
    seen = set()
    for node, fact in run.model_listings:
        if fact.server and (fact.server, fact.listing) not in seen:
            seen.add((fact.server, fact.listing))
            outcome = DiscoveryOutcome("listed", fact.listing)
            discoveries.append(Discovery(fact.server, node.start, node.span.key, outcome))
    return discoveries


def _make_discovery(step: Step, server: str, connect: Step | None, prompt: str | None) -> Discovery:
    details = connect.details | step.details if connect else step.details
    kind: OutcomeKind = "listed" if step.listing else "unseen"
    outcome = DiscoveryOutcome(
        kind="failed" if step.failed else kind,
        listing=step.listing,
        fingerprint=None if step.failed else details.get("list_fingerprint"),
        diagnosis=step.diagnosis,
        warnings=(connect.fact.warnings if connect else ()) + step.fact.warnings,
        connection={name: details[name] for name in _CONNECTION_DETAILS if name in details},
        prompt=prompt,
        tool_count=None if step.listing else details.get("discovered"),
        by_gateway=step.node.span.service == GATEWAY_SERVICE,
        capabilities=capabilities_among(details.get("capabilities", "").split(",")),
        editor=details.get("client"),
    )
    return Discovery(server, at=step.end or step.start, attempt=step.fact.ref or step.node.span.key, outcome=outcome)


def find_called_tool(step: Step) -> CalledTool | None:
    """The tool that the call shows to exist, if it shows that."""
    if not step.server or not step.tool:
        return None
    if step.inferred:
        # Other clients report a call to an unknown tool like any failed call, so only success proves anything.
        # The outer span's name is left out, since it may be that of a local function around the request.
        remote = step.remote or step.tool
        return CalledTool(step.server, remote, remote) if step.status == "ok" else None
    if not step.remote:
        return None
    return CalledTool(
        server=step.server,
        remote=step.remote,
        tool=step.tool,
        list_fingerprint=step.details.get("list_fingerprint", ""),
        input_fingerprint=step.details.get("input_fingerprint", ""),
        output_fingerprint=step.details.get("output_fingerprint", ""),
    )


class IndexedListing(Struct, eq=False):
    """A stored listing with its tools by remote name. Many discoveries share one."""

    scope: Scope
    complete: bool
    entries: dict[str, ListingEntry]
    names: ToolNames
    # None when no tool's name shows the prefix.
    prefix: str | None

    @classmethod
    def from_stored(cls, listing: StoredListing) -> "IndexedListing":
        # Of two tools with one name, the first counts.
        entries = {entry.remote: entry for entry in reversed(listing.entries)}
        first = next(iter(listing.entries), None)
        prefix = first.name.removesuffix(first.remote) if first and first.name.endswith(first.remote) else None
        return cls(listing.scope, listing.complete, entries, names=_intern_names(frozenset(entries)), prefix=prefix)

    def exposed_only(self) -> "IndexedListing":
        """As much of a whole listing as its fingerprint covers: the exposed tools, and part of each definition."""
        exposed = [entry for entry in self.entries.values() if entry.exposed]
        return IndexedListing.from_stored(StoredListing(scope=PARTIAL, complete=True, entries=exposed))


@lru_cache(maxsize=1024)
def _intern_names(names: ToolNames) -> ToolNames:
    """Most of a server's listings have the same names. One set then serves them all, and is quick to compare."""
    return names


class ResolvedOutcome(Struct, eq=False):
    """An outcome with its listing. Discoveries that found exactly the same share one."""

    outcome: DiscoveryOutcome
    # None for a failure that listed nothing, and for a fingerprint whose listing was never reported.
    listed: IndexedListing | None
    failed: bool
    # The listing again, if drift can be judged from it: it is not partial, and it did not break off.
    comparable: IndexedListing | None
    # How many tools the server listed, selected or not. None where that was not reported.
    tool_count: int | None
    # True for a whole listing, and for a selection that left nothing out.
    names_every_tool: bool

    @classmethod
    def from_outcome(cls, outcome: DiscoveryOutcome, listed: IndexedListing | None) -> "ResolvedOutcome":
        failed = outcome.kind == "failed"
        comparable = listed if listed and listed.complete and not failed and listed.scope != PARTIAL else None
        tool_count = len(listed.entries) if listed and listed.scope == "whole" else outcome.tool_count
        return cls(
            outcome=outcome,
            listed=listed,
            failed=failed,
            comparable=comparable,
            tool_count=tool_count,
            names_every_tool=comparable is not None and tool_count == len(comparable.entries),
        )


class ResolvedDiscovery(Struct, frozen=True, gc=False):
    """A discovery as the Catalog reads it: once, however many formats reported it, and with its listing."""

    at: int
    attempt: str
    # The number of its run, or 0 if there is none.
    run: int
    resolved: ResolvedOutcome

    @property
    def key(self) -> DiscoveryKey:
        return self.at, self.attempt

    @property
    def outcome(self) -> DiscoveryOutcome:
        return self.resolved.outcome

    @property
    def listed(self) -> IndexedListing | None:
        return self.resolved.listed

    @property
    def failed(self) -> bool:
        return self.resolved.failed

    @property
    def comparable(self) -> IndexedListing | None:
        return self.resolved.comparable

    @property
    def tool_count(self) -> int | None:
        return self.resolved.tool_count

    @property
    def names_every_tool(self) -> bool:
        return self.resolved.names_every_tool


class ConnectionDifference(Struct, frozen=True):
    """One way in which a connection differs from the last that worked."""

    what: str
    old: str | None = None
    new: str | None = None


def compare_connections(worked: dict[str, Any], now: dict[str, Any]) -> Iterator[ConnectionDifference]:
    """Takes the `connection` of two outcomes. A detail that either did not report is not a difference."""
    old = worked | worked.get("authored", {})
    new = now | now.get("authored", {})
    changed = {key for key in old.keys() & new.keys() if old[key] != new[key]}
    if "endpoint" in changed:
        yield _compare_endpoints(old["endpoint"], new["endpoint"])
    # A resolver is a function that chooses the transport at run time, so what was authored says nothing about it.
    for key, label in _CONNECTION_VALUE_LABELS.items():
        if key in changed and "resolver" not in (old[key], new[key]):
            yield ConnectionDifference(label, old[key], new[key])
    if "authored" not in old or "authored" not in new or "resolver" in (old.get("transport"), new.get("transport")):
        return
    if digests_differ(old.get("arguments_digest"), new.get("arguments_digest")):
        yield ConnectionDifference("the arguments changed")
    for key, label in _CONNECTION_NAME_LABELS.items():
        old_names = set(old.get(key, ()))
        new_names = set(new.get(key, ()))
        yield from (ConnectionDifference(f"{label} {name} was removed") for name in sorted(old_names - new_names))
        yield from (ConnectionDifference(f"{label} {name} was added") for name in sorted(new_names - old_names))


def _compare_endpoints(old: str, new: str) -> ConnectionDifference:
    try:
        before, after = urlsplit(old), urlsplit(new)
    except ValueError:
        return ConnectionDifference("endpoint", old, new)
    if (before.scheme, before.netloc, before.query) == (after.scheme, after.netloc, after.query):
        return ConnectionDifference("endpoint path", before.path, after.path)
    return ConnectionDifference("endpoint", old, new)
