"""A JSON value as HTML that can be read: a member a line, foldable, with text that keeps its lines."""

import json
from collections.abc import Sequence
from typing import Any

from markupsafe import Markup

from crux_local.privacy.escaping import visible
from crux_local.runs.arguments import ArgumentPath
from crux_local.views.call_detail import ArgumentError

# Past this many rows a browser gets slow, so what is left is indented text. Nothing is left out.
_MOST_ROWS = 3000
_DEEPEST = 24
_LONGEST_ON_ONE_LINE = 60
_MOST_MEMBERS_UNFOLDED = 50
_LEVELS_UNFOLDED = 4


def json_tree(value: Any, errors: Sequence[ArgumentError] = ()) -> Markup:
    """Each error is shown beside the value that it is about."""
    tree = _JsonTreeWriter(errors)
    has_members = isinstance(value, dict | list) and bool(value)
    html = tree.members(value, ()) if has_members else Markup("<pre>{}</pre>").format(_json(value))
    # The errors that are left are about a key that is missing, or about the value as a whole.
    for error in tree.unplaced:
        html += _error_html(error.text)
    return Markup('<div class="json">{}</div>').format(html)


class _JsonTreeWriter:
    def __init__(self, errors: Sequence[ArgumentError]) -> None:
        # The errors that have not been written yet.
        self.unplaced = list(errors)
        self._rows_left = _MOST_ROWS

    def _take_errors(self, path: ArgumentPath) -> Markup:
        here = [error for error in self.unplaced if error.path == path]
        self.unplaced = [error for error in self.unplaced if error.path != path]
        return Markup().join(_error_html(error.message) for error in here)

    def _has_error_in(self, path: ArgumentPath) -> bool:
        return any(error.path[: len(path)] == path for error in self.unplaced)

    def members(self, value: dict[str, Any] | list[Any], path: ArgumentPath) -> Markup:
        if len(value) > self._rows_left or len(path) > _DEEPEST:
            return Markup("<pre>{}</pre>").format(_json(value, indent=2))
        self._rows_left -= len(value)
        pairs: Any = value.items() if isinstance(value, dict) else enumerate(value)
        return Markup("<ul>{}</ul>").format(Markup().join(self._row(member, (*path, key)) for key, member in pairs))

    def _row(self, value: Any, path: ArgumentPath) -> Markup:
        key = Markup('<span class="key">{}</span>').format(visible(str(path[-1])) or '""')
        errors = self._take_errors(path)
        has_error_inside = self._has_error_in(path)
        if isinstance(value, dict | list) and value and (has_error_inside or not _is_short_list(value)):
            size = f"{{{len(value):,}}}" if isinstance(value, dict) else f"[{len(value):,}]"
            is_open = has_error_inside or (len(value) <= _MOST_MEMBERS_UNFOLDED and len(path) <= _LEVELS_UNFOLDED)
            return Markup("<li><details{}><summary>{} {}{}</summary>{}</details></li>").format(
                " open" if is_open else "", key, size, errors, self.members(value, path)
            )
        text = f'"{visible(value)}"' if isinstance(value, str) else _json(value)
        return Markup('<li class="leaf">{} <span class="value">{}</span>{}</li>').format(key, text, errors)


def _json(value: Any, indent: int | None = None) -> str:
    return visible(json.dumps(value, indent=indent, ensure_ascii=False))


def _is_short_list(value: Any) -> bool:
    if not isinstance(value, list) or len(value) > 20 or any(isinstance(item, dict | list) for item in value):
        return False
    return len(_json(value)) <= _LONGEST_ON_ONE_LINE


def _error_html(message: str) -> Markup:
    return Markup('<span class="argument-error">{}</span>').format(visible(message))
