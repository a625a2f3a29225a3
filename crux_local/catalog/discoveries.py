"""What the Catalog is built from: discoveries, and calls that show that a tool was there."""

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
from crux_local.runs.vocabulary import SIGN_IN_STAGE, Capabilities, capabilities_among

# How a connection differs from the last one that worked.


class ConnectionDifference(Struct, frozen=True):
    what: str
    old: str | None = None
    new: str | None = None


_VALUES = {
    "transport": "transport", "executable": "executable", "protocol": "protocol",
    "reported_version": "reported version", "reported_name": "reported name", "implementation": "client",
}  # fmt: skip
_NAMES = {"variable_names": "variable", "header_names": "header"}


def _endpoint(old: str, new: str) -> ConnectionDifference:
    try:
        before, after = urlsplit(old), urlsplit(new)
    except ValueError:
        return ConnectionDifference("endpoint", old, new)
    if (before.scheme, before.netloc, before.query) == (after.scheme, after.netloc, after.query):
        return ConnectionDifference("endpoint path", before.path, after.path)
    return ConnectionDifference("endpoint", old, new)


def compare_connections(worked: dict[str, Any], now: dict[str, Any]) -> Iterator[ConnectionDifference]:
    """Takes two `Outcome.connection`s. What either did not report is not a difference."""
    old, new = (each | each.get("authored", {}) for each in (worked, now))
    for key in old.keys() & new.keys() & {"endpoint"}:
        if old[key] != new[key]:
            yield _endpoint(old[key], new[key])
    for key, what in _VALUES.items():
        if key in old and key in new and old[key] != new[key] and "resolver" not in (old[key], new[key]):
            yield ConnectionDifference(what, old[key], new[key])
    if "authored" in old and "authored" in new and "resolver" not in (old.get("transport"), new.get("transport")):
        if digests_differ(old.get("arguments_digest"), new.get("arguments_digest")):
            yield ConnectionDifference("the arguments changed")
        for key, what in _NAMES.items():
            before, after = set(old.get(key, ())), set(new.get(key, ()))
            yield from (ConnectionDifference(f"{what} {name} was removed") for name in sorted(before - after))
            yield from (ConnectionDifference(f"{what} {name} was added") for name in sorted(after - before))


# The details of a connect that "since it last worked" compares.
CONNECTION_FACTS = (
    "authored",
    "transport",
    "endpoint",
    "protocol",
    "reported_name",
    "reported_version",
    "implementation",
)
# Before the attempt id of a discovery that came as a Project Index update, and not from a span.
INDEX_UPDATE_PREFIX = "update:"
GATEWAY_SERVICE = "crux-gateway"


class DiscoveryOutcome(Struct, frozen=True, omit_defaults=True):
    """Part of the database format. Most discoveries repeat an earlier outcome, so it is stored once."""

    # `unseen` is a success whose list was not reported.
    kind: Literal["listed", "unseen", "failed"]
    listing: ListingRef | None = None
    fingerprint: str | None = None
    diagnosis: Diagnosis | None = None
    warnings: tuple[Diagnosis, ...] = ()
    connection: dict[str, Any] = {}
    prompt: str | None = None
    # How many tools the server listed, where the list itself was not reported.
    tool_count: int | None = None
    by_gateway: bool = False
    # What the client declared. A server may list other tools to a client that declares others.
    capabilities: Capabilities = ()


class Discovery(Struct, gc=False):
    server: str
    at: int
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


def _discovery(step: Step, server: str, connect: Step | None, prompt: str | None) -> Discovery:
    details = connect.details | step.details if connect else step.details
    outcome = DiscoveryOutcome(
        "failed" if step.failed else "listed" if step.listing else "unseen",
        step.listing,
        None if step.failed else details.get("list_fingerprint"),
        step.diagnosis,
        (connect.fact.warnings if connect else ()) + step.fact.warnings,
        {name: details[name] for name in CONNECTION_FACTS if name in details},
        prompt,
        tool_count=None if step.listing else details.get("discovered"),
        by_gateway=step.node.span.service == GATEWAY_SERVICE,
        capabilities=capabilities_among(details.get("capabilities", "").split(",")),
    )
    return Discovery(server, step.end or step.start, step.fact.ref or step.node.span.key, outcome)


