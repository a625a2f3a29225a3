"""A server's tools set against the lock, as `check` and `lock` work that out and print it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from msgspec.structs import asdict
from rich.text import Text

from crux_local.catalog.diff.results import ListDiff, Priority, fails_threshold
from crux_local.catalog.diff.tools import diff_lists
from crux_local.cli.diff_output import DiffOutput
from crux_local.cli.discovering import DiscoveryWithHistory, discover_and_record
from crux_local.cli.discovery_output import print_diagnoses
from crux_local.cli.terminal import out, plain
from crux_local.privacy.escaping import escape_markdown
from crux_local.privacy.settings import PrivacySettings
from crux_local.project.config import Config, Server
from crux_local.project.config.server import SkippedServer
from crux_local.project.drift import check_listing
from crux_local.project.lock import Lock

_MARKDOWN_WARNINGS = 20


@dataclass(frozen=True)
class CheckResult:
    listed: DiscoveryWithHistory
    # Empty if the discovery failed: an outage removes no tool.
    diff: ListDiff

    @cached_property
    def report(self) -> DiffOutput:
        return DiffOutput(self.diff)

    @property
    def outcome(self) -> str:
        return "could not be listed" if self.listed.diagnosis else self.report.tally

    @property
    def harm(self) -> int:
        """For sorting, the worst first. Nothing is known to be safe about a server that could not be listed."""
        if self.listed.diagnosis:
            return 0
        return self.report.entries[0].harm if self.report.entries else Priority.COSMETIC

    def fails(self, threshold: str) -> bool:
        return threshold != "never" if self.listed.diagnosis else fails_threshold(self.diff, threshold)

    def as_data(self) -> dict[str, Any]:
        shown = ("id", "status", "run_id", "diagnosis", "warnings")
        return {key: getattr(self.listed, key) for key in shown} | asdict(self.diff)

    def markdown_lines(self, *, show_all: bool) -> Iterator[str]:
        yield from ("", f"### {escape_markdown(self.listed.id)}: {self.outcome}")
        yield from self.report.markdown_lines(show_all=show_all)
        diagnoses = [each for each in (self.listed.diagnosis, *self.listed.warnings) if each]
        shown = diagnoses if show_all else diagnoses[:_MARKDOWN_WARNINGS]
        if shown:
            yield ""
        for diagnosis in shown:
            yield f"- `{diagnosis.cause}`: {escape_markdown(diagnosis.summary)}. {escape_markdown(diagnosis.fix)}"
        if len(shown) < len(diagnoses):
            yield f"- … and {len(diagnoses) - len(shown)} more, which `--all` lists."


def check_servers(
    lock: Lock, project: Config, servers: tuple[Server, ...], database: Path, privacy: PrivacySettings
) -> list[CheckResult]:
    results = discover_and_record(servers, project.servers, database, privacy)
    return [
        CheckResult(listed, diff_lists((), ()) if listed.diagnosis else check_listing(lock, server, listed))
        for server, listed in zip(servers, results, strict=True)
    ]


def advice_for(failing: list[CheckResult], lock_command: str) -> str:
    """What to do about the servers that fail the check, if any do. Locking is advised only for what it settles."""
    sentences = []
    for each in failing:
        if each.listed.diagnosis:
            sentences.append(f"{each.listed.id} could not be listed: its diagnosis has the fix.")
        elif any(finding.kind == "duplicate" for finding in each.diff.findings):
            sentences.append(f"{each.listed.id} lists a tool twice: correct the server, or leave the tool out.")
    if any(_has_lockable_changes(each.diff) for each in failing):
        sentences.append(f"To accept these changes, run `{lock_command}`.")
    return " ".join(sentences)


def _has_lockable_changes(diff: ListDiff) -> bool:
    other_findings = [finding for finding in diff.findings if finding.kind != "duplicate"]
    return bool(diff.added or diff.removed or diff.changed or other_findings)


def print_report(checked: list[CheckResult], *, show_all: bool) -> None:
    """Every server's summary comes before any server's details."""
    ranked = sorted(checked, key=lambda each: each.harm)
    for each in ranked:
        out.print(plain(each.listed.id, "bold") + f": {each.outcome}", soft_wrap=True)
        each.report.print_summary()
    for each in ranked:
        if len(ranked) > 1 and each.report.entries:
            out.print(Text("\n") + plain(f"Changes in {each.listed.id}", "bold underline"), soft_wrap=True)
        each.report.print_entries(show_all=show_all)
        print_diagnoses(each.listed)


def markdown_report(
    checked: list[CheckResult], skipped: Sequence[SkippedServer], advice: str, *, show_all: bool
) -> str:
    lines = ["## MCP tool check failed", "", _markdown_advice(advice)] if advice else ["## MCP tool check passed"]
    for each in sorted(checked, key=lambda each: each.harm):
        lines += each.markdown_lines(show_all=show_all)
    for server in skipped:
        lines += ["", f"### {escape_markdown(server.id)}: skipped", "", f"Server {escape_markdown(server.message)}"]
    return "\n".join(lines)


def _markdown_advice(advice: str) -> str:
    """Commands stay code, and the rest, which names servers, stays text."""
    parts = advice.split("`")
    # The brackets keep the spaces at either end of a part.
    return "".join(f"`{part}`" if index % 2 else escape_markdown(f"({part})")[1:-1] for index, part in enumerate(parts))
