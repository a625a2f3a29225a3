"""Prints the outcome of `crux call`."""

import sys
from contextlib import redirect_stdout

import click
from rich.text import Text

from crux_local.advised_commands import CommandCompleter
from crux_local.cli.call_output import format_result, print_comparison
from crux_local.cli.terminal import joined, marked, say_on_stderr, state
from crux_local.privacy.escaping import visible
from crux_local.states import WARNING
from crux_local.views import words
from crux_local.views.call_outcome import CallOutcome


def print_outcome(outcome: CallOutcome, commands: CommandCompleter) -> None:
    """The result alone is on stdout, so that it can be piped."""
    facts = [words.state_word(outcome.status)]
    if outcome.duration_ms is not None:
        facts.append(words.duration(outcome.duration_ms))
    if outcome.run_id:
        facts.append(outcome.run_id + (f", span {outcome.span_id}" if outcome.span_id else ""))
    subject = state(outcome.status, f"{outcome.tool} on {outcome.server}")
    say_on_stderr(joined(" · ", [subject, *facts]))
    result = outcome.readable_result
    if result:
        click.echo(format_result(result))
    for text in filter(None, (outcome.detail, outcome.stderr)):
        say_on_stderr(Text(visible(text.strip()), "dim"))
    if outcome.diagnosis:
        say_on_stderr(f"{words.sentence(outcome.diagnosis.summary)} {commands.complete_in(outcome.diagnosis.fix)}")
    for warning in outcome.warnings:
        say_on_stderr(marked(WARNING, f"{words.sentence(warning.summary)} {commands.complete_in(warning.fix)}"))
    if outcome.not_recorded:
        say_on_stderr(marked(WARNING, outcome.not_recorded))
    if outcome.comparison:
        with redirect_stdout(sys.stderr):
            print_comparison(outcome.comparison)
