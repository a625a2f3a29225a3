"""Checks a value against a schema from a server, which is trusted neither to be sound nor to be quick."""

from array import array
from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import msgspec
from jsonschema import Draft7Validator, ValidationError
from jsonschema.exceptions import best_match

from crux_local.catalog.json_schema.budget import Budget
from crux_local.catalog.json_schema.documents import SchemaDocument
from crux_local.catalog.json_schema.instances import all_distinct, is_multiple
from crux_local.catalog.json_schema.patterns import can_compile
from crux_local.catalog.json_schema.validation import BoundedValidator, KeywordCheck

# Arguments are the caller's, so their size may set the work. A result's size is up to the server.
_ARGUMENT_STEPS = 50_000
_STEPS_A_BYTE = 200
_RESULT_STEPS = 600_000
_LONGEST_MESSAGE = 500
_MOST_VIOLATIONS = 50


class SchemaViolation(NamedTuple):
    # The rule that the value breaks, which is safe to keep.
    rule: str
    # The message quotes the value, and so is private.
    message: str


class ArgumentViolation(msgspec.Struct, frozen=True):
    """A violation at its place in the arguments, for a person who has them in view."""

    path: tuple[str | int, ...]
    message: str


class SchemaChecker:
    def __init__(self, schema: Any):
        self._document = SchemaDocument(schema)
        self._validator = BoundedValidator(self._document, _lenient_keywords)

    @cached_property
    def _validator_with_defaults(self) -> BoundedValidator:
        return BoundedValidator(self._document, _lenient_keywords_with_defaults)

    def check_arguments(self, arguments: dict[str, Any]) -> SchemaViolation | None:
        """Policies count on this check, so arguments that cannot be checked are refused."""
        try:
            # The schema as it is written goes first, since under `oneOf` or `not` the looser reading can refuse more.
            if _find_violation(self._validator, arguments, _argument_budget(arguments)) is None:
                return None
            return _find_violation(self._validator_with_defaults, arguments, _argument_budget(arguments))
        except Exception as error:  # A cycle of references, a runaway pattern or a malformed keyword raises.
            return SchemaViolation(f"the schema could not be applied ({type(error).__name__})", "")

    def list_argument_violations(self, arguments: dict[str, Any]) -> list[ArgumentViolation]:
        """Every violation, up to a limit, each at its place."""
        try:
            errors = list(islice(self._validator.errors(arguments, _argument_budget(arguments)), _MOST_VIOLATIONS))
            violations = [violation for error in errors for violation in _locate(error)]
        except Exception as error:
            return [ArgumentViolation((), f"the schema could not be applied ({type(error).__name__})")]
        return list(dict.fromkeys(violations))[:_MOST_VIOLATIONS]

    def check_result(self, result: Any) -> SchemaViolation | None:
        """The tool has run, so a result is not thrown away for being too costly to check."""
        try:
            return _find_violation(self._validator, result, Budget(_RESULT_STEPS))
        except Exception:
            return None


def _find_violation(validator: BoundedValidator, value: Any, budget: Budget) -> SchemaViolation | None:
    error = best_match(validator.errors(value, budget))
    if error is None:
        return None
    place = "/".join(map(str, error.absolute_schema_path))[:200] or "the schema"
    # This message alone quotes nothing but the schema.
    missing = f" ({error.message[:200]})" if error.validator == "required" else ""
    return SchemaViolation(f"{place} is not met{missing}", f"{error.json_path}: {error.message}"[:_LONGEST_MESSAGE])


def _errors_of_closest_alternative(union: ValidationError) -> list[ValidationError]:
    """The closest alternative has the value's type, its fixed properties, and the fewest errors. There may be none."""
    by_alternative: dict[object, list[ValidationError]] = {}
    for error in union.context or ():
        by_alternative.setdefault(next(iter(error.relative_schema_path), None), []).append(error)

    def is_ruled_out(errors: list[ValidationError]) -> bool:
        return any(error.validator in ("type", "const", "enum") and not error.relative_path for error in errors)

    def distance(errors: list[ValidationError]) -> tuple[int, int]:
        fixed = sum(error.validator in ("const", "enum") and len(error.relative_path) == 1 for error in errors)
        return fixed, len(errors)

    return min((errors for errors in by_alternative.values() if not is_ruled_out(errors)), key=distance, default=[])


