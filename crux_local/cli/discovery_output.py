"""Why a server failed, for the terminal."""

from rich.text import Text

from crux_local.cli.discovering import DiscoveryWithHistory
from crux_local.cli.terminal import out, plain
from crux_local.privacy.escaping import visible
from crux_local.runs.diagnosis import COULD_NOT, Diagnosis
from crux_local.views.server_state import SinceItWorked
from crux_local.views.words import since_it_worked

# Warnings are grouped by their fix, so that many of one kind do not crowd out another kind.
_SHOWN_GROUPS = 10
_SHOWN_IN_A_GROUP = 5


def print_diagnoses(result: DiscoveryWithHistory) -> None:
    """Print why a server failed, and what to look at in one that worked."""
    if diagnosis := result.diagnosis:
        _findings(f"✕ {result.id} {COULD_NOT[diagnosis.phase]}: ", [diagnosis], "red")
        if result.since_it_worked:
            out.print(Text("  ") + plain(_history(result.since_it_worked, result.stale_tools)), soft_wrap=True)
        _quote("Error", result.detail)
        _quote("Its stderr", result.stderr)
    groups: dict[tuple[str, str], list[Diagnosis]] = {}
    for warning in result.warnings:
        groups.setdefault((warning.cause, warning.fix), []).append(warning)
    for alike in list(groups.values())[:_SHOWN_GROUPS]:
        _findings(f"! {result.id}: ", alike, "yellow")
        if alike[0].cause == "stdout_noise":
            _quote("It printed", result.stdout_sample)
    left_out = sum(len(alike) for alike in list(groups.values())[_SHOWN_GROUPS:])
    if left_out:
        out.print(plain(f"… and {left_out} more for {result.id}; --json lists them all.", "dim"))


def _history(since: SinceItWorked, stale: int) -> str:
    tools = f" {stale} {'tool is' if stale == 1 else 'tools are'} now stale." if stale else ""
    return since_it_worked(since) + tools


def _findings(lead: str, with_one_fix: list[Diagnosis], colour: str) -> None:
    out.print()
    for each in with_one_fix[:_SHOWN_IN_A_GROUP]:
        line = Text(" ").join([plain(lead, colour), plain(each.summary), plain(f"[{each.cause}]", "dim")])
        out.print(line, soft_wrap=True)
    if len(with_one_fix) > _SHOWN_IN_A_GROUP:
        out.print(
            Text(f"  … and {len(with_one_fix) - _SHOWN_IN_A_GROUP} more like these; --json lists them all.", "dim")
        )
    out.print(Text("  Fix: ") + plain(with_one_fix[0].fix), soft_wrap=True)


def _quote(label: str, text: str) -> None:
    if text.strip():
        out.print(Text(f"  {label}:", "dim"))
        for line in visible(text[:5000]).splitlines()[:12]:
            out.print(Text(f"  │ {line}", "dim"), soft_wrap=True)
