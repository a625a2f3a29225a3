"""Checks a value against a schema from a server, which is trusted neither to be sound nor to be quick."""

from array import array
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
from jsonschema import Draft7Validator, ValidationError
from jsonschema.exceptions import best_match

from crux_local.catalog.diff.proof.budget import Budget
from crux_local.catalog.diff.proof.evaluation import all_distinct, is_multiple
from crux_local.catalog.diff.proof.patterns import is_readable
from crux_local.catalog.diff.proof.validation import Keyword, Validator
from crux_local.catalog.documents import Document

# Arguments are the caller's, so their size may set the work. A result's size is up to the server.
_ARGUMENT_STEPS, _STEPS_A_BYTE = 50_000, 200
_RESULT_STEPS = 600_000
_LONGEST_MESSAGE = 500


def _as_servers_mean(standard: dict[str, Keyword]) -> dict[str, Keyword]:
    """Where `jsonschema` would refuse what the server's own validator takes, or would take too long."""

    def pattern(validator: Any, text: str, value: Any, schema: Any) -> Any:
        errors = list(standard["pattern"](validator, text, value, schema)) if is_readable(text) else []
        if errors and not value.isascii() and is_readable(in_ascii := f"(?a){text}"):
            # JavaScript reads \W otherwise than Python and Rust do, and sees an emoji as two characters.
            units = "".join(map(chr, array("H", value.encode("utf-16"))[1:]))
            return errors if any(standard["pattern"](validator, in_ascii, units, schema)) else ()
        return errors

    def type_(validator: Any, names: Any, value: Any, schema: Any) -> Any:
        is_nulled = value is None and schema.get("nullable") is True  # OpenAPI's spelling
        return () if is_nulled else standard["type"](validator, names, value, schema)

    def items(validator: Any, rule: Any, value: Any, schema: Any) -> Any:
        check = Draft7Validator.VALIDATORS["items"] if isinstance(rule, list) else standard["items"]
        return check(validator, rule, value, schema)

    def multiple_of(validator: Any, step: float, value: Any, _schema: Any) -> Iterator[ValidationError]:
        if validator.is_type(value, "number") and not is_multiple(value, step):  # by floats, 19.99 is none of 0.01
            yield ValidationError(f"{value!r} is not a multiple of {step}")

    def unique_items(_validator: Any, unique: bool, value: Any, _schema: Any) -> Iterator[ValidationError]:
        if unique and isinstance(value, list) and not all_distinct(value):
            yield ValidationError("its items are not all different")

    return {"pattern": pattern, "type": type_, "items": items, "multipleOf": multiple_of, "uniqueItems": unique_items}


class Flaw(NamedTuple):
    # The rule that the value breaks, which is safe to keep.
    rule: str
    # It quotes the value.
    message: str


class Check:
    def __init__(self, schema: Any):
        self._validator = Validator(Document(schema), _as_servers_mean)

    def argument_flaw(self, arguments: dict[str, Any]) -> Flaw | None:
        """Policies count on this check, so arguments that cannot be checked have a flaw."""
        try:
            return self._flaw(arguments, Budget(_ARGUMENT_STEPS + _STEPS_A_BYTE * len(msgspec.json.encode(arguments))))
        except Exception as fault:  # a cycle of references, a runaway pattern, a malformed keyword
            return Flaw(f"the schema could not be applied ({type(fault).__name__})", "")

    def result_flaw(self, result: Any) -> Flaw | None:
        """The tool has run, so a result is not thrown away for being too costly to check."""
        try:
            return self._flaw(result, Budget(_RESULT_STEPS))
        except Exception:
            return None

    def _flaw(self, value: Any, budget: Budget) -> Flaw | None:
        if (error := best_match(self._validator.errors(value, budget))) is None:
            return None
        place = "/".join(map(str, error.absolute_schema_path))[:200] or "the schema"
        return Flaw(f"{place} is not met", f"{error.json_path}: {error.message}"[:_LONGEST_MESSAGE])
