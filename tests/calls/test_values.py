"""What a call shows of its message, arguments and result, and what it advises where one is missing."""

import re

import anyio
import pytest
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans

from crux_local.errors import CruxError
from crux_local.privacy.settings import parse_capture
from crux_local.runs.arguments import RepeatableArguments, parse_object
from crux_local.runs.call_values import find_message
from crux_local.runs.spans import Origin, SpanDetail
from crux_local.runtime import mcp_source, prompt
from crux_local.runtime.validation import SchemaChecker
from crux_local.views import mcp_results
from crux_local.views.call_detail import find_call
from crux_local.views.run_detail import run_detail, shared_run
from crux_local.views.run_markdown import run_markdown
from tests.frameworks.test_captures import FRAMEWORKS, replay
from tests.support.crux_runs import CruxRun
from tests.support.mock_server import tool
from tests.support.recorded import Recorded
from tests.support.recordings import exports
from tests.support.servers import Mock
from tests.support.site import crux
from tests.support.spans import Span

BOTH = "errors,payloads"
FAILURE = {"content": [{"type": "text", "text": "division by zero"}], "isError": True}
SCHEMA = {"type": "object", "properties": {"order_id": {"type": "string"}, "page_token": {"minLength": 9}}}


def app_run(folder, arguments, capture=BOTH):
    """What an app on the runtime sends when its one call fails."""
    recorded, orders = Recorded(), Mock(folder, tools=[tool("refund", SCHEMA)], replies={"tools/call": FAILURE})
    source = mcp_source(id="orders", transport=orders.transport())

    async def run():
        async with prompt(id="app", use=[source], capture=capture, tracer_provider=recorded.provider).open() as tools:
            await tools.call("refund", arguments)

    anyio.run(run)
    return encode_spans(recorded.spans).SerializeToString()


def shown(local, capturing=""):
    return local.view(run_detail, local.runs()[0].id, capturing=parse_capture(capturing))


@pytest.mark.parametrize(
    ("app", "receiver", "advised"),
    [
        ("", "", {"CRUX_CAPTURE", "[privacy]"}),
        ("", BOTH, {"CRUX_CAPTURE"}),
        (BOTH, "", {"[privacy]"}),
        (BOTH, BOTH, set()),
    ],
)
def test_the_advice_names_the_end_that_does_not_capture(tmp_path, new_local, app, receiver, advised):
    local = new_local(receiver)
    local.post(app_run(tmp_path, {"order_id": "ORD-1"}, app), "protobuf")
    run = shown(local, receiver)
    assert set(re.findall(r"CRUX_CAPTURE|\[privacy\]", " ".join(run.values.advice))) == advised
    assert "capture" not in run.verdict.fix.lower()
    assert run.values.message.value == (None if advised else "division by zero")


def test_the_terminal_and_an_agent_get_the_values_first(tmp_path, new_local):
    local = new_local(BOTH)
    local.post(app_run(tmp_path, {"order_id": "ORD-1"}), "protobuf")
    [run] = local.runs()
    printed = crux("runs", run.id, "--db", local.path, cwd=tmp_path).stdout
    assert printed.index("division by zero") < printed.index('"order_id": "ORD-1"') < printed.index("Fix:")
    summary = local.view(mcp_results.run, run.id)
    assert (summary["untrusted_message"], summary["untrusted_arguments"]) == (
        "division by zero",
        '{"order_id":"ORD-1"}',
    )


def test_an_argument_that_breaks_the_schema_is_marked(tmp_path, new_local):
    local = new_local(BOTH)
    local.post(app_run(tmp_path, {"order_id": 7}), "protobuf")
    call = shown(local).values.call
    assert [(error.path, error.message) for error in call.argument_errors] == [
        (("order_id",), "it is not of type 'string'")
    ]
    assert (call.schema.number, call.schema.is_inferred) == (1, False)


def test_an_error_in_a_union_is_that_of_the_alternative_that_was_meant():
    alternatives = [
        {"type": "object", "properties": {"kind": {"const": kind}}, "required": [key]}
        for kind, key in (("card", "last4"), ("bank", "iban"))
    ]
    check = SchemaChecker({"properties": {"to": {"anyOf": [{"type": "null"}, *alternatives]}}})
    assert [each.path for each in check.list_argument_violations({"to": {"kind": "bank"}})] == [("to", "iban")]
    assert [each.path for each in check.list_argument_violations({"to": 5})] == [("to",)]


def test_only_what_was_stored_exactly_can_be_sent_again(tmp_path, new_local):
    exact = {"order_id": "ORD-1", "page_token": "CiAKGjBpNDd2Nmp2Zml2cXRwYjBpOXA3aW5k", "big": 2**70, "none": None}
    altered = {
        "password": "hunter22",
        "link": "https://example.com/guide#refunds",
        "_meta": {"a": 1},
        "lines": ["plain", "Bearer abc123def456"],
        "deep": {"kept": 1, "api_key": "k"},
    }
    local = new_local(BOTH)
    local.post(app_run(tmp_path, exact | altered), "protobuf")
    repeatable = RepeatableArguments.from_recorded(shown(local).values.call.arguments)
    assert repeatable.known == exact | {"deep": {"kept": 1}}
    with pytest.raises(CruxError, match=r"deep\.api_key was masked"):
        repeatable.completed({key: value for key, value in altered.items() if key != "deep"}, given_by="--args")
    with pytest.raises(CruxError, match="holds a mask"):
        repeatable.completed(altered | {"password": "•••"}, given_by="--args")
    assert repeatable.completed(altered, given_by="--args") == exact | altered


