"""The recording process, which the relay starts."""

import os
import sys

from crux_local.tap.copies import Inbox


def main() -> None:
    # The inbox starts to read before the slow imports, so that a relay which exits at once loses nothing.
    inbox = Inbox(sys.stdin.buffer)
    from crux_local.tap.recording import record

    record(inbox)
    # Everything is written, and the relay is waiting for this exit. Python's own cleanup would only delay it.
    os._exit(0)


if __name__ == "__main__":
    main()
