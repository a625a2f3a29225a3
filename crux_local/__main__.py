"""Starts `crux`."""

import sys


def main() -> None:
    if sys.argv[1:2] == ["tap"]:
        # An editor runs a tap for each of its servers, so it skips click and all that other commands import.
        from crux_local.tap.command import run

        run(sys.argv[2:])

    from crux_local import cli

    cli.main()


if __name__ == "__main__":
    main()
