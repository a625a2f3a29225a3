"""A page that cannot show everything says so, and links to the rest."""

import html
import re

import pytest

from crux_local.web.filters import marked_words, shortened
from tests.support.crux_runs import tool
from tests.support.listings import by_runtime, spans_of
from tests.support.servers import Mock
from tests.support.site import Site, crux
from tests.web.test_pages import words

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


def test_the_fix_for_many_drifted_tools_is_given_once(tmp_path):
    crm = Mock(tmp_path, tools=[tool(f"tool_{n}") for n in range(13)])
    (tmp_path / "crux.toml").write_text(crm.toml("crm"))
    crux("lock", cwd=tmp_path, check=True)
    crm.change(tools=[tool("tool_0"), *(tool(f"tool_{n}", "Changed.") for n in range(1, 13))])
    crux("call", "crm", "tool_0", cwd=tmp_path, check=True)
    with Site(tmp_path) as site:
        run = words(site.page(f"/runs/{site.runs()[0]['id']}"))
        server = words(site.page("/catalog/crm"))
    assert (run.count("is held back"), run.count("crux lock")) == (10, 1)
    assert "9 more warnings" in run and "And 2 other warnings" in run
    assert (server.count("is held back"), server.count("crux lock")) == (12, 1)


def test_a_long_passage_that_did_not_change_is_folded_unless_it_hides_text():
    passage = "word " * 200
    assert "141 unchanged words" in marked_words([("equal", passage), ("insert", "new")])
    assert marked_words([("equal", passage + "\u200b" + passage)]).count("word") == 400


def test_a_shortened_name_keeps_both_ends_and_stays_text():
    name = '<b title="\u202e' + "x" * 50 + "<i>"
    shown = shortened(name, 24)
    assert words(shown) == '<b title="⟨U+202E⟩xxxx…xxxxx<i>'
    assert "<b" not in shown and "<i" not in shown and "\u202e" not in shown
