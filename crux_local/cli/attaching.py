"""What `crux attach` and `crux detach` share: find the files, show the change, ask, and write."""

import os
from collections.abc import Callable
from pathlib import Path

import click
from rich.text import Text

from crux_local.cli import options
from crux_local.cli.terminal import err, out, plain
from crux_local.errors import CruxError
from crux_local.paths import project_root
from crux_local.project.attaching.plans import ConfigPlan, save
from crux_local.project.config import clients
from crux_local.views.words import counted

files = click.argument("files", nargs=-1, metavar="[FILE...]", type=options.FILE)
yes = click.option("--yes", "-y", is_flag=True, help="Do not ask.")


def say(text: str | Text, style: str = "") -> None:
    out.print(text if isinstance(text, Text) else plain(text, style), soft_wrap=True)


def say_of_server(mark: str, style: str, name: str, words: str, plan: ConfigPlan) -> None:
    width = min(24, max(len(decision.name) for decision in plan.decisions))
    label = plain(name)
    label.pad_right(width - len(label))
    say(Text("  ") + Text(mark, style) + Text(" ") + label + Text("  ") + plain(words))


class ConfigChanger:
    """A change to several files. One that cannot be read or written is reported, and the others go on."""

    def __init__(self, named: tuple[Path, ...], plan_for: Callable[[Path], ConfigPlan]) -> None:
        self.has_failed = False
        self._plan_for = plan_for
        # Not `resolve`: a client knows its file by the name of the link.
        paths = [Path(os.path.abspath(path)) for path in named]  # noqa: PTH100
        by_target = {path.resolve(): path for path in reversed(paths or clients.find_client_configs(project_root()))}
        self.plans: list[ConfigPlan] = []
        for path in reversed(by_target.values()):
            try:
                self.plans.append(plan_for(path))
            except CruxError as error:
                self._report(error)

    def apply(self, *, is_confirmed: bool) -> list[ConfigPlan]:
        """Returns the plans that were carried out."""
        pending = [plan for plan in self.plans if plan.has_changes]
        if pending and not is_confirmed:
            try:
                is_confirmed = click.confirm(f"Change {counted(len(pending), 'file')}?")
            except click.Abort:
                click.echo()
            if not is_confirmed:
                say("Nothing was changed. With --yes, it does not ask.")
                raise click.exceptions.Exit(1)
        done = []
        for shown in pending:
            try:
                # A client that is running may have written its file while the question was open.
                plan = self._plan_for(shown.path)
                if plan.decisions != shown.decisions:
                    raise CruxError(f"the servers in {plan.path} have changed since they were shown. Run this again.")
                backup = save(plan)
            except CruxError as error:
                self._report(error)
            else:
                say(Text("✓ ", "green") + plain(plan.path) + Text("  ") + plain(f"backup: {backup}", "dim"))
                done.append(plan)
        return done

    def _report(self, error: CruxError) -> None:
        self.has_failed = True
        err.print(plain(f"crux: {error}"), soft_wrap=True)
