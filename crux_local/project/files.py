"""Reads the user's files, with an error that says what is wrong with one, and replaces them safely."""

import glob
import json
import os
import secrets
import shutil
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from crux_local import limits
from crux_local.errors import CruxError

BYTE_ORDER_MARK = "\ufeff"
# A draft that is older than this belongs to no process that is still writing.
_ABANDONED_AFTER_SECS = 60


def read_text(path: Path, *, exactly: bool = False) -> str:
    """With `exactly`, a byte-order mark and the file's own line ends are kept. Raises `CruxError`."""
    try:
        return path.read_bytes().decode() if exactly else path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise CruxError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise CruxError(f"{path} is not UTF-8. Save it as UTF-8.") from None
    except ValueError:
        raise CruxError(f"{str(path)!r} is not a valid path") from None


def read_json(path: Path) -> Any:
    """Reads strict JSON, up to the size of an MCP message. Raises `CruxError`."""
    try:
        with path.open("rb") as file:
            content = file.read(limits.MCP_MESSAGE_BYTES + 1)
        if len(content) > limits.MCP_MESSAGE_BYTES:
            raise CruxError(f"{path} is larger than the limit of {limits.MCP_MESSAGE_BYTES // limits.MIB} MiB")
        return json.loads(content)
    except OSError as error:
        raise CruxError(f"cannot read {path}: {error.strerror}") from None
    except json.JSONDecodeError as error:
        if not error.doc.strip():
            raise CruxError(f"{path} is empty") from None
        problem = "has an unresolved merge conflict" if "\n<<<<<<< " in error.doc else "is not valid JSON"
        raise CruxError(f"{path} {problem}: line {error.lineno}, column {error.colno}: {error.msg}") from None
    except UnicodeDecodeError:
        raise CruxError(f"{path} is not UTF-8 text") from None
    except ValueError:
        raise CruxError(f"{path} has a number with too many digits") from None
    except RecursionError:
        raise CruxError(f"{path} is {limits.TooDeep()}") from None


def write_atomically(path: Path, text: str, *, new_mode: int = 0o666, replacing: str | None = None) -> None:
    """Writes the file so that, whatever happens, it is either as it was or wholly new. Raises `OSError`.

    A file that exists keeps its mode and owner, and a new one gets `new_mode`. If `replacing` is given and the file
    no longer holds that text, this raises `CruxError`.
    """
    # A config is often a link into a repository of dotfiles, and has to stay one.
    target = path.resolve()
    exists = target.exists()
    _remove_abandoned_drafts(target)
    draft = target.with_name(f".{target.name}.{secrets.token_hex(4)}.crux-draft")
    try:
        # The text may hold secrets, so the draft is private until it has the mode of the file that it replaces.
        mode = 0o600 if exists else new_mode
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(text.encode())
            file.flush()
            os.fsync(file.fileno())
        if exists:
            _copy_permissions(target, draft)
        if replacing is not None and target.read_bytes() != replacing.encode():
            raise CruxError(f"{path} was changed by something else just now. Run this again.")
        draft.replace(target)
    finally:
        with suppress(OSError):
            draft.unlink()


def _remove_abandoned_drafts(target: Path) -> None:
    """A process that was killed while it wrote has left its draft beside the file."""
    with suppress(OSError):
        for draft in target.parent.glob(f".{glob.escape(target.name)}.*.crux-draft"):
            if time.time() - draft.stat().st_mtime > _ABANDONED_AFTER_SECS:
                draft.unlink()


def _copy_permissions(source: Path, target: Path) -> None:
    # Only root may give a file away, and some file systems have no modes.
    with suppress(PermissionError):
        shutil.copymode(source, target)
        if sys.platform != "win32":
            status = source.stat()
            os.chown(target, status.st_uid, status.st_gid)
