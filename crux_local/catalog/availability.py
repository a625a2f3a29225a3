"""Which tools a server has. A pure function of its evidence in observed-time order."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Literal

from msgspec import Struct

from crux_local.catalog.evidence import Discovery, Outcome, Proof
from crux_local.catalog.outline import Entry, Outline
from crux_local.runs.diagnosis import TOOL_PROBLEMS

Availability = Literal["active", "stale", "removed", "expected"]
ServerStatus = Literal["never_observed", "ok", "degraded", "failed"]
StaleReason = Literal["failed", "incomplete", "unseen"]
LoadListing = Callable[[str], Outline]


class ToolState(Struct, gc=False):
    remote: str
    name: str
    availability: Availability = "active"
    stale_reason: StaleReason | None = None
    # When it was last shown to exist.
    seen_at: int = 0
    # The latest listing entry. After an unknown list it may be out of date; `proof` then has the fingerprints.
    listed: Entry | None = None
    scope: str | None = None
    proof: Proof | None = None
    selected_once: bool = False


class ToolStates:
    """Feed it a server's evidence, oldest first."""

    def __init__(self, load: LoadListing, discoveries: Iterable[Discovery], proofs: Iterable[Proof]) -> None:
        self.tools: dict[str, ToolState] = {}
        self._load = load
        # A fingerprint names a list whenever that list was reported, even afterwards.
        self._known = {
            outcome.fingerprint: outcome.listing.id
            for outcome in (each.outcome for each in discoveries)
            if outcome.fingerprint and outcome.listing and outcome.listing.complete
        }
        self._members: dict[str, list[Proof]] = defaultdict(list)
        for proof in proofs:
            self._members[proof.list_fingerprint].append(proof)

    def discovered(self, at: int, outcome: Outcome) -> None:
        if outcome.listing:
            self._listed(at, self._load(outcome.listing.id), outcome.kind == "listed")
        elif outcome.kind == "failed":
            self._go_stale("failed")
        elif outcome.fingerprint in self._known:
            # A fingerprint covers only the exposed tools, so it stands for a selection.
            listing = self._load(self._known[outcome.fingerprint])
            self._listed(at, Outline("selection", True, [entry for entry in listing.entries if entry.exposed]), True)
        else:
            self._go_stale("unseen")
            for proof in self._members.get(outcome.fingerprint or "none", ()):
                self.called(at, proof)

    def called(self, at: int, proof: Proof) -> None:
        tool = self._shown(proof.remote, proof.tool, at)
        if proof.input_fingerprint:
            tool.proof = proof
        tool.selected_once |= bool(proof.list_fingerprint)

    def _shown(self, remote: str, name: str, at: int) -> ToolState:
        if (tool := self.tools.get(remote)) is None:
            tool = self.tools[remote] = ToolState(remote, name)
        tool.name, tool.availability, tool.stale_reason, tool.seen_at = name, "active", None, at
        return tool

    def _go_stale(self, reason: StaleReason) -> None:
        for tool in self.tools.values():
            if tool.availability != "removed":
                tool.availability, tool.stale_reason = "stale", reason

    def _listed(self, at: int, listing: Outline, succeeded: bool) -> None:
        complete, scope = succeeded and listing.complete, listing.scope
        names = set()
        for entry in listing.entries:
            remote = entry.remote
            known = self.tools.get(remote)
            if (known and not complete) or (remote in names and not entry.exposed):
                continue
            names.add(remote)
            # A glimpse is the least exact source, so it fills in for the others and never replaces them.
            outranked = known and scope == "glimpse" and known.scope not in (None, "glimpse")
            tool = self._shown(remote, known.name if known and outranked else entry.name, at)
            if not outranked:
                tool.listed, tool.scope, tool.proof = entry, scope, None
            tool.selected_once |= scope == "selection"
        if not complete:
            self._go_stale("incomplete")
        elif scope != "glimpse":
            for tool in self.tools.values():
                if tool.remote not in names and (scope == "whole" or tool.selected_once):
                    tool.availability, tool.stale_reason = "removed", None


def replay(
    discoveries: list[Discovery], proofs: dict[Proof, int], load: LoadListing
) -> Iterator[tuple[Discovery | None, dict[str, ToolState]]]:
    """The tools after each piece of evidence. `proofs` has the time of the latest call of each kind."""
    discoveries = sorted(discoveries, key=lambda each: (each.at, each.outcome.signature, each.attempt))
    ordered_proofs = sorted(
        proofs, key=lambda proof: (proofs[proof], proof.remote, proof.tool, proof.input_fingerprint)
    )
    states = ToolStates(load, discoveries, ordered_proofs)
    reported = {each.outcome.fingerprint for each in discoveries}
    events: list[tuple[int, Discovery | Proof]] = [(each.at, each) for each in discoveries]
    # A call that names a reported list says what that list held, and nothing about when.
    events += [(proofs[proof], proof) for proof in ordered_proofs if proof.list_fingerprint not in reported]
    for at, event in sorted(events, key=lambda pair: pair[0]):
        if isinstance(event, Proof):
            states.called(at, event)
            yield None, states.tools
        else:
            states.discovered(at, event.outcome)
            yield event, states.tools


def availability(discoveries: list[Discovery], proofs: dict[Proof, int], load: LoadListing) -> dict[str, ToolState]:
    """The tools by remote name. Of discoveries with one signature only the first and the last matter."""
    last = deque(replay(discoveries, proofs, load), maxlen=1)
    return last[0][1] if last else {}


def server_status(latest: Discovery | None, tools: Iterable[ToolState]) -> ServerStatus:
    if latest and latest.outcome.kind == "failed":
        return "failed"
    current = [tool for tool in tools if tool.availability == "active"]
    if latest is None and not current:
        return "never_observed"
    warned = latest and any(warning.cause in TOOL_PROBLEMS for warning in latest.outcome.warnings)
    return "degraded" if warned or any(tool.listed and tool.listed.problem for tool in current) else "ok"
