"""`crux check`."""

import sys
from pathlib import Path

import click

from crux_local import paths
from crux_local.advised_commands import shell_quoted
from crux_local.cli import diff_options, options
from crux_local.cli.discovering import discover_and_record
from crux_local.errors import CruxError
from crux_local.privacy.settings import Capture
from crux_local.project.config import load_config
from crux_local.project.lock import LOCK_NAME, read_lock
from crux_local.project.settings import load_privacy


@click.command("check")
@click.argument("ids", metavar="[SERVER]...", nargs=-1)
@diff_options.output_options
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
    diff_options.require_one_format(json=as_json, markdown=as_markdown, github=github)
    loaded = load_config(config)
    servers = loaded.select(ids)
    lock_path = loaded.root / LOCK_NAME
    lock_command = _format_lock_command(ids, config)
    lock = read_lock(lock_path)
    if lock is None:
        raise CruxError(f"there is no {LOCK_NAME} in {loaded.root}. Run `{lock_command}`, and commit the file.")
    database = paths.database_path(db, config)
    privacy = load_privacy(config, capture)
    discoveries = discover_and_record(servers, loaded.servers, database, privacy, preload=["crux_local.cli.ci_output"])

    # What is needed only from here on is imported after the servers have been started.
    from crux_local.cli import ci_output
    from crux_local.cli.check_results import advise_on_failures, check_servers, format_markdown, print_check
    from crux_local.cli.terminal import print_json

    results = check_servers(lock, servers, discoveries)
    failing = [result for result in results if result.fails(fail_on)]
    skipped = () if ids else loaded.skipped
    advice = advise_on_failures(failing, lock_command)

    if as_json:
        data = [result.as_data() | {"ok": not result.fails(fail_on)} for result in results]
        print_json({"ok": not failing, "servers": data, "skipped": [server.as_data() for server in skipped]})
    elif as_markdown:
        click.echo(format_markdown(results, skipped, advice, show_all=show_all))
    elif github:
        with ci_output.workflow_commands_stopped():
            print_check(results, skipped, advice, show_all=show_all)
        for line in ci_output.format_annotations(results, fail_on, lock_path):
            click.echo(line)
        ci_output.add_to_job_summary(format_markdown(results, skipped, advice, show_all=show_all))
    else:
        print_check(results, skipped, advice, show_all=show_all)
    if junit:
        ci_output.write_junit(results, skipped, fail_on, junit)
    sys.exit(1 if failing else 0)


def _format_lock_command(ids: tuple[str, ...], config: Path | None) -> str:
    """With other servers or another config, `crux lock` would accept changes that this check has not shown."""
    config_option = [] if config is None else ["--config", str(config)]
    return shell_quoted(["crux", "lock", *ids, *config_option])
