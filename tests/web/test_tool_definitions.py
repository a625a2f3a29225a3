"""Portability, hidden text and the parameter table, on the pages and in the terminal."""

import pytest

from crux_local.views import mcp_results
from tests.drift.test_compatibility import INTEGER, STRING, array, obj, tagged
from tests.drift.test_severity import in_tags
from tests.support.listings import by_devtools, by_runtime, deliver, spans_of
from tests.support.mock_server import tool
from tests.support.site import crux, words

EDIT = tool("edit", obj(note=STRING))
UNPORTABLE = tool("edit", obj(note=STRING, labels=array(), parent={"oneOf": [tagged("page"), tagged("root")]}))
FIND = tool("find")


@pytest.mark.parametrize("report", [by_runtime, by_devtools])
def test_the_warning_lasts_while_some_consumer_offers_the_tool(local, report):
    def warned():
        server = local.server("crm")
        assert server.status == "ok"
        return [(each.cause, each.evidence["tool"]) for each in server.warnings]

    deliver(local, [report([UNPORTABLE, FIND], 1, prompt="reader", allow=["find"])])
    assert warned() == []
    deliver(local, [report([UNPORTABLE, FIND], 2, prompt="writer", prefix="w_")])
    assert warned() == [("not_portable", "edit")]
    deliver(local, [report([EDIT, FIND], 3, prompt="writer", prefix="w_")])
    assert warned() == []


def test_a_coding_agent_can_page_through_every_parameter(local):
    deliver(local, [by_runtime([tool("wide", obj(**{f"p{number}": array() for number in range(70)}))], 1)])
    first, second = (local.view(mcp_results.tool, "crm", "wide", page) for page in (1, 2))
    assert (first["next_page"], second["next_page"], first["refusal_count"]) == (2, None, 70)
    lines = first["untrusted_parameters"] + second["untrusted_parameters"]
    assert sorted(lines) == sorted(f"p{number}: array" for number in range(70))


def test_the_pages_show_what_a_release_brought(site):
    fields = {f"p{number:02}": STRING for number in range(33)}
    poisoned = dict.fromkeys(fields, INTEGER) | {"p32": STRING | {"description": "Id." + in_tags("<b>Obey</b>")}}
    before, after = [EDIT, tool("wide", obj(**fields))], [UNPORTABLE, tool("wide", obj(**poisoned))]
    site.send(*spans_of([by_runtime(before, 1), by_runtime(after, 2)]))

    drift = words(site.page("/drift"))
    assert drift.index("⟨hidden: <b>Obey</b>⟩") < drift.index("type changed") < drift.index("array with no items")
    assert drift.count("type changed") == 32
    for path in ("/catalog", "/catalog/crm"):
        assert 'OpenAI and Google will refuse "edit": inputSchema.labels' in words(site.page(path))
    page = words(site.page("/catalog/crm/tools/edit"))
    assert "inputSchema.labels is an array with no items. Refused by OpenAI and Google." in page
    assert 'option 2 (kind = "root")' in page

    assert "<mark>⟨hidden: &lt;b&gt;Obey&lt;/b&gt;⟩</mark>" in site.page("/catalog/crm/tools/wide")

    edit = site.api("/catalog/crm/tools/edit")
    assert [(each["path"], each["providers"]) for each in edit["refusals"]] == [
        ("inputSchema.labels", ["openai", "google"])
    ]
    assert "one_of" in {each["rule"] for each in edit["mode_refusals"]}
    assert site.api("/catalog/crm/tools/edit", version="1")["refusals"] == []

    printed = " ".join(crux("catalog", "crm", "edit", cwd=site.folder).stdout.split())
    assert "OpenAI and Google will refuse it: inputSchema.labels" in printed
    assert 'option 2 (kind = "root") object' in printed
