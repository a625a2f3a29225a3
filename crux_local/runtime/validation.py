"""Checks a value against a schema from a server, which is trusted neither to be sound nor to be quick."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import regex
from jsonschema import Draft7Validator, Draft202012Validator, ValidationError, validators
from jsonschema.exceptions import best_match
from referencing import Registry

_PATTERN_SECS = 0.25
_LONGEST_MESSAGE = 500


def _pattern(validator: Any, pattern: str, value: Any, schema: Any) -> Iterator[ValidationError]:
    if not isinstance(value, str):
        return
    try:  # `regex` knows JavaScript's \p{L} and (?<name>), and can give up on a runaway match
        found = regex.search(pattern, value, timeout=_PATTERN_SECS)
    except regex.error:
        return  # a dialect that only the server can check
    if not found:
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _items(validator: Any, items: Any, value: Any, schema: Any) -> Iterator[ValidationError]:
    """Schemas that name no draft often use the older list form."""
    draft = Draft7Validator if isinstance(items, list) else Draft202012Validator
    yield from draft.VALIDATORS["items"](validator, items, value, schema)


@cache
def _extended(draft: Any) -> Any:
    keywords = {"pattern": _pattern, "items": _items} if draft is Draft202012Validator else {"pattern": _pattern}
    return validators.extend(draft, keywords)  # type: ignore[no-untyped-call]


class Check:
    def __init__(self, schema: Any):
        draft = validators.validator_for(schema, default=Draft202012Validator)
        if isinstance(schema, dict):
            # With `$schema` left in, a `$ref` to the root would switch to the stock validator.
            schema = {keyword: value for keyword, value in schema.items() if keyword != "$schema"}
        # The default registry would fetch a `$ref`.
        self._validator = _extended(draft)(schema, registry=Registry())

    def flaw(self, value: Any) -> tuple[str, str] | None:
        """The rule that the value breaks, which is safe to keep; and a message, which quotes the value."""
        try:
            error = best_match(self._validator.iter_errors(value))
        except Exception as fault:  # a cycle of references, a runaway pattern, a malformed keyword
            rule = f"the schema could not be applied ({type(fault).__name__})"
            return rule, rule
        if error is None:
            return None
        place = "/".join(map(str, error.absolute_schema_path))[:200] or "the schema"
        return f"{place} is not met", f"{error.json_path}: {error.message}"[:_LONGEST_MESSAGE]
