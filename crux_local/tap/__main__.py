"""The recording process, which the relay starts."""

import os
import sys

from crux_local.tap.copies import Inbox


def main() -> None:
    # It listens before its slow imports, in case the relay is quick to exit.
    inbox = Inbox(sys.stdin.buffer)
    from crux_local.tap.recording import record

    record(inbox)
    # The relay is waiting, and all is written. Python's own clearing up would only add to that wait.
    os._exit(0)


if __name__ == "__main__":
    main()
