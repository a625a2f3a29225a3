import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support.crux_runs import CruxRun, tool
from tests.support.hostile import hostile_runs
from tests.support.servers import Mock
from tests.support.spans import Span

expect.set_options(timeout=20_000)

CLIENT = """
import asyncio, sys
from mcp import Client, StdioServerParameters
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

provider = TracerProvider()
provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
trace.set_tracer_provider(provider)

async def main():
    async with Client(StdioServerParameters(command=sys.executable, args=[sys.argv[1]])) as client:
        await client.list_tools()
        await client.call_tool("search_customer", {"query": "ada"})
        await client.call_tool("update_customer", {"customer_id": "nobody", "plan": "pro"})

with trace.get_tracer("app").start_as_current_span("help a customer"):
    asyncio.run(main())
"""
SERVER = """
import runpy, sys
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor

provider = TracerProvider(resource=Resource({{"service.name": "crm-svc"}}))
provider.add_span_processor(SimpleSpanProcessor(OTLPSpanExporter("{url}/v1/traces")))
trace.set_tracer_provider(provider)
runpy.run_path({path!r}, run_name="__main__")
"""


def test_a_real_client_s_run_appears_with_its_failed_call(page, site, tmp_path):
    page.goto(site.url)
    expect(page.get_by_role("heading", level=1)).to_have_text("Waiting for the first run")
    server = tmp_path / "server.py"
    server.write_text(SERVER.format(url=site.url, path=str(Path(__file__).parents[2] / "examples/crm_server.py")))
    environment = os.environ | {"OTEL_EXPORTER_OTLP_ENDPOINT": site.url}
    subprocess.run([sys.executable, "-c", CLIENT, server], env=environment, check=True, capture_output=True)

    page.get_by_role("link", name="help a customer").click()
    expect(page.locator("#verdict h2")).to_contain_text("update_customer failed")
    phases = page.locator("#phases tbody td")
    expect(phases).to_have_text(
        [re.compile("ok: "), re.compile("ok: "), "–", "–", "failed: 1 of 2 failed", "not reported"]
    )
    expect(page.locator("#spans [aria-current]")).to_contain_text("update_customer")


def test_new_runs_move_neither_scroll_nor_focus_nor_selection(page, site):
    site.send(*(Span(f"run {n}", start=n) for n in range(40)))
    page.goto(site.url)
    link = page.get_by_role("link", name="run 5", exact=True)
    link.focus()
    link.evaluate("link => getSelection().selectAllChildren(link)")
    assert page.evaluate("scrollY") > 0
    place = link.bounding_box()
    site.send(Span("newcomer", start=100))
    expect(page.get_by_role("link", name="newcomer")).to_be_attached()
    expect(link).to_be_focused()
    assert abs(link.bounding_box()["y"] - place["y"]) <= 1
    assert page.evaluate("getSelection().toString()") == "run 5"


def test_filtering_as_one_types_gives_an_address_to_share(page, site):
    site.send(Span("alpha one"), Span("beta", status="ERROR"))
    page.goto(site.url)
    page.keyboard.press("/")
    page.keyboard.type("alpha ")
    names = page.locator("#runs .name")
    expect(names).to_have_text(["alpha one"])
    site.send(Span("alpha two", start=50), Span("gamma", start=60))
    expect(names).to_have_text(["alpha two", "alpha one"])
    page.keyboard.type("two")
    expect(names).to_have_text(["alpha two"])
    assert "q=alpha+two" in page.url
    page.get_by_label("Search").fill("")
    page.get_by_label("Status").select_option("error")
    expect(names).to_have_text(["beta"])
    page.reload()
    expect(names).to_have_text(["beta"])


def test_spans_are_chosen_by_pointer_and_keys_and_back_leaves_the_run(page, demo):
    page.goto(demo.url)
    page.locator("#runs .name").first.click()
    panel = page.get_by_role("region", name="Selected span")
    expect(panel).to_contain_text("HTTP status")
    page.locator("#phases").get_by_role("link", name="2 tools").click()
    expect(panel.get_by_role("heading", level=2)).to_have_text("crux.mcp.discover")
    page.keyboard.press("j")
    expect(panel.get_by_role("heading", level=2)).to_have_text("crux.mcp.cleanup")
    assert "?span=" in page.url
    page.get_by_role("button", name="Copy as Markdown").click()
    expect(page.locator("[data-copied]")).to_be_visible()
    assert "**tickets could not connect" in page.evaluate("navigator.clipboard.readText()")
    page.go_back()
    expect(page.get_by_role("heading", level=1)).to_have_text("Runs")


def test_a_late_span_leaves_what_is_open_open(page, site):
    root = Span("root")
    site.send(root)
    page.goto(f"{site.url}/runs/{root.trace}")
    page.get_by_text("Identity and resource").click()
    site.send(root.child("late"))
    expect(page.locator("#spans li")).to_have_count(2)
    expect(page.get_by_text(root.id)).to_be_visible()
    site.stop()
    expect(page.get_by_text("Not connected")).to_be_visible()


def test_the_failure_of_a_long_run_is_in_view(page, site):
    root = Span("root", took=900)
    site.send(root, *(root.child(f"step {n}", start=n, status="ERROR" if n == 740 else "UNSET") for n in range(800)))
    page.goto(f"{site.url}/runs/{root.trace}")
    expect(page.locator("#spans").get_by_text("step 740")).to_be_in_viewport()
    expect(page.locator("#verdict")).to_be_in_viewport()
    page.get_by_role("link", name="Later").click()
    expect(page.locator("#spans").get_by_text("step 749")).to_be_in_viewport()


