import html
import re
import signal
from datetime import UTC, datetime, timedelta
from urllib.parse import parse_qsl, urlsplit

import pytest

from tests.support.crux_runs import CruxRun, tool
from tests.support.hostile import SERVER, hostile_runs
from tests.support.site import JSON, words
from tests.support.spans import Span, crux_array


def crawl(site):
    """The text of every page that links lead to, JSON twins included, by path."""
    waiting = ["/", "/catalog", "/drift", "/setup"]
    visited = set()
    pages = {}
    while waiting:
        path = waiting.pop(0)
        if page_identity(path) in visited:
            continue
        visited.add(page_identity(path))
        pages[path] = site.page(path)
        links = [html.unescape(link) for link in re.findall(r' href="(/(?!static)[^"#]*)', pages[path])]
        waiting += [link for link in links if "span=" not in link]
        # Of the many spans, one a run is enough.
        waiting += [link for link in links if "span=" in link][-1:]
    return pages


def page_identity(path):
    """A list's filters combine into thousands of addresses, so beyond two filters, one server and tool will do."""
    address = urlsplit(path)
    query = dict(parse_qsl(address.query))
    if len(query) > 2:
        query |= dict.fromkeys(query.keys() & {"server", "tool"}, "any")
    return address.path, frozenset(query.items())


def test_every_link_in_the_demo_leads_somewhere(demo):
    pages = crawl(demo)
    for kind in ("/runs/", "/api/runs/", "/catalog/crm/tools/", "/api/catalog/crm", "/drift?change="):
        assert any(path.startswith(kind) for path in pages), kind
    # Nothing is loaded from elsewhere. The only way out is a link to the source of a rule, which a person must follow.
    outside = r'(src|href|action)="(https?:)?//(?![^"]*" rel="noreferrer">Source)'
    assert not any(re.search(outside, page) for page in pages.values())


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_the_demo_is_recent_and_leaves_nothing_behind(new_site, ending):
    site = new_site("--demo", preexec_fn=lambda: signal.signal(ending, signal.SIG_DFL))
    assert datetime.now(UTC) - datetime.fromisoformat(site.runs()[0]["started_at"]) < timedelta(minutes=10)
    site.process.send_signal(ending)
    assert site.process.wait(30) == 0
    assert not site.folder.joinpath(site.startup["database"]).parent.exists()
    assert not (site.folder / ".crux").exists()


def test_the_public_json_shapes(demo):
    assert demo.api("/status").keys() == {"spans", "runs", "servers", "db_bytes"}
    listed = demo.run_with("401")
    fields = {"id", "name", "status", "started_at", "duration_ms", "span_count"}
    run = demo.api(f"/runs/{listed['id']}")
    assert {name: run[name] for name in fields} == {name: listed[name] for name in fields}
    assert run["spans"][0].keys() >= {"span_id", "parent_id", "name"}
    [failed] = [step for step in run["steps"] if step["status"] == "error"]
    assert (failed["phase"], failed["server"], failed["tool"]) == ("connect", "tickets", None)
    assert failed["diagnosis"].keys() >= {"phase", "cause", "summary", "fix"}
    assert demo.api(f"/runs/{run['spans'][0]['trace_id']}")["id"] == run["id"]
    assert {each["id"]: each["status"] for each in demo.api("/catalog")["servers"]}["tickets"] == "failed"
    server = demo.api("/catalog/tickets")
    assert server["last_success_at"] < run["started_at"]
    assert server["tools"][0].keys() >= {"name", "remote_name", "availability", "input_fingerprint"}


@pytest.mark.parametrize(
    ("search", "said"),
    [
        ("401", "Since then: endpoint path /v1/mcp → /v2/mcp. 4 tools are now stale."),
        ("no-deletes", "crm_delete_customer was blocked by no-deletes-v1"),
        ("changed since the request", "Also charges the card on file."),
        ("maximum", "inputSchema.limit maximum changed from 50 to 10"),
        ("tool_error run_query recovered", "the run recovered"),
    ],
)
def test_the_verdict_tells_each_story(demo, search, said):
    page = demo.page(f"/runs/{demo.run_with(search)['id']}")
    assert said in words(re.search(r'id="verdict".*?</section>', page, re.DOTALL)[0])


def test_an_approval_links_both_of_its_runs(demo):
    answers = set()
    for asked in demo.runs(status="suspended"):
        [request] = [step for step in demo.api(f"/runs/{asked['id']}")["steps"] if step["phase"] == "approval"]
        answers.add(request["answer"])
        assert f'href="/runs/{request["other_run"]["id"]}?span=' in demo.page(f"/runs/{asked['id']}")
        assert f'href="/runs/{asked["id"]}?span=' in demo.page(f"/runs/{request['other_run']['id']}")
    assert answers == {"ok", "denied", "invalid"}


def test_cleanup_that_was_not_reported_says_so(site):
    run = CruxRun()
    run.discover("crm", [tool("search")])
    run.chat(1200, 34)
    site.send_run(run)
    page = words(site.page(f"/runs/{run.id}"))
    assert "not reported" in page.partition("Cleanup")[2].partition("Span")[0]
    assert "1,200 tokens in and 34 out" in page