def find_discoveries(run: Run) -> list[Discovery]:
    found, connects = [], {}
    offered = {fact.server: (node, fact) for node, fact in run.offers}
    for step in run.steps:
        if not (server := step.server):
            continue
        if step.phase == "connect":
            connects[server] = connects[step.fact.ref or server] = step
            if step.failed and step.details.get("stage") != SIGN_IN_STAGE:
                found.append(_discovery(step, server, None, run.prompt))
        elif step.phase == "discover" and (step.failed or (step.status == "ok" and server not in offered)):
            found.append(_discovery(step, server, connects.get(step.fact.ref or server), run.prompt))
    seen = set()
    for node, fact in run.offers:
        if fact.server and (fact.server, fact.listing) not in seen:
            seen.add((fact.server, fact.listing))
            found.append(Discovery(fact.server, node.start, node.span.key, DiscoveryOutcome("listed", fact.listing)))
    return found


def find_called_tool(step: Step) -> CalledTool | None:
    if not step.server or not step.tool:
        return None
    if step.inferred:
        # Other clients report an unknown tool like any failed one, so only success proves anything.
        # The outer name is left out, as it may be that of a local function around the request.
        remote = step.remote or step.tool
        return CalledTool(step.server, remote, remote) if step.status == "ok" else None
    if not step.remote:
        return None
    if not (details := step.details):
        return CalledTool(step.server, step.remote, step.tool)
    fingerprints = (details.get(name, "") for name in ("list_fingerprint", "input_fingerprint", "output_fingerprint"))
    return CalledTool(step.server, step.remote, step.tool, *fingerprints)


# A discovery as the Catalog reads it: once, however many wires reported it, and with the tools that it showed.


@lru_cache(maxsize=1024)
def _shared(names: frozenset[str]) -> frozenset[str]:
    """Most of a server's listings have the same names. One set then serves them all, and compares at once."""
    return names


class IndexedListing(Struct, eq=False):
    """The tools of one listing. Many observations share one."""

    scope: Scope
    complete: bool
    # By remote name.
    entries: dict[str, ListingEntry]
    names: frozenset[str]
    # None when no tool shows it.
    prefix: str | None

    @classmethod
    def of(cls, outline: StoredListing) -> "IndexedListing":
        # Of two tools with one name, the first is the one that counts.
        entries = {entry.remote: entry for entry in reversed(outline.entries)}
        first = next(iter(outline.entries), None)
        prefix = first.name.removesuffix(first.remote) if first and first.name.endswith(first.remote) else None
        return cls(outline.scope, outline.complete, entries, _shared(frozenset(entries)), prefix)

    def exposed_only(self) -> "IndexedListing":
        """What the fingerprint of a whole listing stands for: the exposed tools, and not all of their definitions."""
        return IndexedListing.of(
            StoredListing(PARTIAL, True, [entry for entry in self.entries.values() if entry.exposed])
        )


class ResolvedOutcome(Struct, eq=False):
    """What a discovery found. Discoveries that found exactly the same share one."""

    outcome: DiscoveryOutcome
    # None for a failure that listed nothing, and for a fingerprint whose list was never reported.
    listed: IndexedListing | None
    failed: bool
    # The listing, if drift can be judged from it: it is as the server sent it, and it did not break off.
    comparable: IndexedListing | None
    # How many tools the server listed, selected or not. None where that was not reported.
    tool_count: int | None
    # True for a whole listing, and for a selection that left nothing out.
    names_every_tool: bool

    @classmethod
    def of(cls, outcome: DiscoveryOutcome, listed: IndexedListing | None) -> "ResolvedOutcome":
        failed = outcome.kind == "failed"
        comparable = listed if listed and listed.complete and not failed and listed.scope != PARTIAL else None
        tool_count = len(listed.entries) if listed and listed.scope == "whole" else outcome.tool_count
        names_every_tool = comparable is not None and tool_count == len(comparable.entries)
        return cls(outcome, listed, failed, comparable, tool_count, names_every_tool)


class ResolvedDiscovery(Struct, frozen=True, gc=False):
    at: int
    attempt: str
    # The number of its run, or 0 if there is none.
    run: int
    found: ResolvedOutcome

    @property
    def key(self) -> tuple[int, str]:
        return self.at, self.attempt

    @property
    def outcome(self) -> DiscoveryOutcome:
        return self.found.outcome

    @property
    def listed(self) -> IndexedListing | None:
        return self.found.listed

    @property
    def failed(self) -> bool:
        return self.found.failed

    @property
    def comparable(self) -> IndexedListing | None:
        return self.found.comparable

    @property
    def tool_count(self) -> int | None:
        return self.found.tool_count

    @property
    def names_every_tool(self) -> bool:
        return self.found.names_every_tool
