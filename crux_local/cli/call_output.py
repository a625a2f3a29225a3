"""A call's message, arguments and result, for the terminal."""

import json
from collections.abc import Iterator
from typing import Any

from rich.text import Text

from crux_local.cli.terminal import out, plain, state
from crux_local.privacy.escaping import visible
from crux_local.runs.call_values import CallResult, CallValue, parsed_if_json
from crux_local.units import format_size
from crux_local.views import call_words, words
from crux_local.views.call_comparison import CallComparison, ValueComparison
from crux_local.views.run_spans import SpanValues

_SHOWN_LINES = 30


def _readable(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, indent=2, ensure_ascii=False)


def _part_texts(result: CallResult) -> Iterator[str]:
    for part in result.content:
        resource = part.get("resource")
        holder = resource if isinstance(resource, dict) else part
        encoded = holder.get("data", holder.get("blob"))
        if holder is resource:
            yield f"[resource {holder.get('uri')}]"
        if isinstance(holder.get("text"), str):
            yield holder["text"]
        elif isinstance(encoded, str):
            yield f"[{holder.get('mimeType') or 'binary data'}, {format_size(len(encoded) * 3 // 4)}]"
        else:
            yield _readable(part)


def result_text(result: CallResult) -> str:
    texts = list(_part_texts(result))
    # A server is asked to repeat its structured content as text, and most do.
    repeats = [parsed_if_json(text) for text in texts] + [{"result": text} for text in texts]
    if result.structured is not None and result.structured not in repeats:
        texts.append(_readable(result.structured))
    return visible("\n".join(texts))


def _print_block(label: str, text: str, style: str = "") -> None:
    lines = visible(text).splitlines() or [""]
    for number, line in enumerate(lines[:_SHOWN_LINES]):
        out.print(Text(f"  {'' if number else label:<11}", "dim") + Text(line, style), soft_wrap=True)
    if len(lines) > _SHOWN_LINES:
        out.print(f"  {'':<11}… and {len(lines) - _SHOWN_LINES:,} more lines; --json has them.", style="dim")


def _print_recorded(label: str, recorded: CallValue | None) -> None:
    if recorded is None:
        return
    if recorded.gap is None:
        value = recorded.value
        _print_block(label, result_text(value) if isinstance(value, CallResult) else _readable(value))
    elif recorded.shape:
        _print_block(label, recorded.shape, "dim")


def print_values(values: SpanValues) -> None:
    _print_recorded("Message", values.message)
    call = values.call
    if call:
        _print_recorded("Arguments", call.arguments)
        for flaw in call.flaws:
            _print_block("", f"✕ {call_words.flaw(flaw)}", "red")
        result = call.result
        if not (result and result.value and call.message and result.value.is_only(call.message.value)):
            _print_recorded("Result", result)
        if call.schema:
            _print_block("Schema", call_words.schema_used(call.schema) + " (inferred)" * call.schema.is_inferred)
        for run in call.repeats[:3]:
            _print_block("Run again", f"{words.state_word(run.status)} {words.relative(run.started_at)}, in {run.id}")
    for line in values.advice:
        out.print(plain(line, "dim"), soft_wrap=True)


def _difference_lines(difference: ValueComparison) -> Iterator[Text]:
    for lines in difference.stretches or ():
        changed = [line for line in lines if line.changed]
        yield from (Text(f"    - {visible(line.old)}", "red") for line in changed if line.old is not None)
        yield from (Text(f"    + {visible(line.new)}", "green") for line in changed if line.new is not None)


def print_comparison(comparison: CallComparison) -> None:
    out.print(Text("\n") + plain(f"{comparison.headline}.", "bold"), soft_wrap=True)
    for label, call in (("Before", comparison.before), ("Again", comparison.after)):
        facts = f" · {words.duration(call.duration_ms)} · schema {call_words.schema_used(call.schema)} · {call.run.id}"
        outcome = state(call.status, words.state_word(call.status))
        out.print(Text(f"  {label:<11}", "dim") + outcome + Text(" ") + plain(facts), soft_wrap=True)
    for label, difference in (("Arguments", comparison.arguments), ("Result", comparison.result)):
        _print_block(label, call_words.likeness(difference.likeness))
        lines = list(_difference_lines(difference))
        for line in lines[:_SHOWN_LINES]:
            out.print(line, soft_wrap=True)
        if len(lines) > _SHOWN_LINES:
            out.print(f"    … and {len(lines) - _SHOWN_LINES:,} more lines; --json has them.", style="dim")
