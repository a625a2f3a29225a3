"""The form that calls a tool, in a real browser."""

import base64
import json
import os
import re
import subprocess
import sys

import jsonschema
import msgspec
import pytest
from playwright.sync_api import expect

from crux_local.catalog.form import form_fields
from tests.support import orders_server
from tests.support.examples import example
from tests.support.mock_server import tool
from tests.support.recordings import released_tools
from tests.support.released import npm_server
from tests.support.servers import Mock, wait_until
from tests.support.site import Site

SLOW = {"timeout": 60_000}
AGENT = """
import asyncio, sys
from crux_local.runtime import export_to_crux_local, mcp_source, prompt, stdio

async def main():
    orders = mcp_source(id="orders", transport=stdio(command=sys.executable, args=[sys.argv[1]]))
    async with prompt(id="support", use=[orders]).open() as tools:
        await tools.call("refund", {"order_id": "ORD-1", "amount": 42, "lines": [{"sku": "A-1"}]})

export_to_crux_local(sys.argv[2])
asyncio.run(main())
"""


def server_entry(name, command, *arguments):
    transport = f"{{ command = {json.dumps(command)}, args = {json.dumps(arguments)} }}"
    return f'[[mcp.servers]]\nname = "{name}"\ntransport = {transport}\n'


def test_a_failed_call_is_found_run_again_and_known_to_be_fixed(page, new_site, tmp_path):
    config = '[privacy]\ncapture = ["errors", "payloads"]\n' + server_entry(
        "orders", sys.executable, orders_server.__file__
    )
    (tmp_path / "crux.toml").write_text(config)
    site = new_site(folder=tmp_path)
    agent = [sys.executable, "-c", AGENT, orders_server.__file__, site.url]
    subprocess.run(agent, cwd=tmp_path, env=os.environ | {"CRUX_CAPTURE": "errors,payloads"}, check=True)

    page.goto(site.startup["link"])
    expect(page.locator("#capturing")).to_be_visible()
    page.goto(f"{site.url}/calls?status=error")
    page.locator("[data-rows] a.name[href^='/runs/']").click()
    expect(page.locator(".panel .failure")).to_contain_text("division by zero")
    page.get_by_role("link", name="Run again").click()
    expect(page.get_by_label("sku", exact=True)).to_have_value("A-1")

    def run_again():
        page.get_by_role("button", name="Call refund").dblclick()
        expect(page.locator("#call-confirm")).to_contain_text("Call refund on orders again?")
        page.get_by_role("button", name="Yes, call it").dblclick()

    run_again()
    expect(page.locator(".comparison h2")).to_have_text("It still fails, with the same message", **SLOW)
    (tmp_path / "repaired").touch()
    run_again()
    expect(page.locator(".comparison h2")).to_contain_text("Fixed", **SLOW)
    expect(page.locator("#call-result")).to_contain_text("Refunded 42 of ORD-1")
    assert (tmp_path / "calls.log").read_text().split() == ["ORD-1"] * 3

    page.get_by_role("link", name="Open the run").click()
    expect(page.locator(".comparison ins").first).to_have_text("Refunded 42 of ORD-1")
    page.locator(".comparison").get_by_role("link", name="support").click()
    expect(page.locator("#verdict .repeats a")).to_have_text([re.compile("ok"), re.compile("failed")])


@pytest.fixture(scope="module")
def mocked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("form")
    typed = {"type": "object", "properties": {"n": {"type": "integer"}, "s": {"type": "string"}}, "required": ["n"]}
    three = {"type": "object", "properties": {name: {"type": "integer"} for name in "abc"}, "required": list("abc")}
    crm = Mock(folder, tools=[tool("typed", typed), tool("three", three), tool("echo"), tool("update")])
    slow = Mock(folder, hang_on=["tools/call"])
    (folder / "crux.toml").write_text(crm.toml("crm", 'require_approval = ["update"]') + slow.toml("slow"))
    with Site(folder) as site:
        site.http.post("/api/discover-all").raise_for_status()
        yield site, crm, slow


def open_tool(page, site, server, name):
    page.goto(site.startup["link"])
    page.goto(f"{site.url}/catalog/{server}/tools/{name}")
    expect(page.locator("#call-fields .root")).to_be_attached()


def as_json(page, arguments):
    page.get_by_role("button", name="JSON", exact=True).click()
    page.get_by_label("Arguments as JSON").fill(arguments)