def _locate(error: ValidationError) -> list[ArgumentViolation]:
    """A missing or an unknown key is a violation of that key, and not of the object around it."""
    path: tuple[str | int, ...] = tuple(error.absolute_path)
    value: Any = error.instance
    rule: Any = error.validator_value
    schema: Any = error.schema
    closest = _errors_of_closest_alternative(error)
    if closest:
        return [violation for each in closest for violation in _locate(each)]
    if error.validator == "required":
        return [ArgumentViolation((*path, name), "it is required") for name in rule if name not in value]
    if error.validator == "additionalProperties" and "patternProperties" not in schema:
        unknown = [key for key in value if key not in schema.get("properties", ())]
        return [ArgumentViolation((*path, key), "the schema has no such key") for key in unknown]
    if error.context and all(each.validator == "type" for each in error.context):
        types = dict.fromkeys(each.message.rpartition(" is not of type ")[2] for each in error.context)
        return [ArgumentViolation(path, f"it is not of type {' or '.join(types)}")]
    # Most messages begin by quoting the value, which can be long and is in view anyway.
    quoted = f"{value!r} "
    message = f"it {error.message.removeprefix(quoted)}" if error.message.startswith(quoted) else error.message
    return [ArgumentViolation(path, message[:_LONGEST_MESSAGE])]


def _argument_budget(arguments: dict[str, Any]) -> Budget:
    return Budget(_ARGUMENT_STEPS + _STEPS_A_BYTE * len(msgspec.json.encode(arguments)))


def _lenient_keywords(standard: dict[str, KeywordCheck]) -> dict[str, KeywordCheck]:
    """Replaces the keywords for which `jsonschema` is stricter than servers' own validators, or too slow."""

    def pattern(validator: Any, text: str, value: Any, schema: Any) -> Any:
        errors = list(standard["pattern"](validator, text, value, schema)) if can_compile(text) else []
        in_ascii = f"(?a){text}"
        if errors and not value.isascii() and can_compile(in_ascii):
            # JavaScript reads \W otherwise than Python and Rust do, and sees an emoji as two characters.
            units = "".join(map(chr, array("H", value.encode("utf-16"))[1:]))
            return errors if any(standard["pattern"](validator, in_ascii, units, schema)) else ()
        return errors

    def type_(validator: Any, names: Any, value: Any, schema: Any) -> Any:
        is_nulled = value is None and schema.get("nullable") is True  # This is OpenAPI's spelling.
        return () if is_nulled else standard["type"](validator, names, value, schema)

    def items(validator: Any, rule: Any, value: Any, schema: Any) -> Any:
        check = Draft7Validator.VALIDATORS["items"] if isinstance(rule, list) else standard["items"]
        return check(validator, rule, value, schema)

    def multiple_of(validator: Any, step: float, value: Any, _schema: Any) -> Iterator[ValidationError]:
        # In floating point, 19.99 is no multiple of 0.01.
        if validator.is_type(value, "number") and not is_multiple(value, step):
            yield ValidationError(f"{value!r} is not a multiple of {step}")

    def unique_items(_validator: Any, unique: bool, value: Any, _schema: Any) -> Iterator[ValidationError]:
        if unique and isinstance(value, list) and not all_distinct(value):
            yield ValidationError("its items are not all different")

    return {"pattern": pattern, "type": type_, "items": items, "multipleOf": multiple_of, "uniqueItems": unique_items}


def _lenient_keywords_with_defaults(standard: dict[str, KeywordCheck]) -> dict[str, KeywordCheck]:
    """Zod and others list a parameter that has a default as required, and the server fills it in all the same."""

    def required(validator: Any, names: Any, value: Any, schema: Any) -> Any:
        properties = schema.get("properties", {})
        defaulted = {name for name, each in properties.items() if isinstance(each, dict) and "default" in each}
        return standard["required"](validator, [name for name in names if name not in defaulted], value, schema)

    return _lenient_keywords(standard) | {"required": required}
