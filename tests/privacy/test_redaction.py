"""What reaches the database, whatever the sender did."""

import json
from random import Random

import pytest

from crux_local.errors import CruxError
from crux_local.privacy import attributes as attribute_rules
from crux_local.privacy.attributes import AttributeRedactor
from crux_local.privacy.settings import PrivacySettings, parse_capture
from tests.support.crux_runs import CruxRun, index_update, tool
from tests.support.spans import Span, crux_array, otlp_json, sdk_request, served

# Nothing in its form gives it away, so only the place where it stands can.
CANARY = "canary-tulip"
TOKEN = "ghp_" + "Zq7" * 12

NEVER_KEPT = [
    ("http.request.header.authorization", [f"Bearer {CANARY}"]), ("http.request.header.x-tenant", [CANARY]),
    ("http.response.header.set-cookie", CANARY), ("rpc.grpc.request.metadata.tenant", CANARY),
    ("crux.headers", json.dumps({"X-Tenant": CANARY})), ("process.environment_variable.HOME", CANARY),
    ("mcp.server.env", {"REGION": CANARY}), ("process.command_args", ["node", "server.js", CANARY]),
    ("process.command_line", f"node server.js {CANARY}"), ("url.full", f"https://a.example/mcp?tenant={CANARY}"),
    ("url.full", f"https://ann:{CANARY}@a.example/mcp"), ("url.full", f"https://a.example/token/{CANARY}/mcp"),
    ("url.full", f"https://a.example/mcp#{CANARY}"), ("http.url", f"https://a.example/?q={CANARY}&p={'x' * 300}"),
    ("url.query", f"tenant={CANARY}"), ("url.query", CANARY), ("http.target", f"/mcp?tenant={CANARY}"),
    ("password", CANARY), ("db.apiKey", CANARY), ("OPENAI_API_KEY", CANARY), ("refresh_tokens", CANARY),
    ("user.session_token", CANARY), ("mcp.session.id", CANARY), ("mcp.request._meta", json.dumps({"user": CANARY})),
    ("note", f"password={CANARY}"), ("note", f"Authorization: Bearer {CANARY}"), ("note", f"run --token {CANARY}"),
    ("note", f"postgres://app:{CANARY}@db/shop"), ("note", f"key {TOKEN}"), ("notes", ["fine", TOKEN]),
    (TOKEN, "as a key"), ("image", CANARY.encode()), ("images", [CANARY.encode()]),
    ("gen_ai.tool.call.arguments", json.dumps({"password": CANARY, "deep": [{"apiKey": CANARY}], TOKEN: 1})),
    ("gen_ai.tool.call.result", json.dumps({"_meta": {"user": CANARY}})),
    ("exception.message", f"GET https://a.example/mcp?tenant={CANARY} failed with {TOKEN}"),
    ("note", f"Cookie: theme=dark; sid={CANARY}"), ("note", f"Authorization: ApiKey {CANARY}"),
    ("note", f'Authorization: Digest user="ann", response="{CANARY}"'), ("note", f"curl -u ann:{CANARY} a.example"),
    ("db.url", f"ann:{CANARY}@tcp(db:3306)/shop"), ("note", f"<password>{CANARY}</password>"),
    ("note", f"'password' => '{CANARY}'"), ("note", f"token=b'{CANARY}'"), ("note", f"password=a,{CANARY}"),
    ("note", f'secret="a\\"{CANARY}"'), ("next", f"%2Fcb%3Ftoken%3D{CANARY}"), ("note", f"data:text/plain,{CANARY}"),
    ("mcp.server.command", f"node server.js {CANARY}"), ("cmd", ["node", "server.js", CANARY]),
    ("url.search", f"?tenant={CANARY}"), ("http.request.query_string", f"tenant={CANARY}"),
    ("url.full", f"https://a.example/?q=two {CANARY}"), ("note", f"see https://a.example/?q=it's{CANARY}"),
    ("http.url", f"/cb#{CANARY}"), ("url.user_info", CANARY), ("OPENAI_KEY", CANARY), ("db.pw", CANARY),
    ("http.request_header_x_tenant", CANARY), ("environment.HOME", CANARY),
]  # fmt: skip
PAYLOADS = [
    ("gen_ai.tool.call.arguments", json.dumps({"city": CANARY})), ("input.value", CANARY),
    ("traceloop.entity.output", CANARY), ("gen_ai.prompt.0.content", CANARY), ("db.statement", CANARY),
    ("llm.input_messages.0.message.content", CANARY), ("mcp.request.argument.city", CANARY),
    ("gen_ai.system_instructions", CANARY), ("mcp.resource.text", CANARY), ("response", CANARY),
    ("note", f"{CANARY} " * 30), ("note", f"two\n{CANARY}"), ("note", json.dumps([CANARY])), ("note", {"a": CANARY}),
    ("input_value", CANARY), ("tool.args_json", CANARY), ("prompt_template", CANARY), ("gen_ai.choice", CANARY),
]  # fmt: skip
ERRORS = [
    ("exception.message", CANARY), ("exception.stacktrace", CANARY), ("error.message", CANARY),
    ("otel.status_description", CANARY), ("crux.stderr", CANARY), ("error", CANARY), ("error.stack", CANARY),
    ("error.reason", CANARY), ("exception.value", CANARY), ("failure_reason", CANARY),
]  # fmt: skip
KEPT = {
    "gen_ai.usage.input_tokens": 12, "gen_ai.request.max_tokens": 512, "gen_ai.request.model": "model-a-2026-01-05",
    "crux.reason": "Changes a customer.", "error.type": "ValueError", "http.response.status_code": 401,
    "url.full": "https://a.example:8443/v1/mcp", "server.address": "a.example", "process.executable.name": "node",
    "crux.toolListFingerprint": "sha256:" + "ab12" * 16, "order.total": 12.5, "order.is_paid": True,
    "crux.tool.output.size": 40, "gen_ai.response.finish_reasons": ["stop"], "crux.isError": True,
    "process.command": "/usr/bin/node", "container.image.id": "shop:1.2@sha256:ab12",
    "deployment.environment.name": "prod",
}  # fmt: skip


