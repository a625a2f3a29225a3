import pytest
from axe_playwright_python.sync_playwright import Axe


@pytest.mark.parametrize(("scheme", "width"), [("light", 1280), ("dark", 800)])
def test_every_page_passes_axe_and_fits(page, demo, scheme, width):
    runs = [f"/runs/{demo.run_with(words)['id']}" for words in ("401", "changed since the request", "no-deletes")]
    catalog = ["/catalog", "/catalog/tickets", "/catalog/repo", "/catalog/docs/tools/search_docs?old=1"]
    page.emulate_media(color_scheme=scheme)
    page.set_viewport_size({"width": width, "height": 800})
    faults = []
    for path in ["/", "/?server=docs&phase=call", "/calls", *runs, *catalog, "/drift", "/setup", "/nowhere"]:
        page.goto(demo.url + path)
        for violation in Axe().run(page).response["violations"]:
            faults += [(path, violation["id"], node["html"][:120]) for node in violation["nodes"][:2]]
        if page.evaluate("document.documentElement.scrollWidth") > width:
            faults.append((path, "scrolls sideways"))
    assert faults == []
