"""`crux attach` and `crux detach`. Both find the configs, show the change, ask, and then write it."""

import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import click
from rich.text import Text

from crux_local.advised_commands import shell_quoted
from crux_local.cli import options
from crux_local.cli.terminal import plain, print_error, say
from crux_local.errors import CruxError
from crux_local.paths import absolute_path, database_path, make_data_folder, project_root
from crux_local.privacy.settings import Capture
from crux_local.project.attaching.plans import (
    LAUNCHER,
    ConfigPlan,
    PlannedAction,
    is_under_version_control,
    plan_attach,
    plan_detach,
    save,
)
from crux_local.project.config.clients import find_client_configs
from crux_local.states import BAD, GOOD, INACTIVE, WARNING
from crux_local.views.words import counted

_WIDEST_NAME_COLUMN = 24
_MARK_BY_ACTION = {
    "attach": Text("+", GOOD.colour),
    "update": Text("~", WARNING.colour),
    "detach": Text("-", BAD.colour),
    "keep": Text(GOOD.mark, GOOD.colour),
    "leave": Text(INACTIVE.mark, INACTIVE.colour),
}
_WARNING_MARK = Text(WARNING.mark, WARNING.colour)

_files = click.argument("files", nargs=-1, metavar="[FILE...]", type=options.FILE)
_yes = click.option("--yes", "-y", is_flag=True, help="Do not ask.")


@click.command("attach")
@_files
@_yes
@options.db
@options.capture
def attach(files: tuple[Path, ...], yes: bool, db: Path | None, capture: Capture) -> None:
    """Put a tap in front of each server in your editors' configs, so that `crux local` shows their calls.

    Without FILE it finds the configs of Claude Code, Claude Desktop, Cursor, VS Code and Codex, both this project's and
    your own. It shows the change and asks first. `crux detach` undoes it.
    """
    root = project_root()
    database = absolute_path(db) if db else None
    changer = _ConfigChanger(files, partial(plan_attach, root=root, database=database, capture=capture))
    if not changer.plans and not changer.has_failed:
        where = ", ".join(map(str, files)) or f"the configs of Claude, Cursor, VS Code or Codex for {root}"
        raise CruxError(f"found no MCP servers in {where}. Name a file that has some: crux attach FILE")
    for plan in changer.plans:
        _print_attach_plan(plan, capture)
    if any(plan.has_changes for plan in changer.plans):
        _check_launcher()

    saved = changer.ask_and_save(is_confirmed=yes)
    with_taps = saved + [plan for plan in changer.plans if plan.has_action("keep")]
    databases = list(dict.fromkeys(plan.database for plan in with_taps if plan.database))
    if saved:
        for database in databases:
            # The folder marks the project, so that `crux local` finds it from any folder within.
            with suppress(OSError):
                make_data_folder(database.parent)
        say()
        say("Restart the editor, then run:")
        _print_local_commands(databases)
        _print_config_advice(with_taps)
        say("The servers now start through this installation of Crux. Run `crux detach` before you remove it.", "dim")
    elif not changer.has_failed:
        say("Nothing to change. To see the calls, run:" if databases else "Nothing to change.")
        _print_local_commands(databases)
    sys.exit(2 if changer.has_failed else 0)


@click.command("detach")
@_files
@_yes
def detach(files: tuple[Path, ...], yes: bool) -> None:
    """Take the taps out of your editors' configs. Whatever else was edited since `crux attach` is kept.

    Without FILE it finds the same configs as `crux attach`. It shows the change and asks first.
    """
    changer = _ConfigChanger(files, plan_detach)
    for plan in changer.plans:
        _print_detach_plan(plan)
    if changer.ask_and_save(is_confirmed=yes):
        say()
        say("Restart the editor to finish. What was recorded is kept.")
    elif not changer.plans and not changer.has_failed:
        say("There are no taps to take out.")
    if changer.has_failed:
        sys.exit(2)
    sys.exit(1 if any(plan.has_action("leave") for plan in changer.plans) else 0)


class _ConfigChanger:
    """Changes several configs. A config that cannot be read or written is reported, and the others go on."""

    def __init__(self, named: tuple[Path, ...], make_plan: Callable[[Path], ConfigPlan]) -> None:
        self.has_failed = False
        # There is a plan for each config that has something to show.
        self.plans: list[ConfigPlan] = []
        self._make_plan = make_plan
        for path in _choose_configs(named):
            try:
                plan = make_plan(path)
            except CruxError as error:
                self._note_failure(error)
                continue
            if plan.actions:
                self.plans.append(plan)

    def ask_and_save(self, *, is_confirmed: bool) -> list[ConfigPlan]:
        """Returns the plans that were carried out."""
        pending = [plan for plan in self.plans if plan.has_changes]
        if pending and not is_confirmed and not _confirm(f"Change {counted(len(pending), 'file')}?"):
            say("Nothing was changed. With --yes, it does not ask.")
            sys.exit(1)
        saved = []
        for shown in pending:
            try:
                # A client that is running may have written its file while the question was open.
                plan = self._make_plan(shown.path)
                if plan.actions != shown.actions:
                    raise CruxError(f"the servers in {plan.path} have changed since they were shown. Run this again.")
                backup = save(plan)
            except CruxError as error:
                self._note_failure(error)
                continue
            say(Text.assemble(_MARK_BY_ACTION["keep"], " ", plain(plan.path), "  ", plain(f"backup: {backup}", "dim")))
            saved.append(plan)
        return saved

    def _note_failure(self, error: CruxError) -> None:
        self.has_failed = True
        print_error(str(error))


