"""A tool that a provider would refuse is reshaped or left out, and never fails the request."""

import json

import pytest
from jsonschema import Draft202012Validator
from jsonschema.validators import validator_for
from pydantic_ai import Agent
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from crux_local.catalog.portability.refusals import schema_refusals
from crux_local.catalog.portability.reshaping import reshape_schema
from crux_local.catalog.portability.rules import DEFAULT_MODES
from crux_local.runtime import tool_policy
from crux_local.runtime.providers import anthropic, google, openai, openai_responses
from crux_local.runtime.providers.pydantic_ai import PromptToolset
from crux_local.runtime.validation import SchemaChecker
from tests.support.mock_server import tool

pytestmark = pytest.mark.anyio

TEXT = {"type": "string"}


def having(**properties):
    return {"type": "object", "properties": properties}


EITHER = {"type": "object", "anyOf": [having(id=TEXT) | {"required": ["id"]}, having(n={}) | {"required": ["n"]}]}
BRACKETS = having(**{"filter[a]": TEXT, "filter_a": TEXT}) | {"required": ["filter[a]"]}
SCHEMAS = [
    (EITHER, [{"id": "a"}, {"n": 1}]),
    ({"oneOf": [having(kind={"const": "a"}), having(kind={"const": "b"})]}, [{"kind": "a"}, {"kind": "b"}]),
    ({"allOf": [{"$ref": "#/$defs/a"}], "$defs": {"a": having(id=TEXT) | {"required": ["id"]}}}, [{"id": "a"}]),
    (having(tags={"type": "array"}), [{"tags": [1, "a", {}]}]),
    (having(pair={"type": "array", "items": [TEXT, {"type": "integer"}]}), [{"pair": ["a", 1]}]),
    (having(level={"type": "integer", "enum": [1, 2]}, mode={"enum": ["", "a"]}), [{"level": 2, "mode": ""}]),
    (having(a={"oneOf": [TEXT | {"pattern": "^(?!x)"}, TEXT | {"pattern": "^(?=x)"}]}), [{"a": "x"}, {"a": "y"}]),
    (having(a={"anyOf": [{"minimum": 0}], "oneOf": [{"enum": [1]}, {"enum": [2]}]}), [{"a": 1}]),
    (having(n={"type": "number", "minimum": 0, "exclusiveMinimum": True}), [{"n": 0.5}]),
    (having() | {"required": ["id"], "not": {"required": ["other"]}}, [{"id": 1}]),
]


@pytest.mark.parametrize(("schema", "calls"), SCHEMAS)
def test_a_reshaped_schema_is_taken_by_every_provider_and_allows_the_same_calls(schema, calls):
    before = json.dumps(schema)
    assert schema_refusals(schema)
    shape = reshape_schema(schema, DEFAULT_MODES)
    assert shape.refusals == [] == schema_refusals(shape.schema)
    for arguments in calls:
        Draft202012Validator(shape.schema).validate(arguments)
        assert arguments.keys() <= shape.schema["properties"].keys()
    assert json.dumps(schema) == before


NUMBER = {"type": "number"}
PAIR = {"type": "array", "items": [TEXT], "additionalItems": NUMBER}
POSITIVE = {"minimum": 0, "exclusiveMinimum": True}
# Each has a schema for one parameter, the draft that is named, a value that fits, and a value that does not.
RESPELLED = {
    "tuple": (PAIR, "07", ["a", 1], [1]),
    "bound": (POSITIVE, "04", 0.5, 0),
    "empty tuple": ({"type": "array", "items": [], "additionalItems": False}, None, [], [1]),
    "tuple in a condition": ({"not": PAIR}, None, [1], ["a", 1]),
    "closed tuple": ({"type": "array", "prefixItems": [TEXT], "unevaluatedItems": False}, None, ["a"], ["a", "b"]),
    "further items": ({"type": "array", "unevaluatedItems": TEXT}, None, ["a"], [1]),
    "name under a pattern": (
        {"type": "object", "required": ["x-a"], "patternProperties": {"^x-": TEXT}, "additionalProperties": NUMBER},
        None,
        {"x-a": "a"},
        {"x-a": 1},
    ),
    "unevaluated name": (having() | {"required": ["a"], "unevaluatedProperties": TEXT}, None, {"a": "a"}, {"a": 1}),
}


@pytest.mark.parametrize("name", RESPELLED)
def test_a_respelled_schema_means_the_same(name):
    value, draft, fitting, unfitting = RESPELLED[name]
    declared = {"$schema": f"http://json-schema.org/draft-{draft}/schema#"} if draft else {}
    shape = reshape_schema(having(v=value) | declared, DEFAULT_MODES)
    assert shape.refusals == []
    validator = validator_for(shape.schema)(shape.schema)
    assert [validator.is_valid({"v": each}) for each in (fitting, unfitting)] == [True, False]


def test_a_rule_is_taken_out_only_where_that_loosens_the_schema():
    code = TEXT | {"pattern": "^(?!x)"}
    in_a_consequence = having(a=TEXT) | {"if": {"required": ["b"]}, "then": having(a=code)}
    assert reshape_schema(in_a_consequence, ("openai",)).refusals == []
    counted = having(a={"type": "array", "items": TEXT, "contains": code, "maxContains": 1})
    shared = having(a={"$ref": "#/$defs/code"}, b={"items": {"not": {"$ref": "#/$defs/code"}}})
    for schema in (counted, shared | {"$defs": {"code": code}}):
        assert [each.rule for each in reshape_schema(schema, ("openai",)).refusals] == ["pattern_lookaround"]


def test_a_rule_that_is_taken_out_is_told_to_the_model():
    shape = reshape_schema(having(level={"enum": [1, 2], "description": "How deep."}), ("google",))
    expected = 'How deep.\nMust also match this JSON Schema: {"enum": [1, 2]}'
    assert shape.schema["properties"]["level"] == {"description": expected}


