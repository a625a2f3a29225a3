import time

import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect
from starlette.responses import JSONResponse

from tests.support.authorization import METADATA, authorization_server

expect.set_options(timeout=20_000)


@pytest.fixture
def provider():
    with authorization_server() as running:
        yield running


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def test_signing_in_with_each_step_failing_in_turn(page, new_site, provider, tmp_path):
    folder = tmp_path / "project"
    folder.mkdir()
    (folder / "crux.toml").write_text(provider.toml())
    site = new_site("--capture", "errors,payloads", folder=folder)
    verdict, panel = page.locator("#verdict"), page.locator("#sign-in")

    page.goto(f"{site.url}/catalog/crm")
    expect(panel).to_have_count(0)
    press(page, "Rediscover")
    expect(verdict).to_contain_text("needs an OAuth sign-in")
    expect(panel).to_contain_text("open the link that Crux Local printed")
    for path in ("/login", "/api/login", "/logout"):
        assert site.http.post(f"{path}?server=crm").status_code == 401
    assert provider.paths() == ["/mcp"]

    page.goto(site.startup["link"])
    page.goto(f"{site.url}/catalog/crm")
    provider.fail(METADATA, 404, {})
    press(page, "Sign in")
    expect(verdict).to_contain_text("The metadata step")

    provider.faults.clear()
    provider.fail("/register", 403, {})
    press(page, "Try again")
    expect(verdict).to_contain_text("The registration step")

    provider.faults.clear()
    press(page, "Try again")
    press(page, "Decline")
    expect(verdict).to_contain_text("The authorization step")

    provider.fail("/token", 400, {"error": "invalid_grant", "error_description": "<b>too late</b>"})
    press(page, "Try again")
    press(page, "Approve")
    expect(verdict).to_contain_text("The token step")
    expect(page.locator(".message")).to_contain_text("<b>too late</b>")
    assert Axe().run(page).response["violations"] == []
    page.get_by_role("link", name="Open the run").click()
    expect(page.locator("#spans")).to_contain_text("400 POST /token")
    page.go_back()

    provider.faults = {"/mcp": lambda request: JSONResponse({}, 401)}
    press(page, "Try again")
    press(page, "Approve")
    expect(verdict).to_contain_text("rejected an OAuth token")
    expect(page.locator("#stages")).to_contain_text("First request")

    provider.faults.clear()
    provider.lifetime = 3
    press(page, "Try again")
    press(page, "Approve")
    expect(panel).to_contain_text("Signed in")
    expect(page.locator("#tools")).to_contain_text("whoami")
    assert Axe().run(page).response["violations"] == []

    provider.lifetime, refreshes = 3600, provider.refreshes
    time.sleep(3)
    press(page, "Rediscover")
    expect(page.locator("#reply")).to_contain_text("Listed 2 tools")
    assert provider.refreshes == refreshes + 1

    press(page, "Sign out")
    expect(panel).to_contain_text("Not signed in")
    press(page, "Rediscover")
    expect(verdict).to_contain_text("needs an OAuth sign-in")

    press(page, "Sign in")
    expect(page).to_have_title("Consent")
    assert site.stop() == 0
    assert [secret for secret in provider.secrets if secret.encode() in site.stored_bytes() or secret in site.log] == []