def test_a_field_is_not_marked_until_it_is_touched_or_the_form_is_sent(page, mocked):
    site, crm, _ = mocked
    open_tool(page, site, "crm", "three")
    calls_before = len(crm.received())
    errors = page.locator(".slot .argument-error")
    page.get_by_label("a", exact=True).fill("x")
    expect(errors).to_have_text(["it is not of type 'integer'"])
    page.get_by_label("a", exact=True).fill("")
    expect(errors).to_have_text(["it is required"])
    expect(page.locator("[aria-invalid]")).to_have_count(1)

    # The button must not offer to send arguments with errors that the person has not seen.
    page.get_by_role("button", name="Call three").click()
    expect(errors).to_have_text(["it is required"] * 3)
    expect(page.locator("#call-send")).to_have_text("Send anyway")
    assert len(crm.received()) == calls_before


def test_invalid_arguments_are_marked_and_sent_anyway_unchanged(page, mocked):
    site, crm, _ = mocked
    open_tool(page, site, "crm", "typed")
    page.locator("#call-send").click()
    expect(page.locator(".slot .argument-error")).to_have_text("it is required")
    page.get_by_label("n", exact=True).fill("007")
    page.get_by_label("s", exact=True).press_sequentially(" j/k ")
    expect(page.locator(".slot .argument-error")).to_have_text("it is not of type 'integer'")
    assert crm.received() == []
    page.get_by_role("button", name="Send anyway").click()
    expect(page.locator("#call-result")).to_contain_text("do not fit the input schema", **SLOW)
    assert crm.received()[-1]["arguments"] == {"n": "007", "s": " j/k "}

    # The refresh that the call causes leaves the form alone, and so does a trip through both modes.
    expect(page.locator("#calls tbody tr")).to_have_count(1)
    expect(page.get_by_label("n", exact=True)).to_have_value("007")
    odd = r'{"s": "a\r\n\u2028b", "2": [1.0, "", null, {}], "n": 12345678901234567890123, "__proto__": {"1": -0.0}}'
    as_json(page, odd)
    page.get_by_role("button", name="Form", exact=True).click()
    page.get_by_role("button", name="Call typed").click()
    wait_until(lambda: page.wait_for_timeout(20) or len(crm.received()) == 2)
    assert json.dumps(crm.received()[-1]["arguments"]) == json.dumps(json.loads(odd))


def test_markup_svg_and_links_in_a_result_stay_inert(page, mocked):
    site, _, _ = mocked
    markup = '<img src=x onerror="alert(1)"><a href="http://localhost/x">x</a>'
    svg = base64.b64encode(b'<svg xmlns="http://www.w3.org/2000/svg" onload="alert(1)"/>').decode()
    content = [
        {"type": "text", "text": markup},
        {"type": "text", "text": json.dumps({markup: [markup]})},
        {"type": "image", "mimeType": "image/svg+xml", "data": svg},
        {"type": "image", "mimeType": f"image/png{markup}", "data": svg},
        {"type": "resource_link", "name": markup, "uri": "javascript:alert(1)"},
        {"type": "resource", "resource": {"uri": markup, "mimeType": "text/html", "text": markup}},
    ]
    open_tool(page, site, "crm", "echo")
    as_json(page, json.dumps({"reply": {"content": content}}))
    page.locator("#call-send").click()
    expect(page.locator("#call-result .parts")).to_contain_text('onload="alert(1)"', **SLOW)
    expect(page.locator("#call-result .parts")).to_contain_text(markup)
    expect(page.locator("#call-result .parts :is(a, img, svg, script, iframe)")).to_have_count(0)


def test_a_call_shows_progress_and_can_be_cancelled(page, mocked):
    site, _, slow = mocked
    open_tool(page, site, "slow", "echo")
    page.locator("#call-send").click()
    expect(page.locator("#call-progress")).to_contain_text("1 of 2", **SLOW)
    page.get_by_role("button", name="Cancel").click()
    expect(page.locator("#call-result")).to_contain_text("cancelled", **SLOW)
    assert slow.received("notifications/cancelled") and not slow.survivors


@pytest.mark.parametrize(("answer", "outcome", "made"), [("Deny", "denied", 0), ("Approve", "ok", 1)])
def test_the_page_asks_for_approval(page, mocked, answer, outcome, made):
    site, crm, _ = mocked
    open_tool(page, site, "crm", "update")
    page.get_by_label("text", exact=True).fill(answer)
    page.locator("#call-send").click()
    expect(page.locator("#call-approval pre")).to_contain_text(answer, **SLOW)
    page.get_by_role("button", name=answer).click()
    expect(page.locator("#call-result .state").first).to_have_text(outcome, **SLOW)
    assert [each["arguments"] for each in crm.received()].count({"text": answer}) == made


