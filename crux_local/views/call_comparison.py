"""A call that was run again, beside the call that it repeats."""

import json
from typing import Any, Literal, TypeGuard

from msgspec import Struct

from crux_local.errors import NotFound
from crux_local.privacy.secrets import MASK
from crux_local.runs import vocabulary
from crux_local.runs.arguments import masked_paths
from crux_local.runs.call_values import CallResult, CallValue, parsed_if_json
from crux_local.views.call_detail import CallDetail, RunCalls, find_call
from crux_local.views.reader import Reader
from crux_local.views.side_by_side import ComparedLine, compare_lines

# Values are `alike` if they are equal as far as they were kept, but a part of them was masked.
Likeness = Literal["same", "alike", "different", "unknown"]
_LIKENESS_LABELS: dict[Likeness, str] = {
    "same": "the same",
    "alike": "the same as far as they were kept",
    "different": "different",
    "unknown": "not known for both calls",
}


class ValueComparison(Struct):
    likeness: Likeness
    # Each changed part with some lines around it. None where the values are too long for that.
    hunks: list[list[ComparedLine]] | None = []

    @property
    def label(self) -> str:
        return _LIKENESS_LABELS[self.likeness]


class CallComparison(Struct):
    headline: str
    before: CallDetail
    after: CallDetail
    arguments: ValueComparison
    result: ValueComparison


def compare_with_original(reader: Reader, calls: RunCalls) -> CallComparison | None:
    """None unless the run repeats a call that is still stored."""
    run_id = calls.root_attributes.get(vocabulary.REPEATS_RUN)
    span = calls.root_attributes.get(vocabulary.REPEATS_SPAN)
    if not isinstance(run_id, str) or not isinstance(span, str):
        return None
    after = calls.view_only_call()
    if after is None:
        return None
    try:
        before = find_call(reader, span, run_id)
    except NotFound:
        return None
    arguments = _compare_arguments(before.arguments, after.arguments)
    return CallComparison(
        headline=_describe_change(before, after, arguments.likeness),
        before=before,
        after=after,
        arguments=arguments,
        result=_compare_results(before.result, after.result),
    )


def _describe_change(before: CallDetail, after: CallDetail, arguments: Likeness) -> str:
    if after.status in ("running", "unknown"):
        return "This time it was not finished"
    if after.status not in ("ok", "error"):
        return f"This time it was {after.status}"
    if after.diagnosis and after.diagnosis.phase in ("connect", "discover"):
        return "This time the server could not be reached, so the tool was not called"
    if after.status == "error":
        if before.status == "error":
            return _describe_second_failure(before, after)
        return "It passed before, and fails now" if before.status == "ok" else "It fails"
    if before.status == "ok":
        return "It passed both times"
    if before.status != "error":
        return "It passes now"
    if arguments == "same":
        return "Fixed: it failed before, and passes now with the same arguments"
    if arguments == "different":
        return "It failed before, and passes now with different arguments"
    return "It failed before, and passes now"


def _describe_second_failure(before: CallDetail, after: CallDetail) -> str:
    """It says whether the two failures are the same only where what was kept can tell."""
    old = before.message.value if before.message else None
    new = after.message.value if after.message else None
    if old and new:
        # A framework may put words of its own before the server's. Any other overlap could be chance.
        if old == new or old.endswith(f": {new}"):
            return "It still fails, with the same message"
        is_different = new not in old and old not in new
    else:
        causes = {call.diagnosis.cause if call.diagnosis else "unknown" for call in (before, after)}
        is_different = len(causes) == 2 and "unknown" not in causes
    return "It still fails, in another way" if is_different else "It still fails"


def _compare_arguments(old: CallValue | None, new: CallValue | None) -> ValueComparison:
    if not (_is_known(old) and _is_known(new) and isinstance(old.value, dict)):
        return ValueComparison("unknown")
    return _compare(_as_lines(old.value), _as_lines(new.value), is_whole=not masked_paths(old.value))


def _compare_results(old: CallValue | None, new: CallValue | None) -> ValueComparison:
    if not (_is_known(old) and _is_known(new)):
        return ValueComparison("unknown")
    # Some frameworks record only the text of a result, which is no change in the server.
    with_structured = old.value.structured is not None and new.value.structured is not None
    old_lines = _result_as_lines(old.value, with_structured=with_structured)
    new_lines = _result_as_lines(new.value, with_structured=with_structured)
    is_whole = not masked_paths(old.value.content) and not any(MASK in line for line in old_lines)
    return _compare(old_lines, new_lines, is_whole=is_whole)


def _is_known(value: CallValue | None) -> TypeGuard[CallValue]:
    return value is not None and value.why_missing is None and not value.is_cut


def _compare(old: list[str], new: list[str], *, is_whole: bool) -> ValueComparison:
    if old == new:
        return ValueComparison("same" if is_whole else "alike")
    return ValueComparison("different", compare_lines(old, new))


def _as_lines(value: Any) -> list[str]:
    value = parsed_if_json(value)
    text = value if isinstance(value, str) else json.dumps(value, indent=2, sort_keys=True, ensure_ascii=False)
    return text.split("\n")


def _result_as_lines(result: CallResult, *, with_structured: bool) -> list[str]:
    values = [part.get("text") if part["type"] == "text" else part for part in result.content]
    if with_structured or not values:
        values.append(result.structured)
    return [line for value in values for line in _as_lines(value)]