def _choose_configs(named: tuple[Path, ...]) -> list[Path]:
    """The named configs, or else all that can be found. Of several links to one file, only the first counts."""
    paths = [absolute_path(path) for path in named]
    by_target: dict[Path, Path] = {}
    for path in paths or find_client_configs(project_root()):
        by_target.setdefault(path.resolve(), path)
    return list(by_target.values())


def _confirm(question: str) -> bool:
    try:
        return click.confirm(question)
    except click.Abort:
        click.echo()
        return False


def _check_launcher() -> None:
    """If an editor cannot start the tap, it has lost all of its servers."""
    trial = subprocess.run([*LAUNCHER, "--help"], stdin=subprocess.DEVNULL, capture_output=True)
    if trial.returncode != 0:
        problem = f"an editor could not start the tap with {sys.executable}, which finds Crux only through this shell"
        raise CruxError(f"{problem}. Install Crux with pipx or pip, and run this again.")
    # This file marks a cache, such as the one from which uvx and `pipx run` start a program.
    if any((folder / "CACHEDIR.TAG").exists() for folder in Path(sys.prefix).parents):
        warning = "Crux is running from a cache, and the servers will not start once that is cleared. Install it first."
        say(Text.assemble(_WARNING_MARK, " ", warning))


def _print_attach_plan(plan: ConfigPlan, capture: Capture) -> None:
    say(str(plan.path), "bold")
    for action in plan.actions:
        _print_server(plan, _MARK_BY_ACTION[action.kind], action.name, _describe_attach_action(action, plan))
    if plan.has_changes:
        say(Text("  ") + plain(f"Each tap is started as {shell_quoted(LAUNCHER)}", "dim"))
        say(Text("  ") + plain(f"and records in {plan.database}", "dim"))
        if capture:
            _print_warning(f"It also keeps {' and '.join(sorted(capture))}, until `crux detach`.")
        if is_under_version_control(plan.path):
            _print_warning(
                "This file is under version control. Do not commit the taps, which name paths on this machine."
            )
    say()


def _describe_attach_action(action: PlannedAction, plan: ConfigPlan) -> str:
    note = action.note
    records_elsewhere = note not in ("", str(plan.database))
    match action.kind:
        case "attach":
            separator = "--url" if "://" in note else "--"
            return f"{note}  →  crux tap --id {shell_quoted([action.name])} {separator} {note}"
        case "update" if records_elsewhere:
            return f"has a tap, which will no longer record in {note}"
        case "update":
            return "has a tap, which is brought up to date"
        case "keep" if records_elsewhere:
            return f"has a tap already, which records in {note}"
        case "keep":
            return "has a tap already"
    return f"is left alone: {note}."


def _print_detach_plan(plan: ConfigPlan) -> None:
    say(str(plan.path), "bold")
    for action in plan.actions:
        if action.kind == "detach":
            _print_server(plan, _MARK_BY_ACTION["detach"], action.name, "loses its tap, and is reached directly again")
        else:
            _print_server(plan, _WARNING_MARK, action.name, f"keeps its tap: {action.note}.")
    say()


def _print_server(plan: ConfigPlan, mark: Text, name: str, description: str) -> None:
    width = min(_WIDEST_NAME_COLUMN, max(len(action.name) for action in plan.actions))
    label = plain(name)
    label.pad_right(width - len(label))
    say(Text.assemble("  ", mark, " ", label, "  ", plain(description)))


def _print_warning(warning: str) -> None:
    say(Text.assemble("  ", _WARNING_MARK, " ", warning))


def _print_local_commands(databases: list[Path]) -> None:
    for database in databases:
        option = [] if database == database_path() else ["--db", str(database)]
        say(Text("  ") + plain(shell_quoted(["crux", "local", *option]), "bold"))


def _print_config_advice(plans: list[ConfigPlan]) -> None:
    """`crux local` starts nothing from an editor's file unless that file is named."""
    paths = list(dict.fromkeys(str(plan.path) for plan in plans))
    option = shell_quoted(["--config", *paths]) if len(paths) == 1 else "--config and one of the files above"
    say(f"To run a call again from its pages, add {option}")