# Enters a value with the controls that a person has, never by typing JSON.
ENTER = """async ([fields, wanted]) => {
  const { Slot } = await import("/static/call_fields.js");
  const { parse } = await import("/static/json_text.js");
  function set(control, change) {
    Object.assign(control, change).dispatchEvent(new Event("input", { bubbles: true }));
  }
  function enter(slot, value) {
    // The menu entry to choose is the one that the form would show for this value.
    const suited = new Slot(fields, slot.field, parse(JSON.stringify(value)), { name: "", isRoot: slot === root });
    if (suited.variant.type === "json") throw new Error(`no control holds ${JSON.stringify(value)}`);
    set(slot.menu, { selectedIndex: suited.variants.indexOf(suited.variant) });
    if (slot.variant.type === "choice") {
      set(slot.editor.element, { selectedIndex: suited.editor.element.selectedIndex });
    } else if (slot.variant.type === "array") {
      for (const [index, item] of value.entries()) {
        slot.editor.element.lastChild.click();
        enter(slot.find([index])[0], item);
      }
    } else if (slot.variant.type === "object") {
      for (const [key, member] of Object.entries(value)) enter(slot.find([key])[0], member);
    } else if (value !== null && value !== "") {
      set(slot.editor.element, { value: String(value) });
    }
  }
  const root = new Slot(fields, fields[0], parse("{}"), { name: "arguments", isRoot: true });
  Object.assign(document.createElement("div"), { id: "call-fields" }).append(root.element);
  enter(root, wanted);
  return root.text();
}"""


def entered(page, schema, wanted):
    return json.loads(page.evaluate(ENTER, [msgspec.to_builtins(form_fields(schema)), wanted]))


def test_the_form_reaches_unions_and_a_schema_that_contains_itself(page, demo):
    node = {
        "type": "object",
        "required": ["next"],
        "properties": {
            "next": {"anyOf": [{"$ref": "#"}, {"type": "null"}]},
            "size": {"type": ["integer", "string"]},
            "to": {
                "properties": {"note": {"type": "string"}},
                "oneOf": [
                    {"properties": {"kind": {"const": kind}, key: {"type": "string"}}, "required": ["kind"]}
                    for kind, key in (("card", "last4"), ("bank", "iban"))
                ],
            },
        },
    }
    wanted = {"next": {"next": {"next": None, "size": "3"}, "size": 3}, "to": {"kind": "bank", "iban": "", "note": "n"}}
    page.goto(demo.url)
    assert entered(page, node, wanted) == wanted


def test_the_form_reaches_valid_arguments_for_every_released_tool(page, demo):
    schemas = {json.dumps(each["inputSchema"]): each["inputSchema"] for each in released_tools()}
    assert len(schemas) > 100
    page.goto(demo.url)
    for schema in schemas.values():
        wanted = example(schema | {"type": "object"}, schema)
        jsonschema.Draft7Validator(schema).validate(wanted)
        assert entered(page, schema, wanted) == wanted


def test_the_form_calls_every_plain_tool_of_server_everything(page, new_site, tmp_path):
    (tmp_path / "crux.toml").write_text(server_entry("everything", *npm_server("everything")))
    site = new_site(folder=tmp_path)
    site.http.post("/api/discover-all").raise_for_status()
    typed = {
        "echo": {"message": "hello"},
        "get-sum": {"a": "1", "b": "2.5"},
        "trigger-long-running-operation": {"duration": "0.1"},
        # Its default is an address on the internet.
        "gzip-file-as-resource": {"data": "data:text/plain,hello"},
    }
    # This one runs only as a task, which is no plain call.
    names = [
        each["name"] for each in site.api("/catalog/everything")["tools"] if each["name"] != "simulate-research-query"
    ]
    assert len(names) >= 12
    for name in names:
        open_tool(page, site, "everything", name)
        for label, value in typed.get(name, {}).items():
            page.get_by_label(label, exact=True).fill(value)
        for choice in page.locator(".slot:not(.root):has(> .head > .muted) > .body > select").all():
            choice.select_option(index=1)
        page.locator("#call-send").click()
        expect(page.locator("#call-result .state").first).to_have_text("ok", **SLOW)
        if name == "get-tiny-image":
            page.wait_for_function("() => document.querySelector('#call-result img').naturalWidth > 0")