@pytest.mark.parametrize(("capture", "value"), [("", "ORD-1"), (BOTH, "long " * 4000)])
def test_of_arguments_that_were_cut_or_withheld_only_the_names_are_offered(tmp_path, new_local, capture, value):
    local = new_local(capture)
    local.post(app_run(tmp_path, {"filter": {"id": 1, "name": "a"}, "order_id": value}), "protobuf")
    repeatable = RepeatableArguments.from_recorded(shown(local).values.call.arguments)
    assert (repeatable.known, repeatable.to_type) == ({}, [("filter",), ("order_id",)])
    with pytest.raises(CruxError, match="Give filter, order_id in"):
        repeatable.completed(None, given_by="--args")
    with pytest.raises(CruxError, match="Give filter in"):
        repeatable.completed({"order_id": "ORD-2"}, given_by="--args")
    whole = {"filter": {}, "order_id": "ORD-2"}
    assert repeatable.completed(whole, given_by="--args") == whole


def test_a_value_of_none_of_a_unions_types_is_told_the_types():
    check = SchemaChecker({"properties": {"zip": {"anyOf": [{"type": "integer"}, {"type": "null"}]}}})
    assert [each.message for each in check.list_argument_violations({"zip": "007"})] == [
        "it is not of type 'integer' or 'null'"
    ]


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_frameworks_failed_call_shows_its_arguments_and_message(new_local, framework):
    local = new_local(BOTH)
    replay(local, framework, "tool-error")
    steps = [(run.id, step) for run in local.runs() for step in local.run(run.id).steps]
    run_id, failed = next(each for each in steps if each[1].phase == "call" and each[1].status == "error")
    values = local.run(run_id, failed.span).selected.values
    if framework == "google-adk":
        assert values.call.arguments.why_missing == "sender" and "did not send" in " ".join(values.advice)
    else:
        assert values.call.arguments.value == {"title": "Emma", "days": 90}
        assert "No loan that long" in values.message.value


@pytest.mark.parametrize("instrumentation", ["logfire", "traceloop", "pydantic-ai", "sdk", "fastmcp"])
def test_each_instrumentation_gives_its_arguments_or_is_known_to_have_none(new_local, instrumentation):
    local = new_local(BOTH)
    [export] = exports(f"{instrumentation}/stdio", with_server=False)
    local.post(export.body, export.encoding)
    steps = [step for run in local.runs() for step in local.run(run.id).steps]
    search = next(step for step in steps if step.phase == "call" and step.tool.endswith("find_book"))
    arguments = local.view(find_call, search.span).arguments
    if instrumentation in ("sdk", "fastmcp"):
        assert arguments.why_missing == "never"
    else:
        assert RepeatableArguments.from_recorded(arguments).known == {"title": "CANARY_argument"}


def test_crux_for_typescript_has_arguments_only_in_its_devtools_records(new_local):
    run = CruxRun()
    run.connect("crm")
    run.discover("crm", [tool("search")])
    run.call("crm", "search").artifacts.append(("tool.args", {}, {"city": "Oslo", "site": "[url]"}))
    by_otel, by_devtools = new_local(BOTH), new_local(BOTH)
    by_otel.send(*run.otel())
    by_devtools.send_records(run.records())
    assert "withDevtools" in shown(by_otel, BOTH).values.advice[0]
    assert RepeatableArguments.from_recorded(shown(by_devtools).values.call.arguments).known == {"city": "Oslo"}


@pytest.mark.parametrize(
    "text",
    ['{"a": 1, "a": 2}', '{"a": NaN}', '{"a": 1e999}', '{"a": 0.12345678901234567891}', r'{"a": "\ud800"}', "[]", ""],
)
def test_arguments_that_cannot_go_unchanged_are_refused(text):
    with pytest.raises(CruxError):
        parse_object(text)


def test_an_excerpt_has_the_spans_around_the_failure_and_all_that_it_links_to(local):
    root = Span("agent", took=9000)
    calls = [
        root.child(f"tools/call step{n}", {"mcp.method.name": "tools/call", "gen_ai.tool.name": f"step{n}"}, start=n)
        for n in range(1, 1202)
    ]
    calls[-1].status = "ERROR"
    connect = root.child("initialize", {"mcp.method.name": "initialize"}, start=0.5)
    local.send(root, connect, *calls)
    shared = local.view(shared_run, root.trace)
    keys = [span.key for span in shared.run.spans]
    assert len(keys) == 1002 and keys == [opened.span.key for opened in shared.spans]
    assert {cell.step.span for row in shared.run.phases for cell in row.phases if cell.step} <= set(keys)
    markdown = run_markdown(local.view(run_detail, root.trace, window=100, as_excerpt=True))
    assert re.findall(r"\| step(\d+) \|", markdown) == [str(n) for n in range(1102, 1202)]
    assert "101 of 1,202 steps" in markdown and markdown.count("| connect |") == 2


def test_the_tools_own_message_comes_before_that_of_the_framework_around_it():
    framework = SpanDetail(Origin("pydantic-ai"), {"exception.message": "Tool 'convert' exceeded max retries"})
    client = SpanDetail(Origin("fastmcp"), {"error.type": "tool_error"}, message="Invalid timezone")
    assert find_message([framework, client]).value == "Invalid timezone"
