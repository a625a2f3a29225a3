"""What model providers refuse, and what they take."""

from random import Random

import pytest
from jsonschema import Draft202012Validator

from crux_local.catalog.portability.refusals import count_refusals, name_refusals, schema_refusals
from crux_local.catalog.portability.rules import DEFAULT_MODES, KEYWORD_CHECKS, OPTIONAL_MODES, SCHEMA_CHECKS, rules_for
from tests.drift.test_compatibility import CLOSED, INTEGER, NULL, STRING, array, matching, obj
from tests.support.recordings import released_tools

NODE = {"$ref": "#/$defs/node"}


def with_node(node):
    return obj(tree=NODE) | {"$defs": {"node": node}}


def nested(levels):
    schema = STRING
    for _ in range(levels):
        schema = obj(["a"], a=schema) | CLOSED
    return schema


def found(schema, modes=DEFAULT_MODES):
    return [
        (each.rule, each.path.removeprefix("inputSchema"), each.refused_by) for each in schema_refusals(schema, modes)
    ]


ALL_THREE = "OpenAI, Anthropic and Google"
REFUSED = [
    (obj(tags=array()), "array_without_items", ".tags", "OpenAI and Google"),
    (obj(rows=array(items=array())), "array_without_items", ".rows[]", "OpenAI and Google"),
    (obj(v={"anyOf": [array(), NULL]}), "array_without_items", ".v", "OpenAI and Google"),
    (obj(v={"type": ["array", "null"]}), "array_without_items", ".v", "OpenAI and Google"),
    (obj(v=array(prefixItems=[STRING])), "array_without_items", ".v", "OpenAI and Google"),
    (obj(v={"additionalProperties": array()}), "array_without_items", ".v.*", "OpenAI and Google"),
    (with_node(obj(tags=array())), "array_without_items", ".tree.tags", "OpenAI and Google"),
    (obj() | {"$defs": {"unused": array()}}, "array_without_items", ".$defs.unused", "OpenAI and Google"),
    (obj(v=array(items=[STRING])), "items_as_list", ".v", ALL_THREE),
    ({"properties": {}}, "root_not_object", "", ALL_THREE),
    (obj(a=STRING) | {"anyOf": [{"required": ["a"]}]}, "root_combination", "", "OpenAI and Anthropic"),
    (obj(a=STRING) | {"not": {"required": ["a"]}}, "root_condition", "", "OpenAI"),
    ({"type": "object"}, "root_without_properties", "", "OpenAI"),
    (obj(**{"ids[]": STRING}), "parameter_name", '["ids[]"]', "Anthropic"),
    (obj(**{"$filter": STRING}), "parameter_name", ".$filter", "Anthropic"),
    (obj(**{"a" * 65: STRING}), "parameter_name", "." + "a" * 65, "Anthropic"),
    (obj(v=INTEGER | {"enum": [1, 2]}), "enum_of_numbers", ".v", "Google"),
    (obj(v={"enum": ["a", ""]}), "empty_string_in_enum", ".v", "Google"),
    (obj(v=INTEGER | {"minimum": 0, "exclusiveMinimum": True}), "invalid_in_2020_12", ".v", "OpenAI and Anthropic"),
    (obj(["a", "a"], a=STRING), "invalid_in_2020_12", "", "OpenAI and Anthropic"),
    (obj(["a", "ghost"], a=STRING), "required_but_undeclared", "", "Google"),
    (obj(v=matching(r"^[\p{L} ]+$")), "pattern_unicode_property", ".v", "OpenAI and Google"),
    (obj(v=matching(r"^(?!\.)[a-z.]+$")), "pattern_lookaround", ".v", "OpenAI"),
    (obj(v=matching(r"^(?<year>\d{4})$")), "pattern_unreadable", ".v", "OpenAI"),
    (with_node(obj(["next"], next=NODE)), "required_loop", ".tree", "Google"),
    (with_node(obj(["all"], all=array(items=NODE, minItems=1))), "required_loop", ".tree", "Google"),
    (nested(33), "over_32_levels", ".a" * 33, "Google"),
]


@pytest.mark.parametrize(("schema", "rule", "path", "providers"), REFUSED)
def test_a_refusal_names_its_place_and_providers(schema, rule, path, providers):
    assert found(schema) == [(rule, path, providers)]


