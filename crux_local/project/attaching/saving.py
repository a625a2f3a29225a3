"""Writes a planned change to a client's config: with a backup, and all at once or not at all."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from crux_local import paths
from crux_local.errors import CruxError
from crux_local.project.attaching.plans import Plan


def save(plan: Plan) -> Path:
    """Returns the backup. Raises `CruxError`, and then the file is as it was."""
    # A config is often a link into a repository of dotfiles, and has to stay one.
    target = plan.path.resolve()
    try:
        status = target.stat()
        if not status.st_mode & 0o222 or not os.access(target, os.W_OK):
            raise CruxError(f"{plan.path} is read-only, and was not changed")
        backup = _back_up(plan)
        descriptor, name = tempfile.mkstemp(dir=target.parent, prefix=f".{target.name}.")
        draft = Path(name)
        try:
            _write(descriptor, plan.new_text)
            shutil.copymode(target, draft)
            if sys.platform != "win32":
                with suppress(PermissionError):
                    os.chown(draft, status.st_uid, status.st_gid)
            if target.read_bytes() != plan.text.encode():
                raise CruxError(f"{plan.path} was changed by something else just now. Run this again.")
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise CruxError(
            f"{plan.path} was not changed: cannot write {error.filename or 'it'}: {error.strerror}"
        ) from None
    return backup


def _back_up(plan: Plan) -> Path:
    """A config can hold secrets. Beside it, a copy might be committed, so it goes in the user's own state folder."""
    folder = paths.state_folder() / "backups"
    folder.mkdir(mode=0o700, exist_ok=True)
    prefix = time.strftime("%Y%m%d-%H%M%S-")
    descriptor, name = tempfile.mkstemp(dir=folder, prefix=prefix, suffix=f"-{plan.path.name.lstrip('.')}")
    _write(descriptor, plan.text)
    return Path(name)


def _write(descriptor: int, text: str) -> None:
    with os.fdopen(descriptor, "wb") as file:
        file.write(text.encode())
        file.flush()
        os.fsync(descriptor)


def is_under_version_control(path: Path) -> bool:
    """Whether git tracks the file, or the link to it."""
    for each in dict.fromkeys([path, path.resolve()]):
        # A repository's own config can name a program for git to run as its monitor.
        command = [
            "git",
            "-c",
            "core.fsmonitor=false",
            "-C",
            str(each.parent),
            "ls-files",
            "--error-unmatch",
            "--",
            each.name,
        ]
        with suppress(OSError, subprocess.TimeoutExpired):
            if subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=10).returncode == 0:
                return True
    return False
