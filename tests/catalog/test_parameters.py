"""The parameter table says what the schema says."""

import json
import re
from random import Random

import pytest
from jsonschema.validators import Draft202012Validator, validator_for

from crux_local.catalog.parameters import format_parameter, parameter_rows
from tests.drift import generated
from tests.drift.test_compatibility import CLOSED, INTEGER, NULL, NUMBER, STRING, array, obj, tagged
from tests.support.recordings import released_tools


def lines(schema):
    return [format_parameter(row) for row in parameter_rows(schema)]


def ref(name):
    return {"$ref": f"#/$defs/{name}"}


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ({}, ["v: any"]),
        (False, ["v: never"]),
        ({"anyOf": [NULL, STRING]}, ["v: string | null"]),
        (STRING | {"nullable": True}, ["v: string | null"]),
        ({"anyOf": [{}, NULL]}, ["v: any"]),
        ({"anyOf": [ref("colour"), NULL], "default": None}, ['v: string | null; default null; one of "red", "blue"']),
        ({"anyOf": [obj(["a"], a=STRING), NULL]}, ["v: object | null", "  a: string; required"]),
        (ref("alias"), ['v: string; one of "red", "blue"']),
        (array(items=ref("colour"), minItems=1), ['v: string[]; items ≥ 1; each: one of "red", "blue"']),
        (array(items=array(items={"anyOf": [STRING, NUMBER]})), ["v: (string | number)[][]"]),
        (array(items=STRING | {"description": "A tag."}), ["v: string[]", "  each item: string. A tag."]),
        ({"anyOf": [{"const": "a"}, {"const": 1}]}, ['v: string | integer; one of "a", 1']),
        (
            {"oneOf": [{"const": "a", "description": "First."}, {"const": "b"}]},
            [
                "v: string; exactly one of these options",
                '  option 1: string; always "a". First.',
                '  option 2: string; always "b"',
            ],
        ),
        (
            {"anyOf": [STRING | {"maxLength": 3}, INTEGER | {"minimum": 1}]},
            ["v: string | integer; any of these options", "  option 1: string; length ≤ 3", "  option 2: integer; ≥ 1"],
        ),
        (
            {"anyOf": [ref("parent"), STRING]},
            [
                "v: object | string; any of these options",
                '  option 1 (kind = "page"): object',
                '    kind: string; required; always "page"',
                "    id: string",
                '  option 2 (kind = "root"): object',
                '    kind: string; required; always "root"',
                "  option 3: string",
            ],
        ),
        ({"additionalProperties": obj(n=NUMBER)}, ["v: map of object", "  any key: object", "    n: number"]),
        (
            obj(a=STRING) | {"patternProperties": {"^x-": NUMBER}} | CLOSED,
            ["v: object; no other keys", "  a: string", "  keys matching ^x-: number"],
        ),
        (
            array(prefixItems=[STRING], items=NUMBER),
            ["v: [string, …number]", "  item 1: string", "  further items: number"],
        ),
        (array(items=[STRING], additionalItems=False), ["v: [string]; no further items", "  item 1: string"]),
        (
            {"allOf": [obj(a=NUMBER, b=STRING), {"required": ["a"], "properties": {"a": INTEGER}}]},
            ["v: object", "  a: integer; required", "  b: string"],
        ),
        ({"allOf": [ref("colour"), {"enum": ["red", "green"]}]}, ['v: string; always "red"']),
        (NUMBER | {"minimum": 0, "exclusiveMinimum": True}, ["v: number; > 0"]),
        (STRING | {"not": {"const": "x"}, "x-unit": "cm"}, ['v: string; not {"const": "x"}; x-unit "cm"']),
        ({"$ref": "other.json"}, ["v: unknown; refers to other.json, which is not in this schema"]),
        (ref("node"), ["v: object", "  children: object[]; same contents as v"]),
        ({"$ref": "#/properties/v"}, ["v: any"]),
    ],
)
def test_each_way_of_writing_a_value(value, expected):
    definitions = {
        "colour": {"enum": ["red", "blue"]},
        "alias": ref("colour"),
        "parent": {"oneOf": [tagged("page", id=STRING), tagged("root")]},
        "node": obj(children=array(items=ref("node"))),
    }
    assert lines(obj(v=value) | {"$defs": definitions}) == expected


def test_a_union_at_the_top_level():
    assert lines(obj(id=INTEGER, name=STRING) | {"oneOf": [{"required": ["id"]}, {"required": ["name"]}]}) == [
        "(all): object; exactly one of these options",
        "  id: integer",
        "  name: string",
        "  option 1: object",
        "    id: integer; required",
        "  option 2: object",
        "    name: string; required",
    ]


def test_a_shared_definition_is_spelled_out_wherever_it_is_used():
    schema = obj(billing=ref("address"), shipping=ref("address")) | {"$defs": {"address": obj(street=STRING)}}
    assert [row.path for row in parameter_rows(schema)] == ["billing", "billing.street", "shipping", "shipping.street"]


