"""The gateway makes two of the SDK's checks itself, in order to start without it. They must agree with the SDK's."""

import itertools
import json

import mcp_types as types
import pytest
from mcp.shared.inbound import InboundLadderRejection, classify_inbound_request
from pydantic import ValidationError

from crux_local.gateway.eras import convert_tool, find_definition_error
from tests.gateway.harness import RawClient

VALUES = [None, True, 1, 1.5, "dark", "required", [], ["x"], [1], {}, {"type": "object"}]


def field_names(model):
    return [field.alias for field in model.model_fields.values()]


def definitions():
    """Gives a tool with each of the SDK's fields set to each kind of value."""
    for value in VALUES:
        # The runtime has withheld a tool whose input schema is no object, before the gateway sees it.
        yield from ({name: value} for name in field_names(types.Tool) if name != "inputSchema")
        yield from ({"annotations": {name: value}} for name in field_names(types.ToolAnnotations))
        yield from ({"execution": {name: value}} for name in field_names(types.ToolExecution))
        yield from ({"icons": [{"src": "a", name: value}]} for name in field_names(types.Icon))


def sdk_accepts(tool):
    try:
        types.Tool.model_validate_json(json.dumps(convert_tool(tool, modern=False)), strict=True, by_name=False)
    except ValidationError:
        return False
    return True


def test_a_definition_is_invalid_exactly_when_the_sdk_refuses_it():
    tools = [{"name": "a", "inputSchema": {"type": "object"}} | fields for fields in definitions()]
    assert {sdk_accepts(tool) for tool in tools} == {True, False}
    assert [tool for tool in tools if sdk_accepts(tool) != (find_definition_error(tool) is None)] == []


@pytest.mark.anyio
async def test_a_request_of_the_newer_era_is_refused_as_the_sdk_refuses_it(project):
    project.server("crm")
    async with project.serving() as manager:
        client = RawClient(manager)
        versions = ["2026-07-28", "2025-11-25", "2099-01-01", 7, None]
        for version, rest in itertools.product(versions, [{}, {types.CLIENT_CAPABILITIES_META_KEY: {}}]):
            meta = {types.PROTOCOL_VERSION_META_KEY: version, **rest}
            expected = classify_inbound_request({"method": "tools/list", "params": {"_meta": meta}})
            reply = await client.request("tools/list", _meta=meta)
            if isinstance(expected, InboundLadderRejection):
                assert (reply["code"], reply.get("data")) == (expected.code, expected.data)
            else:
                assert "tools" in reply