def test_filters_and_paging_by_key(site):
    runs = [CruxRun(f"job {n} 100%", start=1000 * n) for n in range(7)]
    for n, run in enumerate(runs):
        run.discover("crm" if n % 2 else "crm2", [tool("a_b"), tool("axb")])
        run.call("crm" if n % 2 else "crm2", "a_b" if n < 2 else "axb", status="error" if n == 3 else "ok")
        site.send_run(run)

    def found(**query):
        return [int(run["name"].split()[1]) for run in site.runs(**query)]

    assert found(server="crm") == [5, 3, 1]
    assert found(tool="a_b") == found(q="A_B") == [1, 0]
    assert found(status="error") == found(phase="call:failed") == found(q=runs[3].id[:12]) == [3]
    assert found(q="100% job", phase="call", server="crm", tool="axb") == [5, 3]
    assert found(phase="discover", server="crm", tool="axb") == []
    assert found(phase="policy") == found(q="' OR 1 --") == found(server="cr*") == []

    first = site.api("/runs", limit=3)
    site.send(Span("job 99", start=10**6))
    second = site.api("/runs", limit=4, cursor=first["next"])
    assert [run["name"].split()[1] for run in first["runs"] + second["runs"]] == list("6543210")
    assert second["next"] is None


@pytest.mark.parametrize(
    ("path", "status", "said"),
    [
        ("/runs?status=fine", 400, "status must be one of"),
        ("/runs?limit=-1", 400, "limit must be"),
        ("/runs?cursor=zz", 400, "cursor"),
        ("/runs?q=" + "a+" * 200, 400, "at most 300"),
        ("/runs/nothing", 404, "no run or trace"),
        ("/catalog/nothing", 404, "no server"),
        ("/catalog/crm/tools/nothing", 404, "never listed"),
        ("/catalog/docs/tools/search_docs?old=9", 404, "not known"),
        ("/drift?page=x", 400, "page must be"),
        ("/nothing", 404, "no such page"),
    ],
)
def test_a_bad_address_names_its_fault(demo, path, status, said):
    page, twin = demo.http.get(path), demo.http.get(f"/api{path}")
    assert (page.status_code, twin.status_code) == (status, status)
    assert said in twin.json()["error"] and said in words(page.text).lower()


def test_why_a_tool_is_missing(demo):
    assert "a rule hides it from support: not in allow" in words(demo.page("/catalog/crm?q=export"))
    assert "The server stopped listing it on" in demo.page("/catalog/repo?q=blame")
    never = words(demo.page("/catalog/repo?q=get_fiel"))
    assert "No discovery has listed a tool named like “get_fiel” Did you mean get_file" in never


def test_a_run_links_to_the_schema_that_it_used(demo):
    oldest = demo.runs(tool="search_docs")[-1]
    call = next(step for step in demo.api(f"/runs/{oldest['id']}")["steps"] if step["tool"] == "search_docs")
    link = re.search(r'href="([^"]*version=[^"]*)"', demo.page(f"/runs/{oldest['id']}?span={call['span']}"))[1]
    assert "This is version 1 of 2" in demo.page(link) and "≤ 50" in demo.page(link)
    assert "≤ 10" in demo.page("/catalog/docs/tools/search_docs")


def test_drift_is_worst_first_with_witness_impact_and_rules(demo):
    changes = demo.api("/drift")["changes"]
    order = ["breaking", "risky", "compatible"]
    assert [each["severity"] for each in changes] == sorted((each["severity"] for each in changes), key=order.index)
    by_server = {each["server"]: each for each in reversed(changes)}
    poisoned, search = by_server["docs"]["tools"]
    assert poisoned["remote_name"] == "read_page"
    assert search["diff"]["witness"] and search["impact"]["failed_since"] == 1
    assert "answer-question" in search["used_by"]
    assert [finding["kind"] for finding in by_server["warehouse"]["findings"]] == ["block_escaped", "rule_unmatched"]
    assert by_server["repo"]["tools"][0]["impact"]["failed_since"] == 1
    assert "<mark>⟨U+200B⟩</mark>" in demo.page("/drift")


def test_accepting_lasts_until_the_same_change_happens_again(site):
    def lists(at, *tools):
        run = CruxRun(start=at)
        run.discover("crm", list(tools))
        site.send_run(run)

    lists(0, tool("a"), tool("b", "Other.", n="integer"))
    lists(1000, tool("a"))
    [change] = site.api("/drift")["changes"]
    which = {"id": change["id"], "at": change["at_ns"]}
    assert site.http.post("/drift/accept", params=which).headers["location"] == "/drift"
    assert (site.api("/drift")["changes"], site.api("/drift")["reviewed_count"]) == ([], 1)
    assert site.http.post("/api/drift/reopen", params=which).status_code == 204
    assert site.api("/drift")["counts"] == {"breaking": 1}
    site.http.post("/api/drift/accept", params=which)
    lists(2000, tool("a"), tool("b", "Other.", n="integer"))
    lists(3000, tool("a"))
    assert site.api("/drift")["counts"] == {"breaking": 1, "risky": 1}
    assert site.http.post("/api/drift/accept", params={"id": "x", "at": "9" * 30}).status_code == 400


