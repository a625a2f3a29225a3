"""Prints the results of `discover`, and the diagnoses of a discovery for `login`, `lock` and `check` too."""

from collections.abc import Sequence

from msgspec.structs import replace
from rich.table import Table
from rich.text import Text

from crux_local.cli.discovery_history import DiscoveryWithHistory
from crux_local.cli.terminal import joined, marked, out, plain, say, state, table
from crux_local.privacy.escaping import visible
from crux_local.project.config import SkippedServer
from crux_local.runs.diagnosis import COULD_NOT, Diagnosis
from crux_local.runtime.client.launch import stderr_advice
from crux_local.states import BAD, INACTIVE, WARNING
from crux_local.views.server_state import SinceItWorked
from crux_local.views.words import since_it_worked

# Warnings are grouped by their fix, so that many of one kind do not crowd out another kind.
_SHOWN_GROUPS = 10
_SHOWN_IN_A_GROUP = 5
_QUOTED_LINES = 12
_QUOTED_CHARACTERS = 5000


def print_discoveries(results: Sequence[DiscoveryWithHistory], skipped: Sequence[SkippedServer]) -> None:
    out.print(_summary_table(results))
    for result in results:
        print_diagnoses(result)
    for each in skipped:
        say(f"{INACTIVE.mark} {each.message}")


def _summary_table(results: Sequence[DiscoveryWithHistory]) -> Table:
    summary = table("SERVER", "STATUS", "TOOLS", "TIME", "RUN")
    for result in results:
        count = _format_tool_count(result)
        took = f"{result.duration_ms / 1000:.2f} s"
        summary.add_row(plain(result.id), state(result.status), count, took, plain(result.run_id, "dim"))
    return summary


def _format_tool_count(result: DiscoveryWithHistory) -> str:
    if result.diagnosis:
        return "–"
    tools = result.listing.tools
    exposed = sum(tool.exposed for tool in tools)
    return str(exposed) if exposed == len(tools) else f"{exposed} of {len(tools)}"


def print_diagnoses(result: DiscoveryWithHistory) -> None:
    """Prints why a server failed, and the warnings about it."""
    diagnosis = result.diagnosis
    if diagnosis:
        # The stored fix sends the reader to this very output for the stderr.
        has_stderr = bool(result.stderr.strip())
        advice = "Its stderr, below, usually says why." if has_stderr else "It left no stderr to say why."
        diagnosis = replace(diagnosis, fix=diagnosis.fix.replace(stderr_advice(), advice))
        _print_group(marked(BAD, f"{result.id} {COULD_NOT[diagnosis.phase]}:"), [diagnosis])
        if result.since_it_worked:
            say(Text("  ") + plain(_describe_history(result.since_it_worked, result.stale_tools)))
        _print_quote("Error", result.detail)
        _print_quote("Its stderr", result.stderr)

    by_cause_and_fix: dict[tuple[str, str], list[Diagnosis]] = {}
    for warning in result.warnings:
        by_cause_and_fix.setdefault((warning.cause, warning.fix), []).append(warning)
    groups = list(by_cause_and_fix.values())
    for group in groups[:_SHOWN_GROUPS]:
        _print_group(marked(WARNING, f"{result.id}:"), group)
        if group[0].cause == "stdout_noise":
            _print_quote("It printed", result.stdout_sample)
    left_out = sum(len(group) for group in groups[_SHOWN_GROUPS:])
    if left_out:
        say(f"… and {left_out} more for {result.id}; --json lists them all.", "dim")


def _describe_history(since: SinceItWorked, stale_tools: int) -> str:
    history = since_it_worked(since)
    if stale_tools:
        history += f" {stale_tools} {'tool is' if stale_tools == 1 else 'tools are'} now stale."
    return history


def _print_group(subject: Text, diagnoses: list[Diagnosis]) -> None:
    """Prints diagnoses that have the same fix, and then the fix."""
    say()
    for diagnosis in diagnoses[:_SHOWN_IN_A_GROUP]:
        say(joined(" ", [subject, diagnosis.summary, plain(f"[{diagnosis.cause}]", "dim")]))
    if len(diagnoses) > _SHOWN_IN_A_GROUP:
        say(Text(f"  … and {len(diagnoses) - _SHOWN_IN_A_GROUP} more like these; --json lists them all.", "dim"))
    say(Text("  Fix: ") + plain(diagnoses[0].fix))


def _print_quote(label: str, text: str) -> None:
    if not text.strip():
        return
    say(Text(f"  {label}:", "dim"))
    lines = visible(text[:_QUOTED_CHARACTERS]).splitlines()
    for line in lines[:_QUOTED_LINES]:
        say(Text(f"  │ {line}", "dim"))
    if len(lines) > _QUOTED_LINES or len(text) > _QUOTED_CHARACTERS:
        say(Text("  … and more; `crux discover --json` has the rest.", "dim"))
