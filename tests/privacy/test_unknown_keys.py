"""Text is stored under keys known to be safe, or that the project keeps. Anything else leaves a shape and a digest."""

import html
import json
import re
import tomllib

import pytest

from crux_local.errors import CruxError
from crux_local.paths import local_key
from crux_local.privacy.digests import value_digest
from crux_local.privacy.safe_keys import SAFE_KEYS
from crux_local.privacy.settings import PrivacySettings
from crux_local.project.settings import load_privacy
from crux_local.runs import vocabulary
from tests.support.site import Site, crux
from tests.support.spans import Span, otlp_json

ORDINARY_TRACES = {
    "http.request.method": "GET",
    "http.route": "/orders/{id}",
    "url.path": "/orders/42",
    "http.response.status_code": 200,
    "user_agent.original": "Mozilla/5.0 (X11; Linux x86_64)",
    "db.system.name": "postgresql",
    "db.operation.name": "SELECT",
    "db.collection.name": "orders",
    "db.query.summary": "SELECT orders",
    "db.response.status_code": "23505",
    "rpc.service": "shop.v1.Orders",
    "messaging.destination.name": "orders.created",
    "gen_ai.request.model": "us.anthropic.claude-3-5-sonnet-20241022-v2:0",
    "gen_ai.response.finish_reasons": ["stop"],
    "url.template": "/oauth/token/introspect",
    "llm.finish_reason": '["stop"]',
    "gen_ai.agent.name": "Support Agent",
    "gen_ai.server.time_to_first_token": 120,
    "llm.output_messages.3.message.role": "assistant",
    "code.file.path": "/srv/shop/orders.py",
}
PERSONAL = [
    "user.email", "user.id", "enduser.id", "client.address", "session.id", "process.owner", "file.path", "host.ip",
    "mcp.resource.uri", "db.query.text", "aws.s3.key", "crux.userId", "sql", "ai.value", "tool.arg.city", "key",
]  # fmt: skip


def opened(local, attributes):
    span = Span(attributes=attributes)
    local.send(span)
    return local.run(span.trace).selected


def digests(local):
    """Returns a dict by attribute key, for the only span."""
    [line] = local.export()
    attributes = json.loads(line)["resourceSpans"][0]["scopeSpans"][0]["spans"][0]["attributes"]
    withheld = json.loads(attributes[-1]["value"]["stringValue"])["withheld"]
    return {key: digest for key, (_reason, _shape, digest) in withheld.items()}


def test_ordinary_traces_stay_useful(local):
    assert opened(local, ORDINARY_TRACES).attributes == ORDINARY_TRACES


def test_a_route_stays_in_the_name_of_its_span(local):
    routed, unrouted = Span("GET /users/invite", {"http.route": "/users/invite"}), Span("GET /users/tulip")
    local.send(routed, unrouted)
    names = [local.run(span.trace).selected.span.name for span in (routed, unrouted)]
    assert names == ["GET /users/invite", "GET /users/•••"]


def test_a_number_that_can_identify_a_person_is_withheld_and_still_found(site):
    personal = {"to": 4155550134, "paid.with": 5555555555554444.0, "cc": [4155550135], "user.id": 7, "geo.lat": 37.77}
    measures = {"retries": 3, "user.count": 7, "sentAt": 1798000000000, "heap.used_bytes": 2**32, "user": True}
    # The second span meets keys that are already known, and so takes the quick way.
    spans = [Span(attributes=measures | {"to": 1}), Span(attributes=measures | {"to": 4155550134})]
    spans.append(Span(attributes=personal | measures))
    site.send(*spans)
    for span in spans[1:]:
        assert site.api(f"/runs/{span.trace}", span=span.id)["selected"]["attributes"] == measures
    assert {run["id"] for run in site.runs(q="to=4155550134")} == {span.trace for span in spans[1:]}
    assert b"41555501" not in site.stored_bytes()


def test_what_an_sdk_says_of_its_machine_names_nobody(local):
    program = "/Users/tulip/venv/bin/python"
    resource = {
        "service.name": f"unknown_service:{program}",
        "process.executable.name": program,
        "host.name": "tulips-MacBook.local",
        "process.pid": 7,
    }
    attributes = {"gen_ai.request.model": "/home/tulip/small.gguf", "gen_ai.conversation.id": "whatsapp:+14155550134"}
    local.send(Span(attributes=attributes | {"messaging.destination.name": "415-555-0134"}, resource=resource))
    assert [text for text in (b"tulip", b"4155550134", b"555-0134") if text in local.stored_bytes()] == []


def test_personal_and_unknown_keys_keep_no_text(local):
    assert opened(local, dict.fromkeys(PERSONAL, "tulip")).attributes == {}
    assert b"tulip" not in local.stored_bytes()


@pytest.mark.parametrize(
    "key", ["http.route", "url.path", "url.full", "error.type", "http.request.method", "crux.mode"]
)
def test_a_sentence_is_not_safe_under_a_key_that_should_hold_a_word(local, key):
    assert "tulip" not in repr(opened(local, {key: "for tulip at home"}))


def test_an_address_is_not_safe_under_any_key(local):
    local.send(Span(attributes=dict.fromkeys(SAFE_KEYS.keys() - {"crux.serverId", "crux.sourceId"}, "tulip@a.example")))
    assert b"tulip" not in local.stored_bytes()