def test_a_large_schema_loses_nothing():
    schema = obj(**{f"p{number}": STRING for number in range(3000)}, last={"enum": list(range(500))})
    rows = parameter_rows(schema)
    assert (len(rows), rows[-1].rules[0][-8:]) == (3001, "498, 499")


def test_doubling_references_are_spelled_out_once():
    definitions = {f"d{n}": obj(a=ref(f"d{n + 1}"), b=ref(f"d{n + 1}")) for n in range(40)} | {"d40": obj(leaf=STRING)}
    found = lines(obj(v=ref("d0")) | {"$defs": definitions})
    assert len(found) == 82
    assert (found[41].strip(), found[-1]) == ("leaf: string", "  b: object; same contents as v.a")


def test_a_limit_says_that_it_applies():
    chain = {f"d{n}": obj(a=ref(f"d{n + 1}")) for n in range(2000)}
    assert "see the raw schema" in lines(obj(v=ref("d0")) | {"$defs": chain})[-1]
    wide = obj(**{f"p{number}": ref("big") for number in range(2000)}) | {"$defs": {"big": {"enum": list(range(5000))}}}
    assert parameter_rows(wide)[-1].kind == "omitted"


SAMPLES = {"null": None, "boolean": True, "integer": 1, "number": 1.5, "string": "a", "array": [], "object": {}}


def kinds_named(type_text):
    """The JSON types at the outermost level of a row's type."""
    while re.search(r"\([^()]*\)", type_text):
        type_text = re.sub(r"\([^()]*\)", "x", type_text)
    while re.search(r"\[[^\[\]]*\]", type_text):
        type_text = re.sub(r"\[[^\[\]]*\]", "#", type_text)
    kinds = {
        "object" if name.startswith("map") else "array" if name.endswith("#") else name
        for name in type_text.split(" | ")
    }
    return kinds | {"integer"} if "number" in kinds else kinds


def test_no_declared_type_is_left_out_of_a_generated_schema():
    random, checked = Random(0), 0
    for _ in range(1000):
        schema, _ = generated.pair(random)
        rows = [row for row in parameter_rows(schema) if row.path == "v" and row.kind == "property"]
        kinds = kinds_named(rows[0].type)
        # Without a `type`, the table names what the keywords are about, though other values would pass too.
        (value,) = schema["properties"]["v"]["allOf"]
        if isinstance(value, dict) and "type" in value and "$ref" not in value and not kinds & {"any", "…"}:
            for kind, sample in SAMPLES.items():
                if validator_for(schema)(schema).is_valid({"v": sample}):
                    checked += 1
                    assert kind in kinds, (value, rows[0].type)
    assert checked > 50


def facts_in(schema, root, path="", inside=()):
    """Each path with a word that its rows must have, by a plain walk that shares no code with the table."""
    if not isinstance(schema, dict) or id(schema) in inside:
        return
    inside = (*inside, id(schema))
    if "$ref" in schema:
        target = root
        for step in schema["$ref"].split("/")[1:]:
            target = target[int(step) if isinstance(target, list) else step]
        yield from facts_in(target, root, path, inside)
    for keyword in ("anyOf", "oneOf", "allOf"):
        for branch in schema.get(keyword, ()):
            yield from facts_in(branch, root, path, inside)
    for name, inner in schema.get("properties", {}).items():
        yield f"{path}.{name}", "; required" if name in schema.get("required", ()) else name
        yield from facts_in(inner, root, f"{path}.{name}", inside)
    yield from facts_in(schema.get("items"), root, f"{path}[]", inside)
    yield from facts_in(schema.get("additionalProperties"), root, f"{path}.*", inside)
    values = [
        *schema.get("enum", ()),
        *(schema[key] for key in ("const", "default", "minimum", "maximum") if key in schema),
    ]
    words = [json.dumps(value, ensure_ascii=False) for value in values]
    words += [schema[key] for key in ("description", "format", "pattern") if schema.get(key)]
    yield from ((path, word) for word in words)


def assert_table_is_right(schema):
    rows = parameter_rows(schema)
    said = {}
    for row in rows:
        place = row.path.rstrip("[]")
        said[place] = said.get(place, "") + format_parameter(row)
    facts = [(path.removeprefix(".").rstrip("[]"), word) for path, word in facts_in(schema, schema)]
    for place, word in facts:
        assert word in said[place], (place, word)
    for row in rows:
        assert not row.required or (row.path, "; required") in facts, row
    validator = Draft202012Validator(schema)
    for row in rows:
        if row.kind == "property" and row.path in schema["properties"] and row.type != "any":
            own = validator.evolve(schema=schema["properties"][row.path])
            assert {kind for kind, sample in SAMPLES.items() if own.is_valid(sample)} <= kinds_named(row.type), row
    return len(rows)


def test_every_schema_of_released_servers():
    rows = 0
    for tool in released_tools():
        rows += assert_table_is_right(tool["inputSchema"]) + assert_table_is_right(tool.get("outputSchema", {}))
    assert rows > 1000
