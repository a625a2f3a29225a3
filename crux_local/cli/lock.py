"""`crux lock`."""

import sys
from pathlib import Path

import click

from crux_local import paths
from crux_local.cli import options
from crux_local.cli.check_results import CheckResult, check_servers, print_report
from crux_local.cli.discovery_output import print_diagnoses
from crux_local.cli.terminal import out, plain, print_json
from crux_local.privacy.settings import Capture
from crux_local.project.config import load_config
from crux_local.project.lock import LOCK_NAME, Lock, read_lock, to_locked_tools
from crux_local.project.settings import load_privacy
from crux_local.views.words import counted


@click.command("lock")
@click.argument("ids", metavar="[SERVER]...", nargs=-1)
@options.config
@options.db
@options.capture
@options.as_json
def command(ids: tuple[str, ...], config: Path | None, db: Path | None, capture: Capture, as_json: bool) -> None:
    """Discover the servers and write their tool definitions to crux.lock, showing what that accepts.

    A server that cannot be listed keeps the entry that it had, and the exit status is 1.
    """
    project = load_config(config)
    servers = project.select(ids)
    path = project.root / LOCK_NAME
    old = read_lock(path) or Lock()
    checked = check_servers(old, project, servers, paths.database_path(db, config), load_privacy(config, capture))

    fresh = {each.listed.id: to_locked_tools(each.listed.raw_tools) for each in checked if not each.listed.diagnosis}
    # A server that is only turned off keeps its entry, so that it is still checked when it is turned on again.
    skipped = () if ids else project.skipped
    declared = {server.id for server in servers} | {each.id for each in skipped}
    dropped = [] if ids or not fresh else sorted(old.servers.keys() - declared)
    if fresh:
        Lock({id: tools for id, tools in old.servers.items() if id not in dropped} | fresh).write(path)

    if as_json:
        data = [each.as_data() | {"locked": each.listed.id in fresh} for each in checked]
        skipped_data = [each.as_data() for each in skipped]
        print_json({"path": str(path), "servers": data, "dropped": dropped, "skipped": skipped_data})
    else:
        # Once the lock is written there is nothing left to ask for, so everything that it accepts is shown now.
        print_report([each for each in checked if each.listed.id in old.servers], show_all=True)
        for each in checked:
            if each.listed.id not in old.servers:
                _print_first_lock(each)
        if old.servers or any(each.listed.warnings for each in checked):
            out.print()
        for server in servers:
            if server.id in fresh:
                outcome = f"locked {counted(len(fresh[server.id]), 'tool')}"
            else:
                outcome = "keeps its entry" if server.id in old.servers else "not locked"
            out.print(plain(f"{server.id}: {outcome}"), soft_wrap=True)
        for left_out in skipped:
            out.print(plain(left_out.message), soft_wrap=True)
        for id in dropped:
            out.print(plain(f"{id}: dropped, as it is no longer configured"), soft_wrap=True)
        out.print(plain(f"Wrote {path}. Review and commit it." if fresh else "Nothing was written."), soft_wrap=True)
    sys.exit(int(len(fresh) < len(servers)))


def _print_first_lock(checked: CheckResult) -> None:
    """Every tool is new, so only text that a reader of the lock could overlook is shown."""
    for entry in checked.report.entries:
        suspicious = tuple(change for change in entry.changes if change.suspicious)
        if suspicious:
            shown = entry._replace(summary=f"in {checked.listed.id}", changes=suspicious)
            out.print(*shown.lines(), sep="\n", soft_wrap=True)
    print_diagnoses(checked.listed)
