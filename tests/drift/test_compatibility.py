"""The compatibility of schema pairs. Every witness is checked with a plain `jsonschema` validator."""

import pytest
from jsonschema import Draft202012Validator
from jsonschema.validators import validator_for

from crux_local.catalog.definitions import Definition
from crux_local.catalog.diff.tools import diff_tools
from tests.drift.generated import DRAFTS

STRING, INTEGER, NUMBER, NULL = ({"type": name} for name in ("string", "integer", "number", "null"))
CLOSED = {"additionalProperties": False}


def obj(required=(), /, **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def array(**keywords):
    return {"type": "array", **keywords}


def matching(pattern, **keywords):
    return {"type": "string", "pattern": pattern, **keywords}


def tagged(tag, **properties):
    return obj(["kind"], kind={"const": tag}, **properties)


def diff(old, new):
    return diff_tools(Definition("t", input_schema=old), Definition("t", input_schema=new))


def compatibility(old, new):
    result = diff(old, new)
    if result.input == "breaking":
        accepts = [validator_for(each, Draft202012Validator)(each).is_valid(result.witness) for each in (old, new)]
        assert accepts == [True, False]
    else:
        assert result.witness is None
    assert (result.severity == "breaking") == (result.input == "breaking")
    return result.input


# Each is a wider schema, then a narrower one.
NARROWINGS = {
    "number to integer": (NUMBER, INTEGER),
    "type list": ({"type": ["string", "null"]}, STRING),
    "enum value": ({"enum": ["a", "b", 1]}, {"enum": ["a", 1]}),
    "true is not 1": ({"enum": [1, True]}, {"const": 1}),
    "object constant": ({"enum": [{"a": [1]}, {"a": [2]}]}, {"const": {"a": [1]}}),
    "new enum": (STRING, {"enum": ["x", "xx", "x0", ""]}),
    "exclusive bound": (NUMBER | {"minimum": 0}, NUMBER | {"exclusiveMinimum": 0}),
    "tiny gap": (NUMBER | {"minimum": 0.001, "maximum": 0.0011}, NUMBER | {"minimum": 0.001, "maximum": 0.00105}),
    "huge bound": (NUMBER, NUMBER | {"maximum": 1e308}),
    "multiple": (INTEGER | {"multipleOf": 2}, INTEGER | {"multipleOf": 6}),
    "decimal multiple": (NUMBER | {"multipleOf": 0.01}, NUMBER | {"multipleOf": 0.1}),
    "range to enum": (INTEGER | {"minimum": 1, "maximum": 4}, {"enum": [1, 2, 4]}),
    "long string": (STRING, STRING | {"maxLength": 100_000}),
    "length under a pattern": (matching("^[a-z]+$"), matching("^[a-z]+$", maxLength=2000)),
    "character class": (matching("^[a-z0-9_]+$"), matching("^[a-z0-9]+$")),
    "repeat count": (matching(r"^\w{1,255}$"), matching(r"^\w{1,254}$")),
    "anchor": (matching("ab"), matching("^ab")),
    "alternative": (matching("^(get|put|post)$"), {"enum": ["get", "post"]}),
    "lookahead": (matching(r"^(?=.*\d).{8,}$"), matching(r"^(?=.*\d)(?=.*[A-Z])(?!.*\s).{8,}$")),
    "backreference": (STRING, matching(r"^(.)\1$")),
    "one line": (STRING, matching(r"^[^\r\n]*$")),
    "dot": (STRING, matching("^.*$")),
    "unicode class": (STRING, matching(r"^[^\u00e9]*$")),
    "items": (array(items=NUMBER), array(items=INTEGER)),
    "long array": (array(items=STRING), array(items=STRING, maxItems=5000)),
    "unique": (array(items=obj(["a"], a=STRING)), array(items=obj(["a"], a=STRING), uniqueItems=True)),
    "many unique": (array(items=STRING, uniqueItems=True), array(items=STRING, uniqueItems=True, maxItems=100)),
    "tuple": (array(prefixItems=[STRING, NUMBER]), array(prefixItems=[STRING, INTEGER])),
    "closed tuple": (array(prefixItems=[STRING]), array(prefixItems=[STRING], items=False)),
    "contains": (array(contains=STRING), array(contains=STRING, minContains=2)),
    "max contains": (array(contains=STRING, maxContains=3), array(contains=STRING, maxContains=2)),
    "required": (obj(a=STRING), obj(["a"], a=STRING)),
    "map values": ({"additionalProperties": NUMBER}, {"additionalProperties": INTEGER}),
    "free-form closed": ({"type": "object"}, obj(a=STRING) | CLOSED),
    "pattern properties": ({"patternProperties": {"^x-": {}}}, {"patternProperties": {"^x-": STRING}}),
    "property names": ({"propertyNames": {"maxLength": 9}}, {"propertyNames": {"maxLength": 8}}),
    "property count": (obj(a=STRING, b=STRING), obj(a=STRING, b=STRING) | {"maxProperties": 1}),
    "dependent required": (obj(a=NULL, b=NULL), obj(a=NULL, b=NULL) | {"dependentRequired": {"a": ["b"]}}),
    "dependent schema": (obj(a=NULL, b=NUMBER), obj(a=NULL, b=NUMBER) | {"dependentSchemas": {"a": obj(b=INTEGER)}}),
    "not": (STRING, STRING | {"not": {"const": "root"}}),
    "if": (obj(a=STRING, b=NULL), obj(a=STRING, b=NULL) | {"if": obj(["a"], a={"const": "z"}), "then": obj(["b"])}),
    "anyOf to oneOf": tuple({key: [obj(["a"], a=NULL), obj(["b"], b=NULL)]} for key in ("anyOf", "oneOf")),
    "overlapping oneOf": ({"oneOf": [NUMBER]}, {"oneOf": [NUMBER, INTEGER]}),
    "branch": ({"oneOf": [tagged(n) for n in range(40)]}, {"oneOf": [tagged(n) for n in range(39)]}),
    "unevaluated": ({"allOf": [obj(a=NULL), obj(b={})]}, {"allOf": [obj(a=NULL)], "unevaluatedProperties": False}),
    "boolean": (True, False),
}


@pytest.mark.parametrize("name", NARROWINGS)
def test_narrowing_breaks_and_widening_does_not(name):
    wide, narrow = (obj(v=each) for each in NARROWINGS[name])
    assert (compatibility(wide, narrow), compatibility(narrow, wide)) == ("breaking", "compatible")


RESPELLINGS = {
    "nullable": ({"type": ["string", "null"], "minLength": 1}, {"anyOf": [NULL, STRING | {"minLength": 1}]}),
    "nullable object": (obj(a=STRING) | {"type": ["object", "null"]}, {"oneOf": [obj(a=STRING), NULL]}),
    "const": ({"const": 1}, {"enum": [1.0], "type": "number"}),
    "boolean": ({"type": "boolean"}, {"enum": [False, True]}),
    "integer bound": (INTEGER | {"exclusiveMinimum": 0}, INTEGER | {"minimum": 1}),
    "split range": (INTEGER, {"anyOf": [INTEGER | {"maximum": 0}, INTEGER | {"minimum": 1}]}),
    "allOf": (obj(["a"], a=STRING, b=NULL), {"allOf": [obj(b=NULL), obj(["a"], a=STRING)]}),
    "pattern": (matching("^[ab]{1,2}$"), matching("^(a|b)(?:b|a)?$")),
    "implied count": tuple(array(items={"enum": [1, 2]}, uniqueItems=True) | more for more in ({}, {"maxItems": 2})),
    "order": (obj("ab", a={"enum": [1, 2]}, b=NULL), obj("ba", b=NULL, a={"enum": [2, 1]})),
    "branch order": tuple({"anyOf": [tagged(n, a=STRING) for n in order]} for order in ("abc", "cab")),
    "anything": (True, {}),
}


@pytest.mark.parametrize("name", RESPELLINGS)
def test_another_spelling_is_cosmetic(name):
    one, other = (obj(v=each) for each in RESPELLINGS[name])
    for result in (diff(one, other), diff(other, one)):
        assert result.input == "cosmetic"
        # A provider can refuse one spelling and take another.
        assert {change.severity for change in result.changes if change.kind != "not_portable"} <= {"cosmetic"}


@pytest.mark.parametrize("declared", [True, False])
@pytest.mark.parametrize(
    ("draft", "older", "newer"),
    [
        (4, {"minimum": 0, "exclusiveMinimum": True}, {"exclusiveMinimum": 0}),
        (7, array(items=[STRING], additionalItems=False), array(prefixItems=[STRING], items=False)),
        (7, {"dependencies": {"a": ["b"]}}, {"dependentRequired": {"a": ["b"]}}),
    ],
)
def test_each_draft_is_read_by_its_own_rules(draft, older, newer, declared):
    old = obj(v=older) | ({"$schema": DRAFTS[draft]} if declared else {})
    assert diff(old, obj(v=newer)).severity == "cosmetic"
    assert diff(obj(v={}), old).input == "breaking"


def test_a_keyword_that_the_draft_ignores_is_still_risky():
    old = obj(v={"$ref": "#/definitions/s"}) | {"definitions": {"s": STRING}, "$schema": DRAFTS[7]}
    new = old | obj(v={"$ref": "#/definitions/s", "maxLength": 3})
    assert (diff(old, new).input, diff(old, new).severity) == ("cosmetic", "risky")
    assert compatibility(new, new | {"$schema": DRAFTS[2020]}) == "breaking"


@pytest.mark.parametrize(
    ("draft", "wide", "narrow"),
    [
        (7, {"$ref": "#/definitions/any", "enum": ["a", "b"]}, {"$ref": "#/definitions/any", "enum": ["a"]}),
        (7, {"$ref": "#/definitions/any"}, {"$ref": "#/definitions/any", "required": ["a"]}),
        (7, obj(a=NUMBER) | {"$ref": "#/definitions/any"}, obj(a=INTEGER) | {"$ref": "#/definitions/any"}),
        (7, array(prefixItems=[NUMBER], items=NULL), array(prefixItems=[INTEGER], items=NULL)),
        (4, {"enum": ["a", "b"]}, {"enum": ["a", "b"], "const": "a"}),
    ],
)
def test_whatever_is_narrowed_by_a_keyword_that_the_draft_ignores_is_risky(draft, wide, narrow):
    old, new = (obj(v=each) | {"definitions": {"any": {}}, "$schema": DRAFTS[draft]} for each in (wide, narrow))
    assert (diff(old, new).input, diff(old, new).severity) == ("cosmetic", "risky")
    assert diff(new, old).severity == "cosmetic"


def test_a_witness_respects_the_keywords_that_an_inferred_draft_ignores():
    code = {"$ref": "#/$defs/text", "minLength": 3}
    rest = {"$defs": {"text": STRING}, "dependencies": {"n": ["code"]}}
    assert compatibility(*(obj(["code"], code=code, n=each) | rest for each in (NUMBER, INTEGER))) == "breaking"


@pytest.mark.parametrize("pattern", [r"^[\w.]+@[a-z]+\.[a-z]{2,}$", r"^\d\d:\d\d(\.\d+)?Z$", "^([a-z]{4})*$", ""])
@pytest.mark.parametrize("most", [10_000, 2**20])
def test_a_generous_length_limit_has_a_witness_too(pattern, most):
    assert compatibility(obj(v=matching(pattern)), obj(v=matching(pattern, maxLength=most))) == "breaking"


def test_a_witness_is_text_that_can_be_sent():
    assert diff(obj(v=STRING), obj(v=matching(r"^[\u0000-\ud7ff]*$"))).witness["v"].encode()


def test_unicode_properties_are_understood():
    letters, names, others = (obj(v=matching(each)) for each in (r"^\p{L}+$", r"^[\p{L}\p{N} ]+$", r"^\P{L}+$"))
    assert [diff(*pair).input for pair in ((letters, names), (names, letters))] == ["compatible", "breaking"]
    assert diff(obj(v=matching("^[0-9]+$")), others).input == "compatible"
    assert diff(obj(v=matching(r"^\p{Extended_Pictographic}$")), obj(v=INTEGER)).witness == {"v": "©"}


def test_callers_send_only_what_was_declared():
    assert compatibility(obj(a=STRING), obj(a=STRING, b=INTEGER) | CLOSED) == "compatible"
    assert compatibility(obj(), obj(a=STRING) | CLOSED) == "compatible"
    assert compatibility(obj(a=STRING, b=STRING), obj(a=STRING) | CLOSED) == "breaking"
    union = [tagged("a", x=STRING), tagged("b", y=STRING)]
    assert compatibility(obj(v={"anyOf": union}), obj(v={"anyOf": [each | CLOSED for each in union]})) == "compatible"


def test_many_conditions_are_not_multiplied_out():
    names = [f"p{n}" for n in range(30)]
    old = obj(**dict.fromkeys(names, STRING)) | {"dependentRequired": {name: ["p0"] for name in names}}
    assert compatibility(old, old | obj(extra=STRING, **old["properties"])) == "compatible"
    assert compatibility(old, old | {"required": ["p3"]}) == "breaking"


def tree(leaf, name="node", holder="$defs"):
    reference = {"$ref": f"#/{holder}/{name}"}
    return obj(root=reference) | {holder: {name: obj(["value"], value=leaf, children=array(items=reference))}}


def test_recursive_definitions():
    assert compatibility(tree(NUMBER), tree(INTEGER)) == "breaking"
    assert compatibility(tree(INTEGER), tree(NUMBER)) == "compatible"
    assert diff(tree(NUMBER), tree(NUMBER, "a b", "definitions")).severity == "cosmetic"
    # Only the third level down is narrowed.
    unrolled = tree(NUMBER) | obj(root=obj(children=array(items=obj(children=array(items=obj(value=INTEGER))))))
    assert compatibility(tree(NUMBER), unrolled) == "breaking"
    assert compatibility(obj(next={"$ref": "#"}, v=NUMBER), obj(next={"$ref": "#"}, v=INTEGER)) == "breaking"


@pytest.mark.parametrize(
    ("reference", "identity"),
    [("#/$defs/a~1b", {}), ("#here", {"$anchor": "here"}), ("inner.json", {"$id": "inner.json"})],
)
def test_every_kind_of_local_reference(reference, identity):
    old, new = (
        obj(v={"$ref": reference}) | {"$id": "https://example.com/t", "$defs": {"a/b": each | identity}}
        for each in (NUMBER, INTEGER)
    )
    assert (compatibility(old, new), compatibility(new, old)) == ("breaking", "compatible")


def test_deep_and_wide_schemas():
    old, new = NUMBER, INTEGER
    for _ in range(40):
        old, new = obj(["a"], a=old), obj(["a"], a=new)
    assert (compatibility(old, new), compatibility(new, old)) == ("breaking", "compatible")
    old, new = (obj(**{f"p{n}": each for n in range(150)}) for each in (NUMBER, INTEGER))
    assert (compatibility(old, new), compatibility(new, old)) == ("breaking", "compatible")


@pytest.mark.parametrize("invalid", [{"type": "text"}, {"minimum": "1"}, {"required": True}, 7, {"$ref": "#/no"}])
def test_an_invalid_schema_is_unknown_and_spoils_nothing_else(invalid):
    assert compatibility(obj(v={}), obj(v=invalid)) == "unknown"
    assert compatibility(obj(), obj(v=invalid)) == "unknown"
    assert diff(obj(v=invalid, w=NUMBER), obj(v=invalid, w=INTEGER)).input == "breaking"
    assert compatibility(obj(v=invalid, w=INTEGER), obj(v=invalid, w=NUMBER)) == "compatible"


def test_a_remote_reference_is_never_fetched(monkeypatch):
    fetched = []
    monkeypatch.setattr("urllib.request.urlopen", fetched.append)
    old, new = (obj(["v"], v={"$ref": f"https://schemas.invalid/{n}"}) for n in "12")
    assert (compatibility(old, new), fetched) == ("unknown", [])


DOUBLING = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(50)} | {"d50": STRING}
HOSTILE = {
    "backtracking": (obj(v={"const": "a" * 80 + "!"}), obj(v=matching(r"^(a|aa|a?)+\1$"))),
    "backtracking name": (obj(**{"a" * 80 + "!": {}}), {"patternProperties": {r"^(a|aa|a?)+\1$": False}}),
    "unrolling": (obj(v=STRING), obj(v=matching("^((a{1000}){1000}){1000}$"))),
    "subset explosion": (obj(v=matching("^[ab]*a[ab]{40}$")), obj(v=matching("^[ab]*a[ab]{39}[ab]$"))),
    "many properties": (obj(v=matching(r"^\p{L}{9000}$")), obj(v=matching(r"\P{L}" * 1500))),
    "reference loop": (obj(v=STRING), obj(v={"$ref": "#/properties/v"})),
    "doubling references": (obj(v={}), obj(v={"$ref": "#/$defs/d0"}) | {"$defs": DOUBLING}),
    "huge witness": (obj(v=array(minItems=10**5, items=array(minItems=10**5))), obj(v=NULL)),
    "huge length": (obj(v=STRING), obj(v=STRING | {"maxLength": 10**15})),
}


@pytest.mark.parametrize("keyword", ["allOf", "anyOf"])
def test_a_break_behind_doubling_references_is_proven(keyword):
    links = {f"d{n}": {keyword: [{"$ref": f"#/$defs/d{n + 1}"}, {"$ref": f"#/$defs/d{n + 1}"}]} for n in range(40)}
    old, new = (obj(v={"$ref": "#/$defs/d0"}) | {"$defs": links | {"d40": end}} for end in (STRING, INTEGER))
    assert diff(old, new).witness == {"v": "x"}


@pytest.mark.parametrize("name", HOSTILE)
def test_a_hostile_schema_ends_without_a_false_all_clear(name):
    assert diff(*HOSTILE[name]).input in ("unknown", "breaking")