@pytest.mark.parametrize(
    "schema",
    [
        having(**{"a[]": TEXT, "b": {"$ref": "#/properties/a[]"}}),
        having(a=PAIR, b={"$ref": "#/properties/a/items/0"}),
        {"type": "object", "anyOf": [having(a=TEXT), having(b={"$ref": "#/anyOf/0/properties/a"})]},
    ],
)
def test_a_reference_into_a_part_that_moves_still_leads_there(schema):
    shape = reshape_schema(schema, DEFAULT_MODES)
    assert shape.refusals == []
    assert [Draft202012Validator(shape.schema).is_valid({"b": each}) for each in ("a", 1)] == [True, False]


def test_a_schema_that_contains_itself_is_renamed_only_where_the_names_are_put_back():
    query = having(**{"$not": {"$ref": "#"}, "$eq": TEXT}) | {"additionalProperties": False}
    shape = reshape_schema(query, ("anthropic",))
    arguments = {"not": {"$eq": "a"}}
    Draft202012Validator(shape.schema).validate(arguments)
    Draft202012Validator(query).validate(shape.original_arguments(arguments))


@pytest.mark.parametrize(
    "rule",
    [
        {"dependentRequired": {"b": ["a[]"]}},
        {"if": {"required": ["b"]}, "then": {"required": ["a[]"]}},
        {"propertyNames": {"enum": ["a[]", "b"]}},
    ],
)
def test_a_rule_about_the_names_of_parameters_does_not_refuse_a_new_name(rule):
    shape = reshape_schema(having(**{"a[]": TEXT, "b": TEXT, "c[]": False}) | rule, ("anthropic",))
    validator = Draft202012Validator(shape.schema)
    assert [validator.is_valid(each) for each in ({"a": "x", "b": "x"}, {"c": "x"})] == [True, False]
    assert json.dumps(rule) in shape.schema["description"]


def test_a_schema_is_refused_if_reshaping_would_break_a_reference_or_it_is_malformed():
    referring = having(**{"a[]": TEXT, "b": {"$ref": "tool.json#/properties/a[]"}}) | {"$id": "tool.json"}
    assert reshape_schema(referring, ("anthropic",)).refusals
    assert reshape_schema({"type": "object", "anyOf": [{"properties": 1}]}, ("openai",)).refusals


async def test_only_the_provider_that_refuses_a_tool_goes_without_it(support, crm, caplog):
    endless = having(next={"$ref": "#"}) | {"required": ["next"]}
    crm.change(tools=[tool("endless", endless), tool("either", EITHER)])
    async with support().open() as tools:
        assert [each["name"] for each in google.specs(tools)[0]["function_declarations"]] == ["crm_either"]
        assert [each["function"]["name"] for each in openai.specs(tools)] == ["crm_endless", "crm_either"]
        assert "anyOf" not in openai_responses.specs(tools)[1]["parameters"]
        assert (await tools.call("crm_either", {})).is_error
    assert "crm_endless is left out for Google" in caplog.text
    assert crm.received() == []


async def test_a_renamed_parameter_reaches_policies_and_the_server_by_its_own_name(support, crm):
    crm.change(tools=[tool("search", BRACKETS)])
    seen = []
    watching = tool_policy(id="p", when=lambda call: seen.append(call.arguments), action="block")
    arguments = {"filter_a_2": "x", "filter_a": "y"}

    def model(messages, info):
        assert info.function_tools[0].parameters_json_schema["required"] == ["filter_a_2"]
        return ModelResponse([ToolCallPart("crm_search", arguments) if len(messages) == 1 else TextPart("done")])

    async with support(watching).open() as tools:
        assert anthropic.specs(tools)[0]["input_schema"]["required"] == ["filter_a_2"]
        use = {"type": "tool_use", "id": "c0", "name": "crm_search", "input": arguments}
        await anthropic.respond(tools, {"content": [use]})
    await Agent(FunctionModel(model), toolsets=[PromptToolset(support())]).run("hi")
    original = {"filter[a]": "x", "filter_a": "y"}
    assert [call["arguments"] for call in crm.received()] == [original, original]
    assert seen[0] == original


async def test_media_goes_to_each_api_that_takes_it(support):
    def returning(part):
        return {"reply": {"content": [part]}}

    audio = returning({"type": "audio", "mimeType": "audio/mpeg", "data": "AAAA"})
    pdf = returning({"type": "resource", "resource": {"uri": "a:b", "mimeType": "application/pdf", "blob": "AAAA"}})
    async with support().open() as tools:
        assert await google.respond(tools, None) == []
        (turn,) = await google.respond(tools, {"parts": [{"function_call": {"name": "crm_search", "args": audio}}]})
        call = {"type": "function_call", "call_id": "c0", "name": "crm_search", "arguments": json.dumps(pdf)}
        (item,) = await openai_responses.respond(tools, {"output": [call]})
    assert turn["parts"][1]["inline_data"]["mime_type"] == "audio/mpeg"
    assert item["output"][0]["file_data"] == "data:application/pdf;base64,AAAA"


def test_a_required_parameter_with_a_default_may_be_left_out_of_arguments_but_not_of_a_result():
    paged = having(limit={"type": "integer", "default": 10}, query=TEXT) | {"required": ["limit", "query"]}
    check = SchemaChecker(having(page=paged))
    assert check.check_arguments({"page": {"query": "a"}}) is None
    assert "'query' is a required" in check.check_arguments({"page": {}}).message
    assert check.check_arguments({"page": {"query": "a", "limit": "many"}})
    assert check.check_result({"page": {"query": "a"}})
