"""A call that was run again, beside the call that it repeats."""

import json
from typing import Any, Literal

from msgspec import Struct

from crux_local.errors import NotFound
from crux_local.privacy.secrets import MASK
from crux_local.runs import vocabulary
from crux_local.runs.arguments import masked_paths
from crux_local.runs.call_values import CallResult, CallValue, parsed_if_json
from crux_local.views.call_detail import CallDetail, RunCalls, find_call
from crux_local.views.reader import Reader
from crux_local.views.side_by_side import ComparedLine, compare_lines

# `alike` is for values that are equal as far as they were kept, which a mask or a cut leaves open.
Likeness = Literal["same", "alike", "different", "unknown"]


class ValueComparison(Struct):
    likeness: Likeness
    # Each changed part with some lines around it. None where the values are too long for that.
    stretches: list[list[ComparedLine]] | None = []


class CallComparison(Struct):
    headline: str
    before: CallDetail
    after: CallDetail
    arguments: ValueComparison
    result: ValueComparison


def _lines(value: Any) -> list[str]:
    value = parsed_if_json(value)
    text = value if isinstance(value, str) else json.dumps(value, indent=2, sort_keys=True, ensure_ascii=False)
    return text.split("\n")


def _result_lines(result: CallResult, *, with_structured: bool) -> list[str]:
    values = [part.get("text") if part["type"] == "text" else part for part in result.content]
    if with_structured or not values:
        values.append(result.structured)
    return [line for value in values for line in _lines(value)]


def _difference(old: list[str], new: list[str], *, is_whole: bool) -> ValueComparison:
    if old == new:
        return ValueComparison("same" if is_whole else "alike")
    return ValueComparison("different", compare_lines(old, new))


def _is_known(value: CallValue) -> bool:
    return value.gap is None and not value.is_cut


def _compare_arguments(old: CallValue | None, new: CallValue | None) -> ValueComparison:
    if not (old and new and _is_known(old) and isinstance(old.value, dict) and _is_known(new)):
        return ValueComparison("unknown")
    return _difference(_lines(old.value), _lines(new.value), is_whole=not masked_paths(old.value))


def _compare_results(old: CallValue | None, new: CallValue | None) -> ValueComparison:
    if not (old and new and _is_known(old) and _is_known(new)):
        return ValueComparison("unknown")
    # Some frameworks record only the text of a result, which is no change in the server.
    with_structured = old.value.structured is not None and new.value.structured is not None
    old_lines, new_lines = (_result_lines(each.value, with_structured=with_structured) for each in (old, new))
    is_whole = not masked_paths(old.value.content) and not any(MASK in line for line in old_lines)
    return _difference(old_lines, new_lines, is_whole=is_whole)


def _fails_alike(before: CallDetail, after: CallDetail) -> bool | None:
    """None where nothing that was kept can tell."""
    old, new = (call.message.value if call.message else None for call in (before, after))
    if old and new:
        # A framework may put words of its own before the server's. Any other overlap could be chance.
        if old == new or old.endswith(f": {new}"):
            return True
        return None if new in old or old in new else False
    causes = {call.diagnosis.cause if call.diagnosis else "unknown" for call in (before, after)}
    return False if len(causes) == 2 and "unknown" not in causes else None


def _headline(before: CallDetail, after: CallDetail, arguments: Likeness) -> str:
    if after.status not in ("ok", "error"):
        return f"This time it was {'not finished' if after.status in ('running', 'unknown') else after.status}"
    if after.diagnosis and after.diagnosis.phase in ("connect", "discover"):
        return "This time the server could not be reached, so the tool was not called"
    if after.status == "error":
        if before.status != "error":
            return "It passed before, and fails now" if before.status == "ok" else "It fails"
        how = {True: ", with the same message", False: ", in another way", None: ""}[_fails_alike(before, after)]
        return f"It still fails{how}"
    if before.status == "ok":
        return "It passed both times"
    if before.status != "error":
        return "It passes now"
    return {
        "same": "Fixed: it failed before, and passes now with the same arguments",
        "different": "It failed before, and passes now with different arguments",
    }.get(arguments, "It failed before, and passes now")


def compare_with_original(reader: Reader, calls: RunCalls) -> CallComparison | None:
    """None unless the run repeats a call that is still stored."""
    run_id, span = (calls.root_attributes.get(key) for key in (vocabulary.REPEATS_RUN, vocabulary.REPEATS_SPAN))
    after = calls.outcome() if isinstance(run_id, str) and isinstance(span, str) else None
    if after is None:
        return None
    try:
        before = find_call(reader, str(span), str(run_id))
    except NotFound:
        return None
    arguments = _compare_arguments(before.arguments, after.arguments)
    return CallComparison(
        headline=_headline(before, after, arguments.likeness),
        before=before,
        after=after,
        arguments=arguments,
        result=_compare_results(before.result, after.result),
    )
