"""What pages and terminals say about a call's values: why one is missing, and what would keep it."""

import json
from collections.abc import Mapping

from crux_local.privacy.settings import Capture
from crux_local.runs.arguments import path_text
from crux_local.runs.call_values import CallValue, MissingReason
from crux_local.views import words
from crux_local.views.call_comparison import Likeness
from crux_local.views.call_detail import ArgumentError, SchemaUsed
from crux_local.views.run_steps import StepView

_LIKENESS: dict[Likeness, str] = {
    "same": "the same",
    "alike": "the same as far as they were kept",
    "different": "different",
    "unknown": "not known for both calls",
}


def likeness(value: Likeness) -> str:
    return _LIKENESS[value]


def schema_used(schema: SchemaUsed | None) -> str:
    if schema is None:
        return "not known"
    return f"version {schema.number}, " + ("current" if schema.number == schema.latest else f"now {schema.latest}")


def flaw(found: ArgumentError) -> str:
    return f"{path_text(found.path)}: {found.message}" if found.path else found.message


def step_result(step: StepView) -> str:
    """What came of a step, for a table that gives its duration apart."""
    state = words.state_word(step.state)
    if step.status == "error" and step.diagnosis:
        return f"{state}: {step.diagnosis.summary}"
    outcome = words.step_outcome(step)
    if outcome == words.duration(step.duration_ms):
        return state
    return outcome if state in outcome or step.phase in ("policy", "approval") else f"{state}: {outcome}"


def _how_to_keep(gap: MissingReason, names: list[str], capturing: Capture) -> str:
    what = "the " + " and ".join(filter(None, (", ".join(names[:-1]), names[-1])))
    needed = {"errors" if name == "message" else "payloads" for name in names}
    setting = f"`capture = {json.dumps(sorted(needed | capturing))}` under `[privacy]` in crux.toml"
    if capturing:
        # TOML allows a key only once.
        setting += ", in place of any `capture` that is there"
    at_this_end = "" if needed <= capturing else f", and put {setting}"
    match gap:
        case "receiver" if needed <= capturing:
            return f"Capture did not keep {what}. It is on now, so the next call will show more."
        case "receiver":
            return f"Capture was off for {what}. For the next call, put {setting}."
        case "removed" if needed <= capturing:
            return f"`crux prune --captured` removed {what}. Capture is on, so the next call will show more."
        case "removed":
            return f"`crux prune --captured` removed {what}. To keep those of the next call, put {setting}."
        case "command":
            return (
                f"The command that made this run did not capture {what}. With {setting}, the next one will. "
                "A tap follows that at once, and a gateway reads it when it starts."
            )
        case "app":
            variable = f"CRUX_CAPTURE={','.join(sorted(needed | capturing))}"
            return f"The app did not send {what}. Start it with `{variable}`{at_this_end}."
        case "crux_otel":
            return f"Crux's OpenTelemetry export never sends {what}. Add `withDevtools` to the app{at_this_end}."
        case "never":
            return f"This sender never sends {what}, whatever is captured here."
        case "too_large":
            return f"The span was over the limits, and lost {what}."
    return f"This sender did not send {what}. If it has a setting for recording content, turn that on{at_this_end}."


def capture_advice(values: Mapping[str, CallValue | None], capturing: Capture) -> list[str]:
    """`values` has any of `message`, `arguments` and `result`. `capturing` is what this end captures now."""
    missing: dict[MissingReason, list[str]] = {}
    for name, value in values.items():
        if value and value.gap:
            missing.setdefault(value.gap, []).append(name)
    return [_how_to_keep(gap, names, capturing) for gap, names in missing.items()]