@pytest.mark.parametrize("length", [25, 50])
def test_a_failure_in_the_last_row_is_in_view(page, site, length):
    root = Span("root", took=900)
    last = root.child("the last", start=800, status="ERROR")
    site.send(root, *(root.child(f"step {n}", start=n) for n in range(length)), last)
    page.goto(f"{site.url}/runs/{root.trace}")
    expect(page.locator("#spans").get_by_text("the last")).to_be_in_viewport()
    expect(page.locator("#verdict")).to_be_in_viewport()


def test_a_link_to_a_call_shows_it_though_many_servers_come_first(page, site):
    run = CruxRun()
    for n in range(25):
        run.discover(f"server-{n}", [tool("search")])
    run.call("server-24", "search")
    site.send_run(run)
    panel_heading = page.locator(".panel h2")
    page.goto(f"{site.url}/calls")
    page.locator("[data-rows] a.name[href^='/runs/']").click()
    expect(panel_heading).to_be_in_viewport()
    expect(page.locator("#spans [aria-current]")).to_be_in_viewport()

    page.goto(f"{site.url}/runs/{run.id}")
    expect(page.locator("#verdict")).to_be_in_viewport()
    page.locator("#phases td a").first.click()
    expect(panel_heading).to_have_text("crux.mcp.connect")
    expect(panel_heading).to_be_in_viewport()


def test_drift_is_compared_and_accepted(page, new_site):
    page.goto(f"{new_site('--demo').url}/drift")
    changes = page.locator("article")
    before = changes.count()
    changes.last.get_by_role("button", name="Accept").click()
    expect(page.locator("article:not(.done)")).to_have_count(before - 1)
    expect(page.locator(".top .count")).to_contain_text(str(before - 1))
    search_docs = changes.locator(".tool-change").filter(has=page.get_by_role("link", name="search_docs"))
    search_docs.get_by_role("link", name="Side by side").first.click()
    expect(page.locator(".sides del").first).to_contain_text('"maximum": 50')
    page.get_by_label("Version 2 as the old one").check()
    page.get_by_label("Version 1 as the new one").check()
    page.get_by_role("button", name="Compare").click()
    expect(page.locator(".sides del").first).to_contain_text('"maximum": 10')


def test_rediscover_keeps_its_reply_while_the_page_updates(page, new_site, tmp_path):
    (tmp_path / "crux.toml").write_text(Mock(tmp_path, stderr="no ledger", exit_on={"initialize": 3}).toml("notes"))
    site = new_site(folder=tmp_path)
    page.goto(f"{site.url}/catalog/notes")
    page.get_by_role("button", name="Rediscover").click()
    expect(page.locator("#reply")).to_contain_text("no ledger")
    expect(page.locator("#verdict")).to_contain_text("exited with code 3")
    page.get_by_role("button", name="Rediscover").click()
    expect(page.locator("#attempts tbody tr")).to_have_count(2)
    expect(page.locator("#reply")).to_contain_text("no ledger")


def test_an_export_works_alone_as_a_file(page, demo, tmp_path):
    page.goto(f"{demo.url}/runs/{demo.run_with('401')['id']}")
    with page.expect_download() as download:
        page.get_by_role("link", name="Export HTML").click()
    download.value.save_as(tmp_path / "run.html")
    page.goto((tmp_path / "run.html").as_uri())
    expect(page.locator(".panel:visible")).to_contain_text("HTTP status")
    page.locator("#spans").get_by_text("crux.mcp.cleanup").click()
    expect(page.locator(".panel:visible h2")).to_have_text("crux.mcp.cleanup")


def test_it_reads_without_scripts(browser, demo):
    with browser.new_context(java_script_enabled=False) as context:
        page = context.new_page()
        page.goto(demo.url)
        page.get_by_label("Status").select_option("blocked")
        page.get_by_role("button", name="Filter").click()
        page.locator("#runs .name").first.click()
        page.locator("#spans").get_by_text("crux.mcp.connect").click()
        expect(page.get_by_role("region", name="Selected span")).to_contain_text("stdio")


def test_markup_in_spans_stays_text_as_it_arrives(page, site):
    before, after = hostile_runs()
    site.send_run(before)
    page.goto(f"{site.url}/runs/{after.id}")
    site.send_run(after)
    expect(page.locator("#verdict")).to_contain_text("<script>alert(1)</script>")
    page.locator("#spans a").first.click()
    page.get_by_role("link", name="Side by side").click()
    expect(page.locator(".sides")).to_contain_text("<img src=x")
    expect(page.locator("main img, main script")).to_have_count(0)


def test_the_span_panel_keeps_its_heading_in_view(page, site):
    span = Span("a long one", {f"count.{n}": n for n in range(100)})
    site.send(span)
    page.goto(f"{site.url}/runs/{span.trace}")
    page.get_by_text("Identity and resource").scroll_into_view_if_needed()
    expect(page.get_by_role("heading", level=1)).not_to_be_in_viewport()
    expect(page.get_by_role("heading", name="a long one", level=2)).to_be_in_viewport(ratio=1)
