"""Ends a child and everything that it started."""

import asyncio
import os
import signal
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import anyio

from crux_local.runtime.failure import Failure

# How long each step may take.
GRACE_SECS = 1.5
# `read` returns when this process ends, however it ends, because the system then closes our end of the pipe.
_WATCHDOG = 'read -r nothing; sleep 1; kill -s TERM -- "-$1" && sleep 1 && kill -s KILL -- "-$1"'


@contextmanager
def watchdog(group: int) -> Iterator[None]:
    """Ends the process group if this process dies inside the block, as by SIGKILL, with no chance to `shut_down`.

    Linux's PR_SET_PDEATHSIG would not do. It misses grandchildren, such as the server under `npx`, and it fires
    when the thread that started the child ends.
    """
    try:
        shell = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHDOG, "crux-watchdog", str(group)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            env={"PATH": os.environ.get("PATH", "") + os.pathsep + os.defpath},
            # In our own group, it would be killed along with us.
            start_new_session=True,
        )
    except OSError:  # Some containers have no shell, and a server is still of use there.
        shell = None
    try:
        yield
    finally:
        if shell:
            shell.kill()
            shell.communicate()


async def shut_down(process: asyncio.SubprocessTransport, exited: asyncio.Event) -> tuple[str, Failure | None]:
    """Close stdin, then signal the process group. Gives the last step that was needed."""
    group = process.get_pid()
    step = "exited" if exited.is_set() else "stdin"
    try:
        if stdin := process.get_pipe_transport(0):
            stdin.close()
        with anyio.move_on_after(GRACE_SECS):
            await exited.wait()
        for each in (signal.SIGTERM, signal.SIGKILL):
            if exited.is_set() and not _is_running(group):
                break
            step = each.name.lower()
            _signal(group, each)
            with anyio.move_on_after(GRACE_SECS):
                await exited.wait()
                while _is_running(group):
                    await anyio.sleep(0.02)
        if _is_running(group):
            fix = f"Look at process group {group}. It may be stuck in the kernel."
            return step, Failure("timeout", "a process outlived SIGKILL", fix)
        return step, None
    except BaseException:  # the event loop itself is being torn down
        _signal(group, signal.SIGKILL)
        raise
    finally:
        process.close()


def _signal(group: int, number: int) -> bool:
    try:
        os.killpg(group, number)
    except (ProcessLookupError, PermissionError):  # macOS gives the latter for a group of zombies
        return False
    return True


def _is_running(group: int) -> bool:
    if not _signal(group, 0):
        return False
    # Linux counts zombies, and in a container nothing may ever reap an orphan.
    states = []
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, ValueError):
            state, _, its_group = (path / "stat").read_bytes().rpartition(b")")[2].split()[:3]
            if int(its_group) == group:
                states.append(state)
    return set(states) != {b"Z"}
