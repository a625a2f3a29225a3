"""Starts `crux`."""

import atexit
import gc
import sys


def main() -> None:
    if sys.argv[1:2] == ["tap"]:
        # An editor runs a tap for each of its servers, so it skips click and all that other commands import.
        from crux_local.tap.command import run

        run(sys.argv[2:])

    # A short command would spend a third of its time in the garbage collector, which walks all the imported modules
    # many times as they load, and again at the exit. So every command raises the threshold. One that runs for long
    # raises it less, since garbage stays in its memory until the threshold is reached.
    runs_for_long = sys.argv[1:2] in (["local"], ["gateway"], ["mcp"], ["import"])
    gc.set_threshold(50_000 if runs_for_long else 150_000, 20, 20)
    atexit.register(gc.freeze)

    from crux_local import cli

    cli.main()


if __name__ == "__main__":
    main()
