import asyncio

import msgspec
import pytest

from crux_local import limits
from crux_local.catalog.definitions import Listing, list_fingerprint
from crux_local.project.config import load_config
from crux_local.project.discovery import discover
from tests.support.mock_server import tool
from tests.support.servers import Mock


def exposed(result):
    return [each.exposed_name for each in result.listing.tools if each.exposed]


def nested(depth):
    schema = {"type": "object"}
    for _ in range(depth):
        schema = {"type": "object", "properties": {"a": schema}}
    return schema


@pytest.fixture
def discover_all(tmp_path, recorded):
    def run(*entries, only=(), **options):
        (tmp_path / "crux.toml").write_text("".join(entries))
        servers = load_config(tmp_path / "crux.toml").select(only)
        return asyncio.run(discover(servers, recorded.provider, **options))

    return run


def test_the_span_holds_the_whole_list_as_sent_without_meta(discover_one, tmp_path, recorded):
    sent = [tool("find", _meta={"trace": "private-meta"}, vendorField=1), tool("wipe")]
    result = discover_one(Mock(tmp_path, tools=sent).transport(), deny=["wipe"], prefix="crm_")
    assert list(result.raw_tools) == sent
    (span,) = recorded.of("mcp.discover")
    listing = msgspec.json.decode(span.attributes["crux.mcp.listing"], type=Listing)
    assert [(each.exposed_name, each.hidden_by) for each in listing.tools] == [
        ("crm_find", None),
        ("crm_wipe", 'deny "wipe"'),
    ]
    assert listing.tools[0].definition.meta_digest and "private-meta" not in recorded.text
    assert span.attributes["crux.toolListFingerprint"] == list_fingerprint(listing.tools)
    assert span.attributes["crux.connectSpanId"] == recorded.values("mcp.connect", "crux.span.id")[0]
    assert {span.attributes["crux.run.id"] for span in recorded.spans} == {result.run_id}


BAD_SCHEMAS = {
    "$.inputSchema.type": {},
    "$.inputSchema must": None,
    '$.inputSchema.type must be "object"': {"anyOf": [{"type": "object"}]},
    "$.inputSchema.properties.n.type": {"type": "object", "properties": {"n": {"type": "int"}}},
    "$.inputSchema.properties.n.required": {"type": "object", "properties": {"n": {"required": True}}},
    "$.inputSchema.properties.n must": {"type": "object", "properties": {"n": "string"}},
    "$.inputSchema.$ref": {"type": "object", "$ref": "http://127.0.0.1:1/schema.json"},
    "$.inputSchema.allOf[0].$ref": {"type": "object", "allOf": [{"$ref": "#/$defs/gone"}]},
    f"{limits.NESTING} levels": nested(70),
}


def test_each_bad_tool_is_named_with_its_path_and_the_good_ones_stay(discover_one, tmp_path):
    recursive = {
        "type": "object",
        "properties": {"next": {"$ref": "#"}, "t": {"$ref": "#/$defs/t"}},
        "$defs": {"t": True},
    }
    bad = [{"name": f"bad{index}", "inputSchema": schema} for index, schema in enumerate(BAD_SCHEMAS.values())]
    good = [tool("good", recursive), tool("emoji", description="half \ud83d")]
    result = discover_one(Mock(tmp_path, tools=[*bad, *good]).transport())
    assert result.status == "degraded" and result.listing.complete and exposed(result) == ["good", "emoji"]
    for index, (expected, warning) in enumerate(zip(BAD_SCHEMAS, result.warnings, strict=True)):
        assert warning.cause == "invalid_schema"
        assert f"bad{index}" in warning.summary and expected in warning.summary


def test_the_newer_era_refuses_a_bad_header_annotation(discover_one, tmp_path):
    schema = {"type": "object", "properties": {"a": {"type": "string", "x-mcp-header": "not a token"}}}
    result = discover_one(Mock(tmp_path, era="modern", tools=[tool("bad", schema), tool("good")]).transport())
    assert exposed(result) == ["good"] and result.warnings[0].cause == "invalid_schema"


def test_final_names_are_checked(discover_one, tmp_path):
    tools = [tool("a" * 61), tool("admin.list"), tool("line\n"), None, tool("a" * 60), tool("skip.me")]
    result = discover_one(Mock(tmp_path, tools=tools).transport(), prefix="crm_", deny=["skip.me"])
    assert exposed(result) == ["crm_" + "a" * 60]
    assert [warning.cause for warning in result.warnings] == ["invalid_name"] * 4
    long, dotted, _, nameless = result.warnings
    assert "65 characters" in long.summary and "at most 3" in long.fix
    assert 'contains "."' in dotted.summary and "filter" in dotted.fix
    assert "no name" in nameless.summary


