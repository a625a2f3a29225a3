"""`crux check`."""

import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

import click

from crux_local import paths
from crux_local.cli import ci_output, diff_output, options
from crux_local.cli.check_results import CheckResult, advice_for, check_servers, markdown_report, print_report
from crux_local.cli.terminal import out, plain, print_json
from crux_local.errors import CruxError
from crux_local.privacy.settings import Capture
from crux_local.project.config import load_config
from crux_local.project.config.server import SkippedServer
from crux_local.project.lock import LOCK_NAME, read_lock
from crux_local.project.settings import load_privacy


@click.command("check")
@click.argument("ids", metavar="[SERVER]...", nargs=-1)
@diff_output.report_options
@click.option("--github", is_flag=True, help="For GitHub Actions: also print annotations, and write the job's summary.")
@click.option(
    "--junit", type=click.Path(dir_okay=False, path_type=Path), metavar="FILE", help="Also write a JUnit XML report."
)
@options.config
@options.db
@options.capture
@options.as_json
def command(
    ids: tuple[str, ...],
    fail_on: str,
    show_all: bool,
    as_markdown: bool,
    github: bool,
    junit: Path | None,
    config: Path | None,
    db: Path | None,
    capture: Capture,
    as_json: bool,
) -> None:
    """Discover the servers and compare their tools with crux.lock, which stays as it is.

    Exits 1 for a breaking, unknown or risky change, and for a server that could not be listed.
    """
    diff_output.one_format(json=as_json, markdown=as_markdown, github=github)
    project = load_config(config)
    servers = project.select(ids)
    lock_path = project.root / LOCK_NAME
    lock_command = _lock_command(config)
    lock = read_lock(lock_path)
    if lock is None:
        raise CruxError(f"there is no {LOCK_NAME} in {project.root}. Run `{lock_command}`, and commit the file.")
    checked = check_servers(lock, project, servers, paths.database_path(db, config), load_privacy(config, capture))
    failing = [each for each in checked if each.fails(fail_on)]
    skipped = () if ids else project.skipped
    advice = advice_for(failing, lock_command)

    if as_json:
        data = [each.as_data() | {"ok": not each.fails(fail_on)} for each in checked]
        print_json({"ok": not failing, "servers": data, "skipped": [each.as_data() for each in skipped]})
    elif as_markdown:
        click.echo(markdown_report(checked, skipped, advice, show_all=show_all))
    elif github:
        with ci_output.workflow_commands_stopped():
            _print(checked, skipped, advice, show_all=show_all)
        for line in ci_output.annotations(checked, fail_on, lock_path):
            click.echo(line)
        ci_output.add_to_job_summary(markdown_report(checked, skipped, advice, show_all=show_all))
    else:
        _print(checked, skipped, advice, show_all=show_all)
    if junit:
        ci_output.write_junit(checked, skipped, fail_on, junit)
    sys.exit(1 if failing else 0)


def _lock_command(config: Path | None) -> str:
    """Without the same config, `crux lock` would lock other servers, or find none."""
    return "crux lock" if config is None else shlex.join(["crux", "lock", "--config", str(config)])


def _print(checked: list[CheckResult], skipped: Sequence[SkippedServer], advice: str, *, show_all: bool) -> None:
    print_report(checked, show_all=show_all)
    out.print()
    for each in skipped:
        out.print(plain(f"– {each.message}"), soft_wrap=True)
    out.print(plain(f"The check failed. {advice}" if advice else "The check passed."), soft_wrap=True)
