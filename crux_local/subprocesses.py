"""Runs a part of Crux in a process of its own. This module imports little, because a tap's start waits for it."""

import sys


def python_command(module: str) -> list[str]:
    # Without -P, a file in the working folder with a name such as `types.py` would be imported, and so be run.
    # If we ignore the PYTHON variables, as a tap does because they are meant for its server, so must the new process.
    flags = ["-E", "-P"] if sys.flags.ignore_environment else ["-P"]
    return [sys.executable, *flags, "-m", module]
