"""Why a server failed, for the terminal."""

from itertools import groupby
from operator import attrgetter

from rich.text import Text

from crux_local.cli.discovering import Recorded
from crux_local.cli.terminal import out, plain
from crux_local.privacy.inert import visible
from crux_local.runs.diagnosis import Diagnosis
from crux_local.views.evidence import SinceItWorked
from crux_local.views.words import since_it_worked

_SHOWN_WARNINGS = 10


def explain(result: Recorded) -> None:
    """Print why a server failed, and what to look at in one that worked."""
    if diagnosis := result.diagnosis:
        doing = "connect" if diagnosis.phase == "connect" else "list its tools"
        _findings(f"✕ {result.id} could not {doing}: ", [diagnosis], "red")
        if result.since_it_worked:
            out.print(Text("  ") + plain(_history(result.since_it_worked, result.stale_tools)), soft_wrap=True)
        _quote("Error", result.detail)
        _quote("Its stderr", result.stderr)
    for (cause, _), alike in groupby(result.warnings[:_SHOWN_WARNINGS], attrgetter("cause", "fix")):
        _findings(f"! {result.id}: ", list(alike), "yellow")
        if cause == "stdout_noise":
            _quote("It printed", result.stdout_sample)
    if (more := len(result.warnings) - _SHOWN_WARNINGS) > 0:
        out.print(plain(f"… and {more} more for {result.id}; --json lists them all.", "dim"))


def _history(since: SinceItWorked, stale: int) -> str:
    tools = f" {stale} {'tool is' if stale == 1 else 'tools are'} now stale." if stale else ""
    return since_it_worked(since) + tools


def _findings(lead: str, with_one_fix: list[Diagnosis], colour: str) -> None:
    out.print()
    for each in with_one_fix:
        line = Text(" ").join([plain(lead, colour), plain(each.summary), plain(f"[{each.cause}]", "dim")])
        out.print(line, soft_wrap=True)
    out.print(Text("  Fix: ") + plain(with_one_fix[0].fix), soft_wrap=True)


def _quote(label: str, text: str) -> None:
    if text.strip():
        out.print(Text(f"  {label}:", "dim"))
        for line in visible(text[:5000]).splitlines()[:12]:
            out.print(Text(f"  │ {line}", "dim"), soft_wrap=True)
