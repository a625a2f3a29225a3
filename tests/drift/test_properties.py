"""Generated schema pairs, judged against `jsonschema` on generated values."""

import json
from collections import Counter
from random import Random

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema.validators import validator_for

from crux_local.catalog.definitions import Definition
from crux_local.catalog.diff.tools import diff_lists, diff_tools
from crux_local.catalog.diff.word_diff import word_diff
from crux_local.catalog.digest import definition_digest
from crux_local.catalog.json_schema.keywords import KEYWORDS_BY_DRAFT
from crux_local.catalog.json_schema.normal_form import normalize_schema
from tests.drift import generated


def tool(schema):
    return Definition("t", input_schema=schema)


def accepts(schema, value):
    try:
        return validator_for(schema)(schema).is_valid(value)
    except TypeError:  # jsonschema stumbles over `additionalItems` beside a boolean `items`
        return None


def declares_nothing(schema):
    """Whether every value is one that a caller may send, so that any value can refute a verdict."""
    text = json.dumps([schema["properties"]["v"], schema["definitions"]])
    return not any(word in text for word in ('"properties"', 'Properties": {', "propertyNames"))


@pytest.mark.parametrize("seed", range(4))
def test_no_value_refutes_a_verdict(seed):
    random, verdicts = Random(seed), Counter()
    for _ in range(200):
        old, new = generated.pair(random)
        result = diff_tools(tool(old), tool(new))
        verdicts[result.input] += 1
        if result.input == "breaking":
            assert (accepts(old, result.witness), accepts(new, result.witness)) == (True, False)
            assert definition_digest(tool(old)) != definition_digest(tool(new))
        elif result.input != "unknown":
            for value in ({"v": generated.value(random)} for _ in range(25)):
                outcome = accepts(old, value), accepts(new, value)
                if result.input == "cosmetic":
                    assert outcome != (False, True), (old, new, value)
                if result.input == "cosmetic" or declares_nothing(old) or "{" not in json.dumps(value["v"]):
                    assert outcome != (True, False), (old, new, value)
    assert min(verdicts["breaking"], verdicts["compatible"], verdicts["cosmetic"]) > 25
    assert verdicts["unknown"] <= 4


LEAVES = [{"type": "string"}, {"type": "integer"}, {"type": "number"}, {"enum": ["a", "b"]}, {"enum": ["a"]}, {}]


def shape(random, depth):
    """A schema as generators write them: objects, arrays and tagged unions, open or closed."""
    roll = random.random()
    if depth == 0 or roll < 0.3:
        return dict(random.choice(LEAVES))
    if roll < 0.45:
        return {"type": "array", "items": shape(random, depth - 1)}
    if roll < 0.6:
        return {random.choice(["anyOf", "oneOf"]): [record(random, depth - 1) for _ in range(2)]}
    return record(random, depth - 1)


def record(random, depth):
    properties = {name: shape(random, depth) for name in random.sample("abc", random.randint(1, 3))}
    required = [name for name in properties if random.random() < 0.4]
    closed = random.random() < 0.3
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": not closed}


def declared_value(random, schema):
    if branches := schema.get("anyOf") or schema.get("oneOf"):
        return declared_value(random, random.choice(branches))
    if "items" in schema:
        return [declared_value(random, schema["items"]) for _ in range(random.randrange(3))]
    if "properties" in schema:
        sent = [name for name in schema["properties"] if name in schema["required"] or random.random() < 0.6]
        return {name: declared_value(random, schema["properties"][name]) for name in sent}
    return random.choice([each for each in ("a", "b", "z", 1, 1.5, None) if accepts(schema, each)])


def edited(random, schema):
    schema = json.loads(json.dumps(schema))
    place = random.choice([each for each in generated.places(schema) if "properties" in each])
    name = random.choice("abc")
    match random.randrange(4):
        case 0:
            place["properties"].pop(name, None)
        case 1:
            place["properties"][name] = shape(random, 1)
        case 2:
            place["additionalProperties"] = not place["additionalProperties"]
        case 3:
            place["required"] = sorted({*place["required"]} ^ {name})
    return schema


def test_no_call_with_declared_properties_refutes_compatible():
    random, verdicts = Random(0), Counter()
    for _ in range(250):
        old = record(random, 2)
        new = edited(random, old)
        verdicts[verdict := diff_tools(tool(old), tool(new)).input] += 1
        for _ in range(15 if verdict == "compatible" else 0):
            value = declared_value(random, old)
            assert accepts(new, value) or not accepts(old, value), (old, new, value)
    assert verdicts["compatible"] > 50
    assert verdicts["unknown"] <= 2


def shuffled(random, node, keyword=None):
    if isinstance(node, dict) and keyword != "const":
        return {key: shuffled(random, node[key], key) for key in random.sample(list(node), len(node))}
    if isinstance(node, list) and keyword != "const":
        items = [shuffled(random, each) for each in node]
        return random.sample(items, len(items)) if keyword in ("required", "enum", "type", "anyOf", "oneOf") else items
    return node


def test_shuffling_changes_neither_digest_nor_meaning():
    random = Random(0)
    for _ in range(200):
        schema, _ = generated.pair(random)
        other = shuffled(random, schema)
        assert definition_digest(tool(schema)) == definition_digest(tool(other))
        assert normalize_schema(schema) == normalize_schema(other)
        assert diff_tools(tool(schema), tool(normalize_schema(other))).severity == "cosmetic"


WORDS = st.sampled_from(
    sorted({*KEYWORDS_BY_DRAFT[2020], *KEYWORDS_BY_DRAFT[7], "$id", "$defs", "$schema", "description", "default"})
)
SCALARS = st.none() | st.booleans() | st.integers(-1, 3) | st.floats()
SCALARS |= st.sampled_from(["", "#", "#/$defs/type", "string", "object", "(", "http://[", "\ud800", "draft-04"])
JUNK = st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=4))
SCHEMAS = st.dictionaries(WORDS, JUNK, max_size=3) | SCALARS


@settings(max_examples=250)
@given(SCHEMAS, SCHEMAS, JUNK)
def test_any_json_can_be_compared(one, other, annotations):
    old, new = Definition("t", None, None, one, other), Definition("t", None, None, other, one, annotations)
    result = diff_lists([old, msgspec.structs.replace(old, name="a")], [new, msgspec.structs.replace(new, name="b")])
    assert json.loads(json.dumps(msgspec.to_builtins(result)))["added"] == ["b"]
    if definition_digest(old) == definition_digest(new):
        assert diff_tools(old, new).severity == "cosmetic"


@given(*[st.text("ab \n.\u200b", max_size=30)] * 2)
def test_a_word_diff_spells_both_texts(old, new):
    pieces = word_diff(old, new)
    assert "".join(text for op, text in pieces if op != "insert") == old
    assert "".join(text for op, text in pieces if op != "delete") == new
