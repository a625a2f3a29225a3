"""What pages and terminals say about a call's values, above all why a value is missing and what would keep it."""

import json
from collections.abc import Mapping

from crux_local.privacy.settings import Capture
from crux_local.runs.arguments import path_text
from crux_local.runs.call_values import CallValue, MissingReason
from crux_local.views.call_comparison import Likeness
from crux_local.views.call_detail import ArgumentError, SchemaUsed

_LIKENESS: dict[Likeness, str] = {
    "same": "the same",
    "alike": "the same as far as they were kept",
    "different": "different",
    "unknown": "not known for both calls",
}


def describe_likeness(likeness: Likeness) -> str:
    return _LIKENESS[likeness]


def describe_schema(schema: SchemaUsed | None) -> str:
    if schema is None:
        return "not known"
    return f"version {schema.number}, " + ("current" if schema.number == schema.latest else f"now {schema.latest}")


def describe_argument_error(error: ArgumentError) -> str:
    return f"{path_text(error.path)}: {error.message}" if error.path else error.message


def capture_advice(values: Mapping[str, CallValue | None], capturing: Capture) -> list[str]:
    """`values` has any of `message`, `arguments` and `result`. `capturing` is what the project captures now."""
    missing: dict[MissingReason, list[str]] = {}
    for name, value in values.items():
        if value and value.why_missing:
            missing.setdefault(value.why_missing, []).append(name)
    return [_explain_missing(names, reason, capturing) for reason, names in missing.items()]


def _explain_missing(names: list[str], reason: MissingReason, capturing: Capture) -> str:
    *others, last = names
    what = f"the {', '.join(others)} and {last}" if others else f"the {last}"
    needed = {"errors" if name == "message" else "payloads" for name in names}
    is_on = needed <= capturing
    kinds = sorted(needed | capturing)
    setting = f"`capture = {json.dumps(kinds)}` under `[privacy]` in crux.toml"
    if capturing:
        # TOML allows a key only once.
        setting += ", in place of any `capture` that is there"
    and_here = "" if is_on else f", and put {setting}"
    match reason:
        case "receiver" if is_on:
            return f"Capture did not keep {what}. It is on now, so the next call will show more."
        case "receiver":
            return f"Capture was off for {what}. For the next call, put {setting}."
        case "removed" if is_on:
            return f"`crux prune --captured` removed {what}. Capture is on, so the next call will show more."
        case "removed":
            return f"`crux prune --captured` removed {what}. To keep those of the next call, put {setting}."
        case "command":
            return (
                f"The command that made this run did not capture {what}. With {setting}, the next one will. "
                "A tap follows that at once, and a gateway reads it when it starts."
            )
        case "app":
            return f"The app did not send {what}. Start it with `CRUX_CAPTURE={','.join(kinds)}`{and_here}."
        case "crux_otel":
            return f"Crux's OpenTelemetry export never sends {what}. Add `withDevtools` to the app{and_here}."
        case "never":
            return f"This sender never sends {what}, whatever is captured here."
        case "too_large":
            return f"The span was over the limits, and lost {what}."
    return f"This sender did not send {what}. If it has a setting for recording content, turn that on{and_here}."