def test_every_attribute_of_our_runtime_is_accounted_for():
    """A new attribute would otherwise be withheld without anyone noticing."""
    keys = {value for value in vars(vocabulary).values() if isinstance(value, str) and value.startswith("crux.")}
    read_into_facts = {vocabulary.DIAGNOSIS, vocabulary.WARNINGS, vocabulary.AUTHORED, vocabulary.LISTING}
    not_plain_text = {
        vocabulary.ARGUMENTS_SHAPE,
        vocabulary.RESULT_SHAPE,
        vocabulary.STDERR,
        vocabulary.BY_HAND,
        vocabulary.OAUTH_LIFETIME,
        vocabulary.OAUTH_RENEWABLE,
        vocabulary.REASON_IS_AUTHORED,
        vocabulary.SHAPES_NAME_FIELDS,
    }
    assert keys - SAFE_KEYS.keys() - read_into_facts - not_plain_text == set()


def test_only_text_without_a_secret_gets_a_digest_and_it_survives_an_export(new_local):
    first, second = new_local(), new_local()
    secrets = {"password": "A-9", "input.value": "A-9", "note": "password=A-9"}
    opened(first, {"order.id": "A-9", "order.tags": ["red", 3, "sale"], **secrets})
    second.post(first.export()[0].encode())

    digest = {text: value_digest(local_key(), text) for text in ("A-9", "red", "3", "sale")}
    expected = {
        "order.id": digest["A-9"],
        "order.tags": f"{digest['red']} {digest['3']} {digest['sale']}",
    } | dict.fromkeys(secrets)
    assert digests(first) == digests(second) == expected


def test_keys_that_differ_only_in_their_data_both_leave_a_trace(local):
    assert len(opened(local, {"plan.4155550134": "a", "plan.4155550135": "b"}).withheld) == 2


def test_keep_takes_in_neither_credentials_nor_payloads_by_a_pattern(local):
    local.pipeline.privacy = PrivacySettings(keep=("order.*", "user.email", "api_key"))
    kept = {"order.id": "A-9", "order.tags": ["red"], "user.email": "ada@example.com"}
    others = dict.fromkeys(["order.password", "order.message", "orders", "api_key"], "tulip")
    span = opened(local, kept | others | {"order.link": "https://a.example/?key=tulip"})
    assert span.attributes == kept | {"order.link": "https://a.example/?key=•••"}


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("order.id", "A-9"),
        ('cart["main"][0]', "red"),
        ("größe", "XL"),
        ("plan.4155550134.name", "gold"),
        ("order.notes", "two\nlines"),
        ("http.route", "a sentence here"),
    ],
)
def test_the_item_beside_a_withheld_value_keeps_it(local, key, value):
    [withheld] = opened(local, {key: value}).withheld
    local.pipeline.privacy = PrivacySettings(keep=(withheld.keep,))
    assert opened(local, {key: value}).attributes == {key: value}


def test_the_privacy_table_applies_to_what_is_received_and_imported(tmp_path):
    (tmp_path / "crux.toml").write_text('[privacy]\nkeep = ["tenant"]\ncapture = ["errors"]\n')
    attributes = {"tenant": "acme", "exception.message": "it broke", "order.id": "A-9", "input.value": "hello"}
    received, imported = Span(attributes=attributes), Span(attributes=attributes)
    (tmp_path / "spans.json").write_bytes(otlp_json([imported]))
    assert crux("import", "spans.json", cwd=tmp_path).returncode == 0

    with Site(tmp_path) as site:
        site.send(received)
        for span in (received, imported):
            shown = site.api(f"/runs/{span.trace}")["selected"]["attributes"]
            assert shown == {"tenant": "acme", "exception.message": "it broke"}
        page = site.page(f"/runs/{received.trace}").replace("&#34;", '"')
    text = re.sub(r"<[^>]*>", "", page)
    assert 'add "order.id" to keep' in text and 'add "payloads" to capture' in text


def test_the_advice_for_several_keys_is_one_valid_setting(tmp_path):
    span = Span(attributes={'cart["main"]': "red", "größe": "XL"})
    with Site(tmp_path) as site:
        site.send(span)
        page = html.unescape(site.page(f"/runs/{span.trace}"))
    settings = "\n".join(re.findall(r">(keep = [^<]*)<", page))
    assert sorted(tomllib.loads(settings)["keep"]) == ['cart["main"]', "größe"]


def test_the_privacy_table_applies_beside_another_clients_config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "crux.toml").write_bytes(b'\xef\xbb\xbf[privacy]\r\nkeep = ["a"]  # ours\r\n')
    (tmp_path / "codex.toml").write_text("[mcp_servers]\n")
    for config in (tmp_path / ".mcp.json", tmp_path / "codex.toml"):
        assert load_privacy(config, frozenset({"errors"})) == PrivacySettings(frozenset({"errors"}), ("a",))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[privacy]\nkeeps = ["a"]', "crux.toml:2: privacy: unknown key 'keeps'"),
        ('[privacy]\nkeep = "a"', "crux.toml:2: privacy: keep: expected `array`"),
        ('[privacy]\n\ncapture = ["all"]', "crux.toml:3: privacy: cannot capture 'all'"),
        ('[privcy]\nkeep = ["a"]', "These settings go under \\[privacy\\]"),
        ('keep = ["a"]', "These settings go under \\[privacy\\]"),
        ("[[privacy]]", "one pair of brackets"),
    ],
)
def test_a_mistake_in_the_table_is_named(tmp_path, text, message):
    (tmp_path / "crux.toml").write_text(text)
    with pytest.raises(CruxError, match=message):
        load_privacy(tmp_path / "crux.toml")
