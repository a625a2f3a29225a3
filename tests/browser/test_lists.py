"""Runs and Calls, as a person uses them."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.crux_runs import CruxRun, tool

expect.set_options(timeout=20_000)
MINUTE = 60_000


def run_with_calls(name, start, failing=False):
    run = CruxRun(name, start=start)
    run.discover("crm", [tool("search"), tool("update")])
    run.call("crm", "search")
    run.call("crm", "search")
    run.call("crm", "update", **({"status": "error", "error": "timed out"} if failing else {}))
    return run


@pytest.fixture
def an_hour(site):
    """A run a minute, of which every tenth fails."""
    runs = [run_with_calls(f"minute {n}", n * MINUTE, failing=n % 10 == 0) for n in range(60)]
    site.send(*(span for run in runs for span in run.otel()))
    return site


def test_dragging_on_the_chart_chooses_a_range(page, an_hour):
    page.goto(an_hour.url)
    box = page.locator(".chart").bounding_box()
    page.mouse.move(box["x"] + box["width"] * 10.5 / 60, box["y"] + 20)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] * 12.5 / 60, box["y"] + 20)
    page.mouse.up()

    expect(page.locator("#runs .name")).to_have_text(["minute 12", "minute 11", "minute 10"])
    expect(page).to_have_url(re.compile("since=2026-07-14T10%3A10%3A00Z&until=2026-07-14T10%3A13%3A00Z"))
    assert page.get_by_label("Since").evaluate("field => field.scrollWidth <= field.clientWidth")


def test_older_and_newer_and_any_part_of_a_row_opens_it(page, an_hour):
    page.goto(f"{an_hour.url}/?limit=20")
    for button, first in (("Older", 39), ("Older", 19), ("Newer", 39), ("Newer", 59)):
        page.get_by_role("link", name=button).click()
        expect(page.locator("#runs .name").first).to_have_text(f"minute {first}")
    for part in ("text=update failed", "time"):
        page.goto(f"{an_hour.url}/?status=error")
        page.locator("#runs").locator(part).first.click()
        expect(page.get_by_role("heading", level=1)).to_contain_text("minute 50")


def test_a_filter_that_cannot_be_used_leaves_the_filters_in_place(page, an_hour):
    page.goto(an_hour.url)
    page.get_by_label("Search").fill("x" * 301)
    expect(page.locator("#filter-problem")).to_contain_text("at most 300 characters")
    expect(page.get_by_label("Search")).to_be_focused()
    page.get_by_label("Search").fill("minute 7")
    expect(page.locator("#runs .name")).to_have_text(["minute 7"])
    page.keyboard.press("ArrowDown")
    expect(page.locator("#runs .name")).to_be_focused()


def test_from_a_tools_failures_to_the_call_while_more_arrive(page, an_hour):
    page.goto(f"{an_hour.url}/calls")
    tools = page.locator("#tools tbody tr")
    expect(tools).to_have_text([re.compile(r"search\s+crm\s+120\s+0\s+0%"), re.compile(r"update\s+crm\s+60\s+6\s+10%")])
    page.get_by_role("link", name="Rate").click()
    expect(tools.first).to_contain_text("update")

    an_hour.send(*run_with_calls("late", 61 * MINUTE, failing=True).otel())
    expect(page.locator("#failures tbody tr")).to_have_text([re.compile(r"update\s+timeout\s+crm\s+7\s")])
    page.locator("#failures .name").click()
    expect(page.locator("#calls tbody tr")).to_have_count(7)
    page.locator("#calls .name").first.click()
    expect(page.get_by_role("heading", level=1)).to_contain_text("late")
    expect(page.locator("#spans [aria-current]")).to_contain_text("update")


def test_long_names_leave_room_for_the_step_and_tell_servers_apart(page, site):
    run = CruxRun("nightly-audit-" * 10)
    for server in ("europe-west-property-system-1", "europe-west-property-system-2"):
        run.discover(server, [tool("update")])
        run.call(server, "update", status="error", error="timed out")
    site.send(*run.otel())
    page.goto(f"{site.url}/?outcome=wrong")
    expect(page.locator("#runs .chip")).to_have_text(["europe-wes…tem-1", "europe-wes…tem-2"])

    page.set_viewport_size({"width": 640, "height": 800})
    cell, step = page.locator("#runs .main").bounding_box(), page.locator("#runs .matched").bounding_box()
    assert step["x"] < cell["x"] + cell["width"] * 0.6
    assert page.evaluate("document.documentElement.scrollWidth") == 640
