"""Which of a server's tools a model provider will refuse.

This is worked out from the definitions when it is shown, and never stored, so that it follows the present rules and
covers lists that any sender reported.
"""

from collections import Counter
from collections.abc import Iterable

from crux_local.catalog.availability import ToolState
from crux_local.catalog.definitions import PARTIAL, Definition, ListedTool
from crux_local.catalog.portability.refusals import ProviderRefusal, count_refusals, name_refusals, schema_refusals
from crux_local.catalog.portability.rules import DEFAULT_MODES, ProviderMode
from crux_local.privacy.escaping import one_line
from crux_local.runs.diagnosis import Diagnosis
from crux_local.store import listings
from crux_local.views.consumers import ToolOffer, find_offers
from crux_local.views.reader import Reader
from crux_local.views.server_state import is_present, read_server_state


def portability_warnings(tools: Iterable[ListedTool]) -> list[Diagnosis]:
    """The warnings for the tools of one discovery that a model would be offered."""
    exposed = [tool for tool in tools if tool.exposed or _is_collision(tool.problem)]
    warnings = [_make_warning(None, refusal) for refusal in count_refusals(len(exposed))]
    for tool in exposed:
        refusals = name_refusals(tool.exposed_name) + schema_refusals(tool.definition.input_schema)
        warnings += [_make_warning(tool.definition.name, refusal) for refusal in refusals]
    return warnings


def server_warnings(reader: Reader, server: str) -> list[Diagnosis]:
    """The warnings for the tools that the server has now, and that some consumer offers to a model."""
    offers = find_offers(reader, server)
    offered: dict[str, list[ToolOffer]] = {}
    definition_ids: dict[str, str] = {}
    for remote, tool in sorted(read_server_state(reader, server).tools.items()):
        if is_present(tool) and tool.listed and has_original_definition(tool):
            offered[remote] = [offer for offer in offers[remote] if _may_reach_a_model(offer)]
            if offered[remote] and tool.listed.has_schema:
                definition_ids[remote] = tool.listed.definition

    wanted = frozenset(definition_ids.values())
    by_definition = reader.cache_by_content(("refusals", wanted), lambda: _schema_refusals_by_id(reader, wanted))
    counts = Counter(offer.consumer for each in offered.values() for offer in each if offer.state == "offered")
    warnings = [_make_warning(None, refusal) for refusal in count_refusals(max(counts.values(), default=0))]
    for remote, tool_offers in offered.items():
        refusals = _name_refusals(tool_offers, DEFAULT_MODES) + by_definition.get(definition_ids.get(remote, ""), [])
        warnings += [_make_warning(remote, refusal) for refusal in refusals]
    return warnings


def tool_refusals(
    definition: Definition, offers: list[ToolOffer], modes: tuple[ProviderMode, ...]
) -> list[ProviderRefusal]:
    """This is for a tool's own page, which shows refusals even for a tool that is hidden."""
    return _name_refusals(offers, modes) + schema_refusals(definition.input_schema, modes)


def has_original_definition(tool: ToolState) -> bool:
    """A definition as a model was shown it has already been reshaped for that model's provider."""
    return tool.scope != PARTIAL


def _is_collision(problem: Diagnosis | None) -> bool:
    """A tool whose name collides may still reach a provider, since many clients add the server's name to it."""
    return problem is not None and "other_server" in problem.evidence


def _may_reach_a_model(offer: ToolOffer) -> bool:
    return offer.state in ("offered", "unknown") or _is_collision(offer.problem)


def _name_refusals(offers: list[ToolOffer], modes: tuple[ProviderMode, ...]) -> list[ProviderRefusal]:
    names = dict.fromkeys(offer.name for offer in offers if offer.state == "offered")
    return list(dict.fromkeys(refusal for name in names for refusal in name_refusals(name, modes)))


def _schema_refusals_by_id(reader: Reader, definition_ids: frozenset[str]) -> dict[str, list[ProviderRefusal]]:
    """Definitions that nothing refuses are left out."""
    definitions = listings.definitions(reader.db, definition_ids)
    found = {id: schema_refusals(definition.input_schema) for id, definition in definitions.items()}
    return {id: refusals for id, refusals in found.items() if refusals}


def _make_warning(tool: str | None, refusal: ProviderRefusal) -> Diagnosis:
    evidence: dict[str, str | int] = {
        "path": refusal.path,
        "providers": ",".join(refusal.providers),
        "rule": refusal.rule,
        "source": refusal.sources[0],
    }
    if tool is None:
        summary = f"{refusal.refused_by} will refuse the whole list: its tools {refusal.problem}"
        return Diagnosis("discover", "not_portable", summary, fix=f"{refusal.fix}.", evidence=evidence)
    return Diagnosis(
        "discover",
        "not_portable",
        summary=one_line(f'{refusal.refused_by} will refuse "{tool[:140]}": {refusal.path} {refusal.problem}'),
        fix=f"{refusal.fix}. Until the server is corrected, leave the tool out with a filter.",
        evidence={"tool": tool} | evidence,
    )
