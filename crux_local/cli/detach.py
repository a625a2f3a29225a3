"""`crux detach`."""

import sys
from pathlib import Path

import click

from crux_local.cli import attaching
from crux_local.cli.attaching import ConfigChanger, say, say_of_server
from crux_local.project.attaching.plans import plan_detach


@click.command("detach")
@attaching.files
@attaching.yes
def command(files: tuple[Path, ...], yes: bool) -> None:
    """Take the taps out of your editors' configs. Whatever else was edited since `crux attach` is kept.

    Without FILE it finds the same configs as `crux attach`. It shows the change and asks first.
    """
    change = ConfigChanger(files, plan_detach)
    plans = [plan for plan in change.plans if plan.decisions]
    for plan in plans:
        say(str(plan.path), "bold")
        for decision in plan.decisions:
            if decision.action == "detach":
                say_of_server("-", "red", decision.name, "loses its tap, and is reached directly again", plan)
            else:
                say_of_server("!", "yellow", decision.name, f"keeps its tap: {decision.note}.", plan)
        say("")
    if change.apply(is_confirmed=yes):
        say("")
        say("Restart the editor to finish. What was recorded is kept.")
    elif not plans and not change.has_failed:
        say("There are no taps to take out.")
    is_unfinished = any(decision.action == "leave" for plan in plans for decision in plan.decisions)
    sys.exit(2 if change.has_failed else 1 if is_unfinished else 0)
