"""Compares discoveries with the lock, and prints the results. `check` and `lock` share this."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from msgspec.structs import asdict

from crux_local.catalog.diff.results import ListDiff, Priority, fails_threshold
from crux_local.catalog.diff.tools import diff_lists
from crux_local.cli.diff_output import DiffOutput, escape_with_spaces
from crux_local.cli.discovery_history import DiscoveryWithHistory
from crux_local.cli.discovery_output import print_diagnoses
from crux_local.cli.terminal import plain, say
from crux_local.privacy.escaping import escape_markdown
from crux_local.project.config import Server
from crux_local.project.config.server import SkippedServer
from crux_local.project.drift import check_listing
from crux_local.project.lock import Lock
from crux_local.states import INACTIVE

_MARKDOWN_WARNINGS = 20


@dataclass(frozen=True)
class CheckResult:
    discovery: DiscoveryWithHistory
    # The diff is empty if the discovery failed, since an outage removes no tool.
    diff: ListDiff

    @cached_property
    def output(self) -> DiffOutput:
        return DiffOutput(self.diff)

    @property
    def outcome(self) -> str:
        return "could not be listed" if self.discovery.diagnosis else self.output.counts

    @property
    def priority(self) -> int:
        """The lowest is the worst. Nothing is known to be safe about a server that could not be listed."""
        if self.discovery.diagnosis:
            return 0
        return self.output.items[0].priority if self.output.items else Priority.COSMETIC

    def fails(self, threshold: str) -> bool:
        return threshold != "never" if self.discovery.diagnosis else fails_threshold(self.diff, threshold)

    def as_data(self) -> dict[str, Any]:
        shown = ("id", "status", "run_id", "diagnosis", "warnings")
        return {key: getattr(self.discovery, key) for key in shown} | asdict(self.diff)

    def markdown_lines(self, *, show_all: bool) -> Iterator[str]:
        yield from ("", f"### {escape_markdown(self.discovery.id)}: {self.outcome}")
        yield from self.output.markdown_lines(show_all=show_all)
        diagnoses = list(filter(None, (self.discovery.diagnosis, *self.discovery.warnings)))
        shown = diagnoses if show_all else diagnoses[:_MARKDOWN_WARNINGS]
        if shown:
            yield ""
        for diagnosis in shown:
            yield f"- `{diagnosis.cause}`: {escape_markdown(diagnosis.summary)}. {escape_markdown(diagnosis.fix)}"
        if len(shown) < len(diagnoses):
            yield f"- … and {len(diagnoses) - len(shown)} more, which `--all` lists."


def check_servers(
    lock: Lock, servers: Sequence[Server], discoveries: Sequence[DiscoveryWithHistory]
) -> list[CheckResult]:
    results = []
    for server, discovery in zip(servers, discoveries, strict=True):
        diff = diff_lists((), ()) if discovery.diagnosis else check_listing(lock, server, discovery)
        results.append(CheckResult(discovery, diff))
    return results


def advise_on_failures(failing: list[CheckResult], lock_command: str) -> str:
    """What to do about the servers that fail the check, if any do. Locking is advised only for what it settles."""
    sentences = []
    unlisted = [result.discovery.id for result in failing if result.discovery.diagnosis]
    if unlisted:
        whose = "its" if len(unlisted) == 1 else "each one's"
        sentences.append(f"{', '.join(unlisted)} could not be listed: {whose} diagnosis has the fix.")
    for result in failing:
        if any(finding.kind == "duplicate" for finding in result.diff.findings):
            sentences.append(f"{result.discovery.id} lists a tool twice: correct the server, or leave the tool out.")
    if any(_has_lockable_changes(result.diff) for result in failing):
        sentences.append(f"To accept these changes, run `{lock_command}`.")
    return " ".join(sentences)


def _has_lockable_changes(diff: ListDiff) -> bool:
    other_findings = [finding for finding in diff.findings if finding.kind != "duplicate"]
    return bool(diff.added or diff.removed or diff.changed or other_findings)


def _print_results(results: list[CheckResult], *, show_all: bool) -> None:
    """Every server's summary comes before any server's details."""
    ranked = sorted(results, key=lambda result: result.priority)
    for result in ranked:
        say(plain(result.discovery.id, "bold") + f": {result.outcome}")
        result.output.print_summary()
    for result in ranked:
        if len(ranked) > 1 and result.output.items:
            say()
            say(f"Changes in {result.discovery.id}", "bold underline")
        result.output.print_items(show_all=show_all)
        print_diagnoses(result.discovery)


def print_check(results: list[CheckResult], skipped: Sequence[SkippedServer], advice: str, *, show_all: bool) -> None:
    _print_results(results, show_all=show_all)
    say()
    for server in skipped:
        say(f"{INACTIVE.mark} {server.message}")
    say(f"The check failed. {advice}" if advice else "The check passed.")


def print_accepted_changes(results: list[CheckResult], old: Lock) -> None:
    # Once the lock is written there is nothing left to ask for, so everything that it accepts is shown now.
    _print_results([result for result in results if result.discovery.id in old.servers], show_all=True)
    for result in results:
        if result.discovery.id not in old.servers:
            _print_new_server(result)
    if old.servers or any(result.discovery.warnings for result in results):
        say()


def _print_new_server(result: CheckResult) -> None:
    """Every tool is new, so only text that a reader of the lock could overlook is shown."""
    for item in result.output.items:
        suspicious = tuple(change for change in item.changes if change.suspicious)
        if suspicious:
            for line in item._replace(summary=f"in {result.discovery.id}", changes=suspicious).lines():
                say(line)
    print_diagnoses(result.discovery)


def format_markdown(
    results: list[CheckResult], skipped: Sequence[SkippedServer], advice: str, *, show_all: bool
) -> str:
    lines = ["## MCP tool check failed", "", _escape_advice(advice)] if advice else ["## MCP tool check passed"]
    for result in sorted(results, key=lambda result: result.priority):
        lines += result.markdown_lines(show_all=show_all)
    for server in skipped:
        lines += ["", f"### {escape_markdown(server.id)}: skipped", "", f"Server {escape_markdown(server.message)}"]
    return "\n".join(lines)


def _escape_advice(advice: str) -> str:
    """Commands stay code, and the rest, which names servers, stays text."""
    parts = advice.split("`")
    return "".join(f"`{part}`" if index % 2 else escape_with_spaces(part) for index, part in enumerate(parts))
