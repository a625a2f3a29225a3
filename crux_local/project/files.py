"""Reads tool definitions from a JSON file, within the limits, and says what is wrong with one."""

import json
from pathlib import Path
from typing import Any

from crux_local import limits
from crux_local.errors import CruxError


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise CruxError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise CruxError(f"{path} is not UTF-8. Save it as UTF-8.") from None
    except ValueError:
        raise CruxError(f"{str(path)!r} is not a valid path") from None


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
