"""`crux attach`."""

import subprocess
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import click
from rich.text import Text

from crux_local import paths
from crux_local.advised_commands import shell_quoted
from crux_local.cli import attaching, options
from crux_local.cli.attaching import ConfigChanger, say, say_of_server
from crux_local.cli.terminal import plain
from crux_local.errors import CruxError
from crux_local.privacy.settings import Capture
from crux_local.project.attaching.plans import LAUNCHER, ConfigPlan, is_under_version_control, plan_attach


@click.command("attach")
@attaching.files
@attaching.yes
@options.db
@options.capture
def command(files: tuple[Path, ...], yes: bool, db: Path | None, capture: Capture) -> None:
    """Put a tap in front of each server in your editors' configs, so that `crux local` shows their calls.

    Without FILE it finds the configs of Claude Code, Claude Desktop, Cursor, VS Code and Codex, both this project's and
    your own. It shows the change and asks first. `crux detach` undoes it.
    """
    root = paths.project_root()
    change = ConfigChanger(files, partial(plan_attach, root=root, database=db and db.absolute(), capture=capture))
    plans = [plan for plan in change.plans if plan.decisions]
    if not plans and not change.has_failed:
        where = ", ".join(map(str, files)) or f"the configs of Claude, Cursor, VS Code or Codex for {root}"
        raise CruxError(f"found no MCP servers in {where}. Name a file that has some: crux attach FILE")
    for plan in plans:
        _show(plan, capture)
    if any(plan.has_changes for plan in plans):
        _check_launcher()

    done = change.apply(is_confirmed=yes)
    kept = [plan for plan in plans if any(decision.action == "keep" for decision in plan.decisions)]
    databases = dict.fromkeys(plan.database for plan in [*done, *kept] if plan.database)
    if done:
        for database in databases:
            # The folder marks the project, so that `crux local` finds it from any folder within.
            with suppress(OSError):
                paths.make_data_folder(database.parent)
        say("")
        say("Restart the editor, then run:")
    elif not change.has_failed:
        say("Nothing to change. To see the calls, run:" if databases else "Nothing to change.")
    for database in databases if done or not change.has_failed else ():
        is_default = database == paths.database_path()
        say(
            Text("  ")
            + plain(shell_quoted(["crux", "local", *([] if is_default else ["--db", str(database)])]), "bold")
        )
    if done:
        say("The servers now start through this installation of Crux. Run `crux detach` before you remove it.", "dim")
    sys.exit(2 if change.has_failed else 0)


def _show(plan: ConfigPlan, capture: Capture) -> None:
    say(str(plan.path), "bold")
    for decision in plan.decisions:
        name, note = decision.name, decision.note
        if decision.action == "attach":
            joint = "--url" if "://" in note else "--"
            say_of_server("+", "green", name, f"{note}  →  crux tap --id {shell_quoted([name])} {joint} {note}", plan)
        elif decision.action == "redirect" and note != str(plan.database):
            say_of_server("~", "yellow", name, f"has a tap, which will no longer record in {note}", plan)
        elif decision.action == "redirect":
            say_of_server("~", "yellow", name, "has a tap, which is brought up to date", plan)
        elif decision.action == "keep":
            elsewhere = f", which records in {note}" if note and note != str(plan.database) else ""
            say_of_server("✓", "green", name, f"has a tap already{elsewhere}", plan)
        else:
            say_of_server("–", "dim", name, f"is left alone: {note}.", plan)
    if plan.has_changes:
        say(Text("  ") + plain(f"Each tap is started as {shell_quoted(LAUNCHER)}", "dim"))
        say(Text("  ") + plain(f"and records in {plan.database}", "dim"))
        if capture:
            say(Text("  ! ", "yellow") + Text(f"It also keeps {' and '.join(sorted(capture))}, until `crux detach`."))
        if is_under_version_control(plan.path):
            warning = "This file is under version control. Do not commit the taps, which name paths on this machine."
            say(Text("  ! ", "yellow") + Text(warning))
    say("")


def _check_launcher() -> None:
    """If an editor cannot start the tap, it has lost all of its servers."""
    trial = subprocess.run([*LAUNCHER, "--help"], stdin=subprocess.DEVNULL, capture_output=True)
    if trial.returncode != 0:
        problem = f"an editor could not start the tap with {sys.executable}, which finds Crux only through this shell"
        raise CruxError(f"{problem}. Install Crux with pipx or pip, and run this again.")
    # This file marks a cache, such as the one from which uvx and `pipx run` start a program.
    if any((folder / "CACHEDIR.TAG").exists() for folder in Path(sys.prefix).parents):
        warning = "Crux is running from a cache, and the servers will not start once that is cleared. Install it first."
        say(Text("! ", "yellow") + Text(warning))
