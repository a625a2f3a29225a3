"""Imports what a command needs only after its servers have answered, while it waits for them."""

import asyncio
from importlib import import_module

# By then the servers have been started, and one that answers at once has done so and been timed undisturbed.
LAUNCH_SECS = 0.1
# An import holds up the event loop, so replies get their turn between one and the next.
_SECS_BETWEEN_IMPORTS = 0.05


def import_while_waiting(*modules: str) -> None:
    """This only saves time. The command still imports each module where it uses it."""
    # In a thread, these imports could deadlock with those of the command or of a user's hooks.
    loop = asyncio.get_running_loop()
    for number, module in enumerate(modules):
        loop.call_later(LAUNCH_SECS + number * _SECS_BETWEEN_IMPORTS, import_module, module)