def everywhere(key, value):
    """The attribute on a span, an event and a resource. It comes twice, since the second is redacted from a cache."""
    return [Span("work", {key: value}, events=[("seen", 1, {key: value})], resource={key: value}) for _ in range(2)]


def leaks(local):
    return [secret for secret in (CANARY, TOKEN) if secret.encode() in local.stored_bytes()]


def kept_of(local, attributes):
    """The keys of the attributes whose canary was stored."""
    spans = [span for key, value in attributes for span in everywhere(key, value)]
    local.send(*spans)
    shown = {span.id: repr(local.run(span.trace).selected) for span in spans}
    return [next(iter(s.attributes)) for s in spans[::2] if CANARY in shown[s.id] or TOKEN in shown[s.id]]


def keys(attributes):
    return [key for key, _ in attributes]


@pytest.mark.parametrize("capture", ["", "errors,payloads"])
def test_credentials_are_never_stored(new_local, capture):
    local = new_local(capture)
    assert kept_of(local, NEVER_KEPT) == []
    assert leaks(local) == []


def test_payloads_and_errors_are_withheld_by_default(local):
    assert kept_of(local, PAYLOADS + ERRORS) == []
    assert leaks(local) == []


@pytest.mark.parametrize(("capture", "captured"), [("payloads", PAYLOADS), ("errors", ERRORS)])
def test_each_capture_keeps_only_its_own_kind(new_local, capture, captured):
    assert kept_of(new_local(capture), PAYLOADS + ERRORS) == keys(captured)


def test_harmless_facts_are_kept_as_they_are(local):
    local.send(Span(attributes=KEPT))
    assert local.run().selected.attributes == KEPT


def test_a_word_that_was_harmless_under_one_key_is_still_withheld_under_another(local):
    first, second = Span(attributes={"flower": CANARY, "tokens": 3}), Span(attributes={"pin": CANARY, "tokens": CANARY})
    local.send(first, second)
    assert local.run(second.trace).selected.attributes == {}


def test_what_is_withheld_says_why_and_how_to_capture_it(local):
    attributes = {"input.value": json.dumps({"city": "Oslo", "days": [1, 2]}), "password": "x", "url.query": "a=1&b=2"}
    local.send(Span(attributes=attributes, status="ERROR", message="it broke"))

    opened = local.run().selected
    assert opened.attributes == {"url.query": "a=•••&b=•••"}
    assert [(each.key, each.shape, each.capture) for each in opened.withheld] == [
        ("input.value", "{city: string(4), days: array(2) of number}", "payloads"),
        ("password", None, None),
        ("status.message", "string(8)", "errors"),
    ]
    assert all(each.why for each in opened.withheld)


def test_a_captured_value_is_cut_at_its_limit(new_local):
    local = new_local("payloads")
    local.send(Span(attributes={"input.value": "word " * 100_000}))
    assert len(local.run().selected.attributes["input.value"]) == 16_385


def test_a_sender_cannot_turn_capture_on(local):
    local.send(Span(attributes={"crux.capture": "errors,payloads", "input.value": CANARY}))
    assert leaks(local) == []


def test_names_are_scrubbed_wherever_they_are_copied(local):
    request = sdk_request("tools/call", 1, 0, tool=TOKEN, process=TOKEN, attributes={"server.address": TOKEN})
    model = Span(f"GET /mcp?tenant={CANARY}", {"gen_ai.request.model": TOKEN}, events=[(TOKEN, 1, {})], scope=TOKEN)
    failed = Span(attributes={"error.type": TOKEN}, status="ERROR", message=CANARY)
    local.send(request, served(request, service=TOKEN), model, failed)
    assert (leaks(local), len(local.runs())) == ([], 3)


