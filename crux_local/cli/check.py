"""`crux check`."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import click
from msgspec.structs import asdict

from crux_local import home
from crux_local.catalog.diff import ListDiff, diff_lists
from crux_local.catalog.diff.gate import fails
from crux_local.cli import drift_report as report
from crux_local.cli import options
from crux_local.cli.discovering import Recorded, discover_and_record
from crux_local.cli.explanation import explain
from crux_local.cli.terminal import out, plain, print_json
from crux_local.errors import CruxError
from crux_local.privacy.capture import Capture
from crux_local.privacy.inert import markdown
from crux_local.privacy.settings import PrivacySettings
from crux_local.project.check import drift
from crux_local.project.config import Config, Server, load_config
from crux_local.project.lock import LOCK_NAME, Lock, read_lock
from crux_local.project.privacy import load_privacy


class Checked(NamedTuple):
    listed: Recorded
    # Empty if the discovery failed: an outage removes no tool.
    diff: ListDiff

    def fails(self, threshold: str) -> bool:
        return threshold != "never" if self.listed.diagnosis else fails(self.diff, threshold)

    def entries(self) -> list[report.Entry]:
        return report.entries(self.diff, (tool.definition for tool in self.listed.listing.tools))

    def as_data(self) -> dict[str, Any]:
        shown = ("id", "status", "run_id", "diagnosis", "warnings")
        return {key: getattr(self.listed, key) for key in shown} | asdict(self.diff)

    def print(self) -> None:
        if not self.listed.diagnosis:
            found = self.entries()
            out.print(plain(self.listed.id, "bold") + f": {report.tally(self.diff, found)}", soft_wrap=True)
            report.print_entries(found)
        explain(self.listed)
        out.print()


def check_servers(
    lock: Lock, project: Config, servers: tuple[Server, ...], database: Path, privacy: PrivacySettings
) -> list[Checked]:
    results = discover_and_record(servers, project.servers, database, privacy)
    return [
        Checked(listed, diff_lists((), ()) if listed.diagnosis else drift(lock, server, listed))
        for server, listed in zip(servers, results, strict=True)
    ]


@click.command("check")
@click.argument("ids", metavar="[SERVER]...", nargs=-1)
@report.report_options
@options.config
@options.db
@options.capture
@options.as_json
def command(
    ids: tuple[str, ...],
    fail_on: str,
    as_markdown: bool,
    config: Path | None,
    db: Path | None,
    capture: Capture,
    as_json: bool,
) -> None:
    """Discover the servers and compare their tools with crux.lock, which stays as it is.

    Exits 1 for a breaking, unknown or risky change, and for a server that could not be listed.
    """
    report.one_format(as_json, as_markdown)
    project = load_config(config)
    servers = project.select(ids)
    lock = read_lock(project.root / LOCK_NAME)
    if lock is None:
        raise CruxError(f"there is no {LOCK_NAME} in {project.root}. Run `crux lock`, and commit the file.")
    checked = check_servers(lock, project, servers, home.database_path(db, config), load_privacy(config, capture))
    failed = any(each.fails(fail_on) for each in checked)
    if as_json:
        data = [each.as_data() | {"ok": not each.fails(fail_on)} for each in checked]
        print_json({"ok": not failed, "servers": data})
    elif as_markdown:
        click.echo("\n".join(_markdown(checked, failed)))
    else:
        for each in checked:
            each.print()
        drifted = any(fails(each.diff, fail_on) for each in checked)
        advice = " To accept these changes, run `crux lock`." if drifted else ""
        out.print(f"The check {'failed' if failed else 'passed'}.{advice}", soft_wrap=True)
    sys.exit(int(failed))


def _markdown(checked: list[Checked], failed: bool) -> Iterator[str]:
    yield f"## MCP tool check {'failed' if failed else 'passed'}"
    for each in checked:
        listed, found = each.listed, each.entries()
        outcome = "could not be listed" if listed.diagnosis else report.tally(each.diff, found)
        items = list(report.markdown_entries(found))
        for diagnosis in filter(None, (listed.diagnosis, *listed.warnings)):
            items.append(f"- `{diagnosis.cause}`: {markdown(diagnosis.summary)}. {markdown(diagnosis.fix)}")
        yield f"\n### {markdown(listed.id)}: {outcome}"
        if items:
            yield from ("", *items)
