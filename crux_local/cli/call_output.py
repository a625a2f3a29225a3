"""Prints a call for `call` and `runs`: its outcome, its values, and its comparison with an earlier call."""

import json
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Any

import click
from rich.text import Text

from crux_local.advised_commands import CommandCompleter
from crux_local.cli.terminal import joined, marked, out, plain, say, say_on_stderr, state
from crux_local.privacy.escaping import visible
from crux_local.runs.call_values import CallResult, CallValue, parsed_if_json
from crux_local.states import BAD, GOOD, WARNING
from crux_local.units import format_size
from crux_local.views import words
from crux_local.views.call_comparison import CallComparison, ValueComparison
from crux_local.views.run_spans import SpanValues

if TYPE_CHECKING:
    from crux_local.views.call_outcome import CallOutcome

_SHOWN_LINES = 30
_SHOWN_REPEATS = 3
_LABEL_WIDTH = 13


def print_outcome(outcome: "CallOutcome", commands: CommandCompleter) -> None:
    """The result alone is on stdout, so that it can be piped."""
    facts = [words.state_word(outcome.status)]
    if outcome.duration_ms is not None:
        facts.append(words.duration(outcome.duration_ms))
    if outcome.run_id:
        facts.append(outcome.run_id + (f", span {outcome.span_id}" if outcome.span_id else ""))
    subject = state(outcome.status, f"{outcome.tool} on {outcome.server}")
    say_on_stderr(joined(" · ", [subject, *facts]))
    result = outcome.readable_result
    result_text = _format_result(result) if result else ""
    if result:
        click.echo(result_text)
    for text in filter(None, (outcome.detail, outcome.stderr)):
        say_on_stderr(Text(visible(text.strip()), "dim"))
    if outcome.diagnosis:
        summary, fix = outcome.diagnosis.summary, commands.complete_in(outcome.diagnosis.fix)
        # A refusal's result already gives the summary, but a person sees that only if stdout is not redirected.
        is_said = out.is_terminal and summary in result_text
        say_on_stderr(f"Fix: {fix}" if is_said and fix else f"{words.sentence(summary)} {fix}")
    for warning in outcome.warnings:
        say_on_stderr(marked(WARNING, f"{words.sentence(warning.summary)} {commands.complete_in(warning.fix)}"))
    if outcome.not_recorded:
        say_on_stderr(marked(WARNING, outcome.not_recorded))
    if outcome.comparison:
        with redirect_stdout(sys.stderr):
            print_comparison(outcome.comparison)


def print_values(values: SpanValues) -> None:
    _print_value("Message", values.message)
    call = values.call
    if call:
        _print_value("Arguments", call.arguments)
        for error in call.argument_errors:
            _print_block("", f"{BAD.mark} {error.text}", BAD.colour)
        result = call.result
        # The result of a failed call is often just its message, which is printed above.
        repeats_message = result and result.value and call.message and result.value.is_only(call.message.value)
        if not repeats_message:
            _print_value("Result", result)
        if call.schema:
            inferred = " (inferred)" if call.schema.is_inferred else ""
            _print_block("Schema", call.schema.label + inferred)
        for run in call.repeats[:_SHOWN_REPEATS]:
            _print_block(
                "Run again", f"{words.state_word(run.status)} {words.relative_time(run.started_at)}, in {run.id}"
            )
        if len(call.repeats) > _SHOWN_REPEATS:
            _print_block("", "… and earlier repeats; --json lists more.", "dim")
    for line in values.advice:
        say(line, "dim")


def print_comparison(comparison: CallComparison) -> None:
    say()
    say(f"{comparison.headline}.", "bold")
    for label, call in (("Before", comparison.before), ("Again", comparison.after)):
        schema = call.schema.label if call.schema else "not known"
        facts = f" · {words.duration(call.duration_ms)} · schema {schema} · {call.run.id}"
        outcome = state(call.status, words.state_word(call.status))
        say(_format_label(label) + outcome + Text(" ") + plain(facts))
    for label, difference in (("Arguments", comparison.arguments), ("Result", comparison.result)):
        _print_block(label, difference.label)
        _print_lines(list(_format_changed_lines(difference)), indent=4)


def _format_result(result: CallResult) -> str:
    texts = list(_format_content(result))
    # A server is asked to repeat its structured content as text, and most do. It is shown only once.
    repeats = [parsed_if_json(text) for text in texts]
    # A tool that returns only text wraps it in one property, which the Python SDK calls `result` and others `content`.
    repeats += [{key: text} for text in texts for key in ("result", "content")]
    if result.structured is not None and result.structured not in repeats:
        texts.append(_format_value(result.structured))
    return visible("\n".join(texts))


def _format_content(result: CallResult) -> Iterator[str]:
    for part in result.content:
        resource = part.get("resource")
        # An embedded resource has its text or data one level down.
        holder = resource if isinstance(resource, dict) else part
        encoded = holder.get("data", holder.get("blob"))
        if holder is resource:
            yield f"[resource {holder.get('uri')}]"
        if isinstance(holder.get("text"), str):
            yield holder["text"]
        elif isinstance(encoded, str):
            yield f"[{holder.get('mimeType') or 'binary data'}, {format_size(len(encoded) * 3 // 4)}]"
        else:
            yield _format_value(part)


def _format_value(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, indent=2, ensure_ascii=False)


def _print_value(label: str, call_value: CallValue | None) -> None:
    if call_value is None:
        return
    if call_value.why_missing is None:
        value = call_value.value
        _print_block(label, _format_result(value) if isinstance(value, CallResult) else _format_value(value))
    elif call_value.shape:
        _print_block(label, call_value.shape, "dim")


def _print_block(label: str, text: str, style: str = "") -> None:
    first, *others = visible(text).splitlines() or [""]
    lines = [_format_label(label) + Text(first, style)]
    lines += [_format_label("") + Text(line, style) for line in others]
    _print_lines(lines, indent=_LABEL_WIDTH)


def _format_changed_lines(difference: ValueComparison) -> Iterator[Text]:
    for lines in difference.hunks or ():
        changed = [line for line in lines if line.changed]
        yield from (Text(f"    - {visible(line.old)}", BAD.colour) for line in changed if line.old is not None)
        yield from (Text(f"    + {visible(line.new)}", GOOD.colour) for line in changed if line.new is not None)


def _print_lines(lines: list[Text], *, indent: int) -> None:
    for line in lines[:_SHOWN_LINES]:
        say(line)
    if len(lines) > _SHOWN_LINES:
        note = f"… and {len(lines) - _SHOWN_LINES:,} more lines; --json has them."
        say(Text(" " * indent + note, "dim"))


def _format_label(label: str) -> Text:
    return Text(f"  {label}".ljust(_LABEL_WIDTH), "dim")
