"""`crux tap` as a click command. It is written in `crux_local.tap.command`, which reads its own arguments.

`crux_local.__main__` goes there directly, so that a tap starts without importing click.
"""

import click

from crux_local.tap.command import run


class _TapCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        run(args)


command = _TapCommand("tap")
