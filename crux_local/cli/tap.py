"""`crux tap`, which reads its own arguments."""

import click

from crux_local.tap.command import run


class _TapCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        run(args)


command = _TapCommand("tap")
