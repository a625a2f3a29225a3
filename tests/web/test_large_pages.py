"""A page that cannot show everything says so, and links to the rest."""

import html
import json
import re
import time

import pytest

from crux_local.runs.vocabulary import WARNINGS
from crux_local.views import mcp_results
from crux_local.views.tool import CHARTED_CALLS
from crux_local.web.filters import marked_words, shortened
from tests.support.crux_runs import CruxRun, record_batch, tool
from tests.support.listings import by_runtime, deliver, spans_of
from tests.support.servers import Mock, wait_until
from tests.support.site import JSON, Site, crux, words
from tests.support.spans import BEGINNING

TOOLS = 120


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """One server whose every tool has changed, and 15 small ones that each have a prompt of their own."""
    releases = [[tool(f"tool_{n:03}", f"Release {release}.") for n in range(TOOLS)] for release in (1, 2)]
    runs = [by_runtime(tools, at, server="large") for at, tools in enumerate(releases)]
    runs += [by_runtime([tool("find")], 5, server=f"small-{n}", prompt=f"prompt-{n}") for n in range(15)]
    with Site(tmp_path_factory.mktemp("large")) as site:
        site.send(*spans_of(runs))
        yield site


def follow_next_links(site, path):
    pages = [site.page(path)]
    while link := re.search(r'rel="next" href="([^"]*)"', pages[-1]):
        pages.append(site.page(html.unescape(link[1])))
    return pages


def test_every_tool_of_a_large_change_is_on_one_of_its_pages(large):
    [change] = large.api("/drift")["changes"]
    pages = follow_next_links(large, f"/drift?change={change['id']}")
    names = [name for page in pages for name in re.findall(r'class="name"[^>]*>(tool_\d+)<', page)]
    assert sorted(names) == [f"tool_{n:03}" for n in range(TOOLS)]
    assert "Tools 101 to 120 of 120" in words(pages[-1])
    assert len(large.api("/drift", change=change["id"])["changes"][0]["tools"]) == TOOLS


def test_a_server_s_page_says_which_tools_it_has(large):
    first, second = follow_next_links(large, "/catalog/large")
    assert "1 to 100 of 120" in words(first)
    assert "101 to 120 of 120" in words(second)
    assert "There is no such page of tools" in large.page("/catalog/large?page=3")


def test_too_many_consumers_to_draw_are_all_listed(large):
    page = words(large.page("/catalog"))
    assert all(f"The prompt prompt-{n} uses small-{n} " in page for n in range(15))


def test_many_drifted_tools_are_all_counted_and_their_fix_is_given_once(tmp_path):
    crm = Mock(tmp_path, tools=[tool(f"tool_{n}") for n in range(TOOLS + 1)])
    (tmp_path / "crux.toml").write_text(crm.toml("crm"))
    crux("lock", cwd=tmp_path, check=True)
    crm.change(tools=[tool("tool_0"), *(tool(f"tool_{n}", "Changed.") for n in range(1, TOOLS + 1))])
    crux("call", "crm", "tool_0", cwd=tmp_path, check=True)
    with Site(tmp_path) as site:
        path = f"/runs/{site.runs()[0]['id']}"
        run = words(site.page(path))
        [discovery] = [step for step in site.api(path)["steps"] if step["phase"] == "discover"]
        panel = words(site.page(f"{path}?span={discovery['span']}").partition('aria-label="Selected span"')[2])
        server = words(site.page("/catalog/crm").partition('id="timeline"')[0])
    assert (run.count("is held back"), run.count("crux lock")) == (10, 1)
    assert "117 more warnings" in run and "And 110 other warnings, on the spans of the waterfall" in run
    assert (panel.count("is held back"), panel.count("crux lock")) == (100, 1)
    assert "And 20 more, in the JSON" in panel and len(discovery["warnings"]) == TOOLS
    # The first page of 100 tools also has the one that did not change.
    assert (server.count("is held back"), server.count("crux lock")) == (99, 1)


def test_a_run_counts_the_steps_in_flight_that_it_does_not_list(site):
    run = CruxRun(start=time.time_ns() / 1e6 - BEGINNING.timestamp() * 1000, status="running")
    run.discover("crm", [tool("search")])
    for _ in range(8):
        run.call("crm", "search", status="running")
    site.post(record_batch(run.records()), "/api/observability/records", JSON)
    assert "And 3 other steps, marked in the waterfall" in words(site.page(f"/runs/{run.id}"))
    assert "And 3 other steps in flight" in site.page(f"/runs/{run.id}?export=markdown")


