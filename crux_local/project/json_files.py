"""Reads tool definitions from a JSON file, within the limits, and says what is wrong with one."""

import json
from pathlib import Path
from typing import Any

from crux_local import limits
from crux_local.errors import CruxError


def read_json(path: Path) -> Any:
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
        flaw = "has an unresolved merge conflict" if "\n<<<<<<< " in error.doc else "is not valid JSON"
        raise CruxError(f"{path} {flaw}: line {error.lineno}, column {error.colno}: {error.msg}") from None
    except UnicodeDecodeError:
        raise CruxError(f"{path} is not UTF-8 text") from None
    except ValueError:
        raise CruxError(f"{path} has a number with too many digits") from None
    except RecursionError:
        raise CruxError(f"{path} is {limits.TooDeep()}") from None


def checked_tool(tool: Any, path: Path, label: str) -> dict[str, Any]:
    """One tool from a file, if it is safe to walk."""
    if not isinstance(tool, dict):
        raise CruxError(f"{path}: {label} is not an object")
    try:
        limits.check_nesting(tool)
    except limits.TooDeep as error:
        raise CruxError(f"{path}: {label} is {error}") from None
    return tool