@pytest.mark.parametrize(
    "schema",
    [
        obj(v=array(items={})),
        obj(v={"anyOf": [STRING, obj(a=STRING)]}, w={"oneOf": [STRING, NULL]}, x={"type": ["string", "null"]}),
        obj(v={"type": "object"}),
        {"type": "object"} | CLOSED,
        obj(v=obj(**{"a b": STRING})),
        obj(**{"Notion-Version": STRING, "a.b": STRING}),
        obj(type=STRING, items=STRING, pattern=STRING, anyOf=STRING, required=STRING),
        obj(v=STRING | {"default": array(), "examples": [{"pattern": r"\p{L}"}]}),
        obj(v=obj(a=STRING, b=STRING) | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}),
        obj(v={"not": array()}),
        obj(v=matching(r"^\\p\{L\}[(?=)]\(?=[[a-z]--]$")),
        with_node(obj(next=NODE)),
        with_node(obj(["next"], next={"anyOf": [NODE, NULL]})),
        with_node(obj(["all"], all=array(items=NODE))),
        nested(32),
    ],
)
def test_what_providers_take_by_default_raises_no_alarm(schema):
    assert found(schema) == []


def test_strict_modes_are_kept_apart():
    schema = with_node(obj(next=NODE, size=INTEGER | {"minimum": 1}) | CLOSED)
    assert found(schema) == []
    assert {rule for rule, _, _ in found(schema, ("openai_strict",))} == {"open_object", "optional_property"}
    anthropic = {rule for rule, _, _ in found(schema, ("anthropic_strict",))}
    assert anthropic == {"open_object", "keyword_anthropic_strict", "recursion"}
    assert found(nested(10), ("openai_strict", "anthropic_strict")) == []
    assert [rule for rule, _, _ in found(nested(11), ("openai_strict",))] == ["over_10_levels"]


@pytest.mark.parametrize(
    ("name", "providers"),
    [
        ("get_user-2", set()),
        ("a" * 64, set()),
        ("a" * 65, {"openai"}),
        ("a" * 129, {"openai", "anthropic", "google"}),
        ("users.get", {"openai", "anthropic"}),
        ("users/get", {"openai", "anthropic", "google"}),
        ("get\n", {"openai", "anthropic", "google"}),
        ("1_click", {"google"}),
    ],
)
def test_names(name, providers):
    assert {mode for refusal in name_refusals(name) for mode in refusal.providers} == providers


def test_counts():
    refusers = [[each.refused_by for each in count_refusals(count)] for count in (128, 129, 513)]
    assert refusers == [[], ["OpenAI"], ["OpenAI", "Google"]]


def test_every_rule_has_a_check_and_a_source():
    rules = rules_for(DEFAULT_MODES + OPTIONAL_MODES)
    assert len({rule.id for rule in rules}) == len(rules)
    for rule in rules:
        assert rule.check in (*KEYWORD_CHECKS, *SCHEMA_CHECKS, "tool_name", "tool_count")
        assert rule.keywords or rule.check not in KEYWORD_CHECKS
        assert all(source.startswith("https://") for source in rule.refused_by.values())


def test_invalid_means_what_the_metaschema_means():
    keywords = "type required enum anyOf properties additionalProperties items exclusiveMinimum minimum minLength"
    keywords += " multipleOf description examples uniqueItems $id format not default const"
    values = [None, True, 0, 1.5, -1, "string", "#a", [], ["a"], ["a", "a"], ["string"], [{}], {}, {"a": 1}, {"a": {}}]
    metaschema = Draft202012Validator(Draft202012Validator.META_SCHEMA)
    for keyword in keywords.split():
        for value in values:
            schema = obj(v={keyword: value})
            rules = {refusal.rule for refusal in schema_refusals(schema, DEFAULT_MODES + OPTIONAL_MODES)}
            assert rules.isdisjoint({"invalid_in_2020_12", "items_as_list"}) == metaschema.is_valid(schema), schema


def test_references_that_double_or_chain_are_walked_once():
    definitions = {f"d{n}": obj(a={"$ref": f"#/$defs/d{n + 1}"}, b={"$ref": f"#/$defs/d{n + 1}"}) for n in range(1500)}
    schema = obj(v={"$ref": "#/$defs/d0"}) | {"$defs": definitions | {"d1500": array()}}
    assert sorted(rule for rule, _, _ in found(schema)) == ["array_without_items", "over_32_levels"]


def test_the_order_of_keys_changes_nothing():
    shared = dict.fromkeys("abcdef", NODE)
    for seed in range(5):
        properties = dict(Random(seed).sample(list(shared.items()), len(shared)))
        assert found(obj(**properties) | {"$defs": {"node": array()}})[0][1] == ".a"


def test_released_servers_that_work_everywhere_raise_no_alarm():
    tools = released_tools()
    assert len(tools) > 200
    for tool in tools:
        assert schema_refusals(tool["inputSchema"]) + name_refusals(tool["name"]) == [], tool["name"]