def test_a_run_says_when_a_tool_has_changed_more_often_than_it_shows(site):
    releases = [[tool("search", **{f"p{n}_{m}": "string" for m in range(4)})] for n in range(7)]
    runs = [by_runtime(tools, at) for at, tools in enumerate(releases)]
    runs[-1].call("crm", "search", status="error")
    site.send(*spans_of(runs))
    assert '<a href="/drift?server=crm">' in site.page(f"/runs/{runs[-1].id}")
    markdown = site.page(f"/runs/{runs[-1].id}?export=markdown")
    assert markdown.count("; and 3 more") == 5 and "There are more changes" in markdown


def test_a_span_with_many_steps_counts_those_that_its_panel_leaves_out(site):
    run = CruxRun()
    run.discover("crm", [tool("search")])
    call = run.call("crm", "search")
    for n in range(60):
        call.decide(f"policy-{n}", "allow")
    site.send_run(run)
    assert "And 11 more, in the JSON" in words(site.page(f"/runs/{run.id}"))


def test_a_run_links_to_all_the_others_of_its_trace(site):
    runs = [CruxRun(start=1000 * n) for n in range(12)]
    for run in runs:
        run.trace = runs[0].trace
        site.send_run(run)
    page = site.page(f"/runs/{runs[0].id}")
    assert "support and more" in words(page)
    search = re.search(r'href="/\?q=(\w+)">more<', page)[1]
    assert len(site.runs(q=search)) == 12


def test_a_tool_that_many_consumers_hide_counts_them(local):
    deliver(local, [by_runtime([tool("a"), tool("b")], n, prompt=f"prompt-{n}", allow="a") for n in range(8)])
    assert local.server("crm").tools[1].why_missing.endswith("prompt-4: not in allow; and from 3 more.")


def test_a_tool_s_figures_say_when_they_are_of_its_latest_calls_only(site):
    run = CruxRun()
    run.discover("crm", [tool("search")])
    for _ in range(CHARTED_CALLS):
        run.call("crm", "search")
    run.call("crm", "search").decide("no-searches", "block")
    site.send_run(run)
    wait_until(lambda: site.api("/catalog/crm/tools/search")["usage"], 30)
    assert "the latest 4,999" in words(site.page("/catalog/crm/tools/search"))


def test_a_timeline_says_when_it_has_only_the_latest_changes(site):
    site.send(*spans_of([by_runtime([tool("search", f"Release {n}.")], n) for n in range(40)]))
    assert "Only the latest 30 are drawn" in words(site.page("/catalog/crm"))


def test_a_coding_agent_is_told_of_the_problems_that_are_left_out(local):
    run = CruxRun()
    run.discover("crm", [tool(f"tool_{n}") for n in range(9)])
    for n in range(9):
        run.call("crm", f"tool_{n}", status="error")
    local.send(*run.otel())
    assert local.view(mcp_results.run, run.id)["also_went_wrong"][-1] == "and 3 more"


def test_a_coding_agent_is_told_of_a_runs_warnings(local):
    run = CruxRun()
    warnings = [
        {"phase": "discover", "cause": "invalid_schema", "summary": f"tool {n} is invalid", "fix": "Correct it."}
        for n in range(13)
    ]
    run.discover("crm", [tool("search")]).attributes[WARNINGS] = json.dumps(warnings)
    local.send(*run.otel())
    told = local.view(mcp_results.run, run.id)
    assert (told["untrusted_warnings"][0], told["warnings_left_out"]) == ("invalid_schema: tool 0 is invalid", 3)


def test_a_long_passage_that_did_not_change_is_folded_unless_it_hides_text():
    passage = "word " * 200
    assert "141 unchanged words" in marked_words([("equal", passage), ("insert", "new")])
    assert marked_words([("equal", passage + "\u200b" + passage)]).count("word") == 400


def test_a_shortened_name_keeps_both_ends_and_stays_text():
    name = '<b title="\u202e' + "x" * 50 + "<i>"
    shown = shortened(name, 24)
    assert words(shown) == '<b title="⟨U+202E⟩xxxx…xxxxx<i>'
    assert "<b" not in shown and "<i" not in shown and "\u202e" not in shown


def test_a_coding_agent_is_told_where_the_count_of_failed_calls_stops(local):
    before, after = by_runtime([tool("search", q="string")], 0), by_runtime([tool("search", q="integer")], 1)
    for _ in range(510):
        after.call("crm", "search", status="error")
    [change] = deliver(local, [before, after]).view(mcp_results.drift, "", 1)["changes"]
    assert change["tools"][0]["failed_calls_since"] == "500 or more"