def test_a_definition_that_changes_during_a_run_is_said_to(site):
    long, meanwhile = CruxRun("long"), CruxRun(start=2000)
    long.discover("crm", [tool("search", q="string")])
    long.clock += 5000
    long.call("crm", "search")
    meanwhile.discover("crm", [tool("search", q="integer")])
    site.send_run(long)
    site.send_run(meanwhile)
    assert "Changed during this run" in site.page(f"/runs/{long.id}")
    assert "Changed during this run" not in site.page(f"/runs/{meanwhile.id}")


def test_an_invalid_approval_says_how_the_listings_differ_in_markdown_too(site):
    asking, resuming = CruxRun(status="suspended"), CruxRun(start=1000)
    asking.discover("crm", [tool("update")])
    asking.approval("update", "request")
    resuming.discover("crm", [tool("update"), tool("other")])
    resuming.approval("update", "token-mismatch")
    site.send_run(asking)
    site.send_run(resuming)
    for path in (f"/runs/{resuming.id}", f"/runs/{resuming.id}?export=markdown"):
        assert "Between the two runs: tool list fingerprint" in site.page(path)


def test_a_large_run_opens_at_its_failure(site):
    chain = [Span("top", took=10_000)]
    for n in range(1500):
        chain.append(chain[-1].child(f"link {n}", status="ERROR" if n == 1200 else "UNSET"))
    site.send(*chain)
    page = site.page(f"/runs/{chain[0].trace}")
    assert "link 1200 failed" in page and "link 5<" not in page and "of 1,501" in page
    assert len(site.api(f"/runs/{chain[0].trace}")["spans"]) == 1501


def test_outside_text_is_inert_on_every_page(new_site):
    site = new_site("--capture", "errors", "--capture", "payloads")
    for run in hostile_runs():
        site.send_run(run)
    site.post(b"", "/%3Cimg%20src=x%3E%1b", origin="http://<img src=x>")
    pages = {path: page for path, page in crawl(site).items() if not path.startswith("/api/")}
    assert any("old=" in path for path in pages) and any("export=html" in path for path in pages)
    assert len(site.api("/catalog")["servers"]) == 1 and site.runs(server=SERVER)
    for path, page in pages.items():
        is_markdown = "export=markdown" in path
        assert not re.search(r"(?<!\\)<(img src=x|script>)" if is_markdown else "<img src=x|<script>", page), path
        assert not re.search(r"[\x1b\x07\u202e]|\b1337\b", page), path
    assert "\x1b" not in site.log


def test_an_export_leaves_out_what_was_captured(new_site):
    site = new_site("--capture", "errors,payloads")
    thrown = ("exception", 1, {"exception.message": "private words"})
    attributes = {"gen_ai.tool.call.arguments": '{"name": "private words"}', "note": "private words\n" * 2, "n": 7}
    span = Span("lookup", attributes, status="ERROR", message="private words", events=[thrown])
    site.send(span)
    assert site.page(f"/runs/{span.trace}").count("private words") >= 4
    saved = site.http.get(f"/runs/{span.trace}?export=html")
    assert saved.headers["content-disposition"] == f'attachment; filename="crux-{span.trace}.html"'
    assert "The run ended with an error" in saved.text and not re.search(r'(href|src)="[^#]|<script', saved.text)
    assert "private words" not in saved.text + site.page(f"/runs/{span.trace}?export=markdown")


def test_odd_times_and_values_still_render(site):
    spans = [Span("long ago", {"nan": float("nan"), "empty": ""}, start=-1.78e12), Span("", start=7e12, took=0)]
    site.send(*spans)
    site.post(crux_array([Span("array", {"big": 10**30, "nested": {"a": [None]}})]), headers=JSON)
    assert sum(path.startswith("/runs/") and "?" not in path for path in crawl(site)) == 3


def test_awkward_names_have_pages(site):
    names = ["..", ".", "two\nlines", '"quoted"']
    run = CruxRun()
    run.discover("..", [tool(name) for name in names])
    site.send_run(run)
    twins = [site.http.get(path).json() for path in crawl(site) if re.match(r"/api/catalog/.*/tools/[^?]*$", path)]
    assert sorted(twin["name"] for twin in twins) == sorted(names)


def test_a_policy_s_reason_is_shown_as_it_was_written(site):
    run = CruxRun()
    run.discover("crm", [tool("wipe")])
    run.call("crm", "wipe").decide("no-wipes", "block", reason="Use a safer tool, e.g. archive.")
    site.send_run(run)
    verdict = site.api(f"/runs/{run.id}")["verdict"]
    assert (verdict["headline"], verdict["fix"]) == (
        "wipe was blocked by no-wipes: Use a safer tool, e.g. archive",
        None,
    )
