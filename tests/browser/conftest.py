import pytest

from tests.support.chromium import chromium, find_chromium
from tests.support.site import demo, new_site, site  # noqa: F401


# Playwright holds an event loop while it is open, which the async tests of other modules must not find.
@pytest.fixture(scope="module")
def browser():
    if not find_chromium():
        pytest.skip("there is no Chromium on PATH, and CRUX_TEST_CHROMIUM does not name one")
    with chromium() as launched:
        yield launched


@pytest.fixture
def page(browser):
    """Any script error, policy violation or dialog fails the test."""
    faults = []
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.on("console", lambda said: "Content Security Policy" in said.text and faults.append(said.text))
        yield page
    assert faults == []
