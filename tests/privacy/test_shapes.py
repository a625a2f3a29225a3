"""A shape names fields, and never the keys of a map."""

import pytest

from crux_local.privacy.shapes import checked_shape, result_shape, shape
from tests.support.spans import Span

SCHEMA = {
    "properties": {
        "iban": {"type": "string"},
        "roles": {"additionalProperties": {"type": "string"}},
        "payee": {"anyOf": [{"$ref": "#/$defs/Payee"}, {"type": "null"}]},
    },
    "$defs": {"Payee": {"properties": {"surname": {}}, "allOf": [{"$ref": "#/$defs/Payee"}]}},
}
VALUE = {"iban": "x", "roles": {"owner": "y"}, "payee": {"surname": "z", "Ada": 1}, "lovelace": 2}


def test_a_schema_says_what_is_a_field():
    expected = "{iban: string(1), roles: object(1), payee: {surname: string(1), … 1 more}, … 1 more}"
    assert shape(VALUE, SCHEMA) == expected


def test_without_a_schema_only_common_words_are_named():
    assert (
        shape({"orderId": 1, "max_results": 2, "ada": 3, "user7": 4})
        == "{orderId: number, max_results: number, … 2 more}"
    )
    assert shape({"Alan Turing": {"id": 1}, "4155550134": 2, "___": 3, "--": 4}) == "object(4)"


def test_an_output_schema_describes_the_structured_content():
    result = {"content": [], "structuredContent": {"iban": "x", "ada": 1}}
    assert result_shape(result, SCHEMA) == "{content: array(0), structuredContent: {iban: string(1), … 1 more}}"


@pytest.mark.parametrize("schema", [True, [], {"properties": 3, "anyOf": {}, "$ref": 1}, {"$ref": "#"}])
def test_a_broken_schema_names_nothing(schema):
    assert shape({"ada": [{"b": 1}]}, schema) == "object(1)"


def test_a_senders_shape_is_checked():
    sent = "{by_ssn: {123-45-6789: number}, query: string(3), … 2 more}"
    assert checked_shape(sent, names_only_fields=False) == "{•••: {•••: number}, query: string(3), … 2 more}"
    assert checked_shape(shape(VALUE, SCHEMA), names_only_fields=True) == shape(VALUE, SCHEMA)
    assert checked_shape("Ada lives in Oslo", names_only_fields=True) is None


def test_map_keys_in_the_shapes_of_an_older_runtime_are_not_stored(local):
    local.send(Span(attributes={"crux.tool.arguments.shape": "{roles: {ada.lovelace: string(5), Doe, Jo: null}}"}))
    local.send(Span(attributes={"crux.tool.result.shape": "{roles: {ada.lovelace: string(5)}}"}))
    assert [text for text in (b"lovelace", b"Doe") if text in local.stored_bytes()] == []