def page(name, cursor=None):
    return {"tools": [tool(name)], "nextCursor": cursor}


@pytest.mark.parametrize(
    ("pages", "names", "cause"),
    [
        ({"first": page("a", ""), "": page("b")}, ["a", "b"], None),
        ({"first": page("a", "x"), "x": page("a", "x")}, ["a"], "pagination_loop"),
        ({"first": page("a", ""), "": page("a", "")}, ["a"], "pagination_loop"),
        ({"first": page("a", "x"), "x": "error"}, ["a"], "server_error"),
        ({"first": page("a", "1")} | {str(n): page("a", str(n + 1)) for n in range(1, 99)}, ["a"], "pagination_loop"),
        (
            {"first": page("a", "1")} | {str(n): page("a", str(n + 1) if n < 63 else None) for n in range(1, 64)},
            ["a"],
            None,
        ),
        ({"first": {"tools": [{"name": "a"}] * (limits.LISTING_TOOLS + 1)}}, [], "message_too_large"),
        ({"first": {"tools": None}}, [], "not_mcp"),
    ],
)
def test_paging(discover_one, tmp_path, recorded, pages, names, cause):
    result = discover_one(Mock(tmp_path, pages=pages).transport())
    assert exposed(result) == names
    assert (result.diagnosis and result.diagnosis.cause) == cause
    assert result.listing.complete == (cause is None)
    assert (recorded.values("mcp.discover", "crux.toolListFingerprint") == [None]) == (cause is not None)


def test_a_server_without_tools_has_an_empty_list(discover_one, tmp_path):
    hello = {"protocolVersion": "2025-06-18", "capabilities": {"prompts": {}}}
    mock = Mock(tmp_path, replies={"initialize": hello}, errors={"tools/list": {"code": -32601, "message": ""}})
    result = discover_one(mock.transport())
    assert result.status == "ok" and result.listing == Listing(())


def test_one_name_with_two_definitions_is_withheld(discover_one, tmp_path):
    result = discover_one(Mock(tmp_path, tools=[tool("a"), tool("a", description="Other."), tool("b")]).transport())
    assert exposed(result) == ["b"] and result.warnings[0].cause == "name_collision"


def test_globs_select_on_remote_names_and_blocking_wins(discover_all, tmp_path):
    mock = Mock(tmp_path, tools=[tool(name) for name in ("get_a", "list_a", "get_secret", "Get_b", "put")])
    rules = 'prefix = "x_"\nallowed_tools = ["{get,list}_*"]\nblocked_tools = ["*secret*"]'
    some, none = discover_all(mock.toml("some", rules), mock.toml("none", "allowed_tools = []"))
    assert exposed(some) == ["x_get_a", "x_list_a"] and exposed(none) == []
    assert [each.hidden_by for each in some.listing.tools[2:4]] == ['blocked_tools "*secret*"', "not in allowed_tools"]


def test_collisions_are_found_on_final_names_and_spare_the_rest(discover_all, tmp_path, recorded):
    one, two = Mock(tmp_path, tools=[tool("b_x"), tool("y")]), Mock(tmp_path, tools=[tool("x")])
    results = discover_all(one.toml("one", 'prefix = "a_"'), two.toml("two", 'prefix = "a_b_"'), two.toml("three"))
    assert [(result.status, exposed(result)) for result in results] == [
        ("degraded", ["a_y"]),
        ("degraded", []),
        ("ok", ["x"]),
    ]
    (warning,) = results[0].warnings
    assert warning.summary == 'the servers one and two both expose "a_b_x"' and "prefix" in warning.fix
    assert sum("name_collision" in listing for listing in recorded.values("mcp.discover", "crux.mcp.listing")) == 2


def test_a_server_that_is_not_listed_now_collides_by_its_last_list(discover_all, tmp_path):
    entries = Mock(tmp_path).toml("one"), Mock(tmp_path, tools=[]).toml("two")
    assert discover_all(*entries, only=["one"], read_last_known=lambda: {"two": {"echo"}})[0].status == "degraded"
    assert discover_all(*entries, read_last_known=lambda: {"two": {"echo"}})[0].status == "ok"


def test_twenty_servers_all_run_at_once(discover_all, tmp_path):
    stages = []
    mock = Mock(tmp_path, tools=[])
    results = discover_all(*(mock.toml(f"s{n}") for n in range(20)), on_progress=lambda _, stage: stages.append(stage))
    assert stages[:20] == ["connecting"] * 20
    assert len({result.run_id for result in results if result.status == "ok"}) == 20
