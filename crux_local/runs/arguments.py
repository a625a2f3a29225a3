"""Arguments that a person gives or repeats. Each is sent exactly as written, or not at all."""

import json
import re
from decimal import Decimal
from typing import Any, NoReturn

from msgspec import Struct

from crux_local import limits
from crux_local.errors import CruxError
from crux_local.privacy.secrets import MASK
from crux_local.runs.call_values import CallValue

# The keys and indexes that lead from the top of the arguments to one value.
ArgumentPath = tuple[str | int, ...]

# What we, Logfire, OpenInference and Crux put in place of a value, or of a part of a value.
_PLACEHOLDER = re.compile(rf"{MASK}|\[Scrubbed due to |__REDACTED__|\[url\]|\[redacted media\]|\[(?i:redacted)\]")
_INNERMOST_BRACES = re.compile(r"\{[^{}]*\}")
# A double never needs more digits than this, so a number with more would lose some.
_DIGITS_OF_A_DOUBLE = 17


def _refuse_constant(name: str) -> NoReturn:
    raise CruxError(f"the arguments are not JSON, which has no {name}")


def _exact_float(text: str) -> float:
    number = float(text)
    written = Decimal(text)
    significant = "".join(map(str, written.as_tuple().digits)).strip("0")
    is_out_of_range = abs(number) == float("inf") or (number == 0 and written != 0)
    if is_out_of_range or len(significant) > _DIGITS_OF_A_DOUBLE:
        raise CruxError(f"the number {text[:60]} cannot be sent exactly. Use fewer digits, or send it as a string")
    return number


def _without_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise CruxError(f"the key {key[:60]!r} is given twice")
        found[key] = value
    return found


def parse_object(text: str | bytes, what: str = "the arguments") -> dict[str, Any]:
    """Raises `CruxError` for anything but a JSON object that can be sent on unchanged."""
    try:
        value = json.loads(
            text, parse_float=_exact_float, parse_constant=_refuse_constant, object_pairs_hook=_without_repeated_keys
        )
        limits.check_nesting(value)
        json.dumps(value, ensure_ascii=False).encode()
    except UnicodeError:
        raise CruxError(f"{what} must be valid Unicode, with no half of a surrogate pair") from None
    except (RecursionError, limits.TooDeep):
        raise CruxError(f"{what} must not be nested so deeply") from None
    except (ValueError, ArithmeticError) as error:
        raise CruxError(f"{what} must be JSON: {error}") from None
    if not isinstance(value, dict):
        raise CruxError(f'{what} must be a JSON object, as in {{"city": "Oslo"}}')
    return value


def path_text(path: ArgumentPath) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).removeprefix(".")


def _is_placeholder(value: Any) -> bool:
    if isinstance(value, dict):
        return value.get("omitted") == "binary" and "encodedCharacters" in value
    return isinstance(value, str) and _PLACEHOLDER.search(value) is not None


def masked_paths(value: Any, path: ArgumentPath = ()) -> list[ArgumentPath]:
    """The paths at which a value, a part of a value or a key was masked before it was stored."""
    if _is_placeholder(value) or (path and _is_placeholder(path[-1])):
        return [path]
    if not isinstance(value, dict | list):
        return []
    members = value.items() if isinstance(value, dict) else enumerate(value)
    return [found for key, member in members for found in masked_paths(member, (*path, key))]


def _enclosing_property(path: ArgumentPath) -> ArgumentPath:
    """Leaving out an item would move those after it, so the whole array is left out."""
    while path and isinstance(path[-1], int):
        path = path[:-1]
    return path


def _without_paths(value: Any, lost: set[ArgumentPath], path: ArgumentPath = ()) -> Any:
    if isinstance(value, list):
        return [_without_paths(item, lost, (*path, index)) for index, item in enumerate(value)]
    if isinstance(value, dict):
        return {
            key: _without_paths(item, lost, (*path, key)) for key, item in value.items() if (*path, key) not in lost
        }
    return value


def _field_names(shape: str) -> list[str]:
    """The names at the top of a shape such as `{id: string(4), filter: {tags: array(2)}}`."""
    if not shape.startswith("{"):
        return []
    inside = shape[1:-1]
    while _INNERMOST_BRACES.search(inside):
        inside = _INNERMOST_BRACES.sub("", inside)
    names = (field.rpartition(": ")[0] for field in inside.split(", "))
    return [name for name in names if name and MASK not in name]


class RepeatableArguments(Struct):
    """The part of a recorded call's arguments that can be sent again, and the part that a person must type."""

    # The values that are exactly as they were sent.
    known: dict[str, Any]
    # The paths of the values that were sent and not kept.
    to_type: list[ArgumentPath]
    # False if no value can be used. `to_type` then has only the names that are known.
    has_values: bool
    is_rewritten: bool = False

    @classmethod
    def from_recorded(cls, arguments: CallValue) -> "RepeatableArguments":
        if arguments.is_rewritten:
            # Not even the names are sure to be the caller's.
            return cls({}, [], has_values=False, is_rewritten=True)
        lost = list(dict.fromkeys(map(_enclosing_property, masked_paths(arguments.value))))
        if not isinstance(arguments.value, dict) or () in lost:
            return cls({}, [(name,) for name in _field_names(arguments.shape or "")], has_values=False)
        return cls(_without_paths(arguments.value, set(lost)), lost, has_values=True)

    def completed(self, given: dict[str, Any] | None, *, given_by: str) -> dict[str, Any]:
        """The known arguments, updated with the given ones. Raises `CruxError` if some are still lacking."""
        refuse_placeholders(given or {})
        lacking = [path for path in self.to_type if path[0] not in (given or {})]
        names = ", ".join(dict.fromkeys(str(path[0]) for path in lacking))
        if self.is_rewritten and given is None:
            raise CruxError(
                "a hook rewrote the arguments of that call, and would rewrite them again. "
                f"Give them in {given_by}, as they were before the hook"
            )
        if not self.has_values and (lacking or given is None):
            raise CruxError(f"the arguments of that call were not kept whole. Give {names or 'them'} in {given_by}")
        if lacking:
            masked = ", ".join(map(path_text, lacking))
            raise CruxError(f"{masked} was masked when that call was recorded. Give {names} in {given_by}")
        return self.known | (given or {})


def refuse_placeholders(arguments: dict[str, Any]) -> None:
    masked = masked_paths(arguments)
    if masked:
        raise CruxError(f"{', '.join(map(path_text, masked))} holds a mask, and not the value that was sent. Type that")