@pytest.mark.parametrize("name", ['find "open" orders', "set limit=high", "/users/ada/orders"])
def test_a_call_keeps_the_name_that_its_tool_has_in_the_catalog(new_local, name):
    local = new_local()
    run = CruxRun()
    run.discover("crm", [tool(name)])
    run.call("crm", name)
    local.send(*run.otel(), Span("execute_tool", {"gen_ai.tool.name": name}))
    local.send_records(run.records())
    local.send_updates(*run.updates)
    copy = new_local()
    for line in local.export():
        copy.post(line.encode())

    for each in (local, copy):
        assert list(each.tools("crm")) == [name]
        assert [step.tool for run in each.runs() for step in each.run(run.id).steps if step.tool] == [name, name]


def test_a_tool_name_is_masked_unless_an_attribute_stores_it_anyway(local):
    from_span_name = sdk_request("tools/call", 1, 0, tool=f'find "{CANARY}"')
    sentence = f'please look for all the orders that were made by "{CANARY}"'
    run = CruxRun()
    run.add("tool.call", "call", {"toolName": sentence})
    local.send(from_span_name, Span("execute_tool", {"gen_ai.tool.name": sentence}), *run.otel())
    assert (leaks(local), len(local.runs())) == ([], 3)


@pytest.mark.parametrize("settings", [PrivacySettings(), PrivacySettings(parse_capture("payloads"), ("note*",))])
def test_what_a_redactor_has_cached_never_changes_its_answer(monkeypatch, settings):
    monkeypatch.setattr(attribute_rules, "_CACHE_SIZE", 50)
    pairs = [*NEVER_KEPT, *PAYLOADS, *ERRORS, *KEPT.items(), ("user.id", 7), ("order.id", 10**9), ("note", None)]
    random = Random(1)
    used = AttributeRedactor(settings, b"key")
    for _ in range(500):
        # Values go under each other's keys too, as what is plain under one key is not safe under another.
        attributes = {key: random.choice([value, random.choice(pairs)[1]]) for key, value in random.sample(pairs, 8)}
        assert used.redact(attributes) == AttributeRedactor(settings, b"key").redact(attributes)


def test_no_path_from_crux_leaks(local):
    run = CruxRun(name=f"ask {TOKEN}")
    run.id = TOKEN
    run.connect("files", error=f"refused {CANARY}", endpoint=f"files.example/mcp?tenant={CANARY}", serverName=TOKEN)
    run.discover(TOKEN, [tool("search")])
    call = run.call(TOKEN, "search", {"promptId": TOKEN}).decide(TOKEN, "block", reason=f"saw {TOKEN}")
    call.artifacts += [(kind, {}, {"city": CANARY}) for kind in ("tool.args", "tool.result", "error.raw")]
    call.artifacts += [("error.stack", {}, CANARY)]
    run.approval("search", "request", approval=TOKEN)
    local.send(*run.otel())
    local.post(otlp_json(run.otel()))
    local.post(crux_array(run.array()))
    local.send_records(run.records())
    local.send_updates(*run.updates)
    assert (leaks(local), len(local.runs())) == ([], 1)


def test_cruxs_free_form_ids_do_not_leak(local):
    run = CruxRun()
    run.trace, run.segment, run.chat().id = f"{TOKEN}.1", f"{TOKEN}.2", TOKEN
    local.post(crux_array(run.array()))
    local.send_records([record | {"recordId": f"{TOKEN}.{n}"} for n, record in enumerate(run.records())])
    assert (leaks(local), [span.depth for span in local.run().spans]) == ([], [0, 1])


@pytest.mark.parametrize(("capture", "kind"), [("errors", "error.stack"), ("payloads", "tool.args")])
def test_a_records_preview_is_captured_by_its_kind(new_local, capture, kind):
    local, run = new_local(capture), CruxRun()
    run.chat().artifacts += [(each, {}, f"text of {each}") for each in ("error.stack", "tool.args")]
    local.send_records(run.records())
    assert [each for each in ("error.stack", "tool.args") if f"text of {each}".encode() in local.stored_bytes()] == [
        kind
    ]


def test_a_definition_is_kept_whole_but_for_its_meta(local):
    login = tool("login", "Takes a password: any will do.", password="string")
    local.send_updates(index_update("crm", [login], 0))
    listing = json.dumps({"tools": [login | {"name": "other", "_meta": {"user": CANARY}}]})
    local.send(Span("tools/list.mcp", {"traceloop.entity.output": listing}, scope="@traceloop/instrumentation-mcp"))

    assert local.server("crm").tools[0].description == login["description"]
    assert b'"password":{"type":"string"}' in local.stored_bytes()
    assert leaks(local) == []


def test_an_unknown_capture_is_refused_with_the_choices():
    assert parse_capture(" errors, payloads") == {"errors", "payloads"}
    with pytest.raises(CruxError, match="cannot capture 'secrets': choose from errors, payloads"):
        parse_capture("errors,secrets")
