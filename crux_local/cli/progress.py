"""Shows how far each server's discovery has come, if stderr is a terminal."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext

from rich.live import Live
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from crux_local.cli.terminal import err, plain
from crux_local.project.discovery import Stage
from crux_local.states import BAD, GOOD

_MARK_BY_STAGE = {"listed": Text(GOOD.mark, GOOD.colour), "failed": Text(BAD.mark, BAD.colour)}


def showing_progress(stages: Mapping[str, Stage]) -> AbstractContextManager[object]:
    """`stages` is by server id, and is read again at each refresh."""
    if not err.is_terminal:
        return nullcontext()
    spinner = Spinner("dots")

    def progress_table() -> Table:
        grid = Table.grid(padding=(0, 1))
        for id, stage in stages.items():
            mark = _MARK_BY_STAGE.get(stage, spinner)
            grid.add_row(mark, plain(id), plain(stage, "dim"))
        return grid

    return Live(get_renderable=progress_table, console=err, transient=True)
