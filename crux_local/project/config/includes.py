"""`{file:x.toml}` and `{dir:path}`, which stand for a whole table."""

import re
from pathlib import Path
from typing import Any

from crux_local import limits
from crux_local.errors import CruxError
from crux_local.project.config.files import Document
from crux_local.project.config.references import path_from

_INCLUDE = re.compile(r"\{(?:file:([^{}]+\.toml)|dir:([^{}]+))\}")


class Table(dict[str, Any]):
    """A table that knows which file it is written in."""

    document: Document


def included(value: Any, document: Document, folder: Path, chain: tuple[Path, ...] = ()) -> Any:
    """The value with every include in it replaced. Relative paths start from `folder`."""
    if isinstance(value, list):
        return [included(each, document, folder, chain) for each in value]
    if isinstance(value, dict):
        table = Table({key: included(each, document, folder, chain) for key, each in value.items()})
        table.document = document
        return table
    if not isinstance(value, str) or not (match := _INCLUDE.fullmatch(value)):
        return value
    place = f"{document.path}:{document.line_of(re.escape(value))}"
    target = path_from(folder, (match[1] or match[2]).strip())
    if not (target.is_file() if match[1] else target.is_dir()):
        raise CruxError(f"{place}: the {'file' if match[1] else 'folder'} {target} does not exist")
    merged = included({}, document, folder)
    for path in [target] if match[1] else sorted(target.glob("[!.]*.toml")):
        if path.resolve() in chain or len(chain) > limits.NESTING:
            raise CruxError(f"{place}: {path} includes itself")
        part = Document.read(path)
        merged = _merge(merged, included(part.data, part, folder, (*chain, path.resolve())))
    return merged


def _merge(earlier: Any, later: Any) -> Any:
    if isinstance(earlier, dict) and isinstance(later, dict):
        for key, value in earlier.items():
            later[key] = _merge(value, later[key]) if key in later else value
    return earlier + later if isinstance(earlier, list) and isinstance(later, list) else later
