"""Which of a server's tools a model provider will refuse.

This is worked out from the definitions when it is shown, and never stored, so that it follows the present rules and
covers lists that any sender reported.
"""

from collections.abc import Iterable

from crux_local.catalog.definitions import ListedTool
from crux_local.catalog.portability import Refusal, count_refusals, name_refusals, schema_refusals
from crux_local.privacy.inert import one_line
from crux_local.runs.diagnosis import Diagnosis


def portability_warnings(tools: Iterable[ListedTool]) -> list[Diagnosis]:
    """For the tools of one discovery that a model would be offered."""
    exposed = [tool for tool in tools if tool.exposed]
    warnings = [_warning(None, refusal) for refusal in count_refusals(len(exposed))]
    for tool in exposed:
        refusals = name_refusals(tool.exposed_name) + schema_refusals(tool.definition.input_schema)
        warnings += [_warning(tool.definition.name, refusal) for refusal in refusals]
    return warnings


def _warning(tool: str | None, refusal: Refusal) -> Diagnosis:
    evidence: dict[str, str | int] = {
        "path": refusal.path,
        "providers": ",".join(refusal.providers),
        "rule": refusal.rule,
        "source": refusal.sources[0],
    }
    if tool is None:
        summary = f"its tools {refusal.problem}, so {refusal.refused_by} will refuse them"
        return Diagnosis("discover", "not_portable", summary, fix=f"{refusal.fix}.", evidence=evidence)
    return Diagnosis(
        "discover",
        "not_portable",
        summary=one_line(f'{refusal.refused_by} will refuse "{tool[:140]}": {refusal.path} {refusal.problem}'),
        fix=f"{refusal.fix}. Until the server is corrected, leave the tool out with a filter.",
        evidence={"tool": tool} | evidence,
    )
