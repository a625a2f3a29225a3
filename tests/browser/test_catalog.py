"""The Catalog and Drift in a browser, while the config and the lock are edited."""

from playwright.sync_api import expect

from crux_local.project.lock import Lock, to_locked_tools
from tests.support.listings import by_runtime, spans_of
from tests.support.mock_server import tool
from tests.support.servers import Mock

expect.set_options(timeout=20_000)


def test_a_server_s_page_follows_the_config(page, new_site, tmp_path):
    wrong, right = Mock(tmp_path, exit_on={"initialize": 3}), Mock(tmp_path, tools=[tool("read"), tool("write")])
    config = tmp_path / "crux.toml"
    (tmp_path / ".mcp.json").write_text('{"mcpServers": {}}')
    site = new_site(folder=tmp_path)
    page.goto(f"{site.url}/catalog")
    expect(page.locator("#other-configs")).to_contain_text(f"crux local --config {tmp_path / '.mcp.json'}")
    config.write_text(wrong.toml("notes"))
    page.get_by_role("button", name="Discover all").click()
    expect(page.locator("#servers")).to_contain_text("exited with code 3")

    page.get_by_role("link", name="notes").click()
    page.get_by_role("button", name="Rediscover").click()
    expect(page.locator("#reply")).to_contain_text("Rediscovery failed")
    config.write_text(right.toml("notes"))
    site.http.post("/api/rediscover?server=notes")
    expect(page.locator("#reply")).to_be_empty()

    config.write_text(right.toml("notes", 'blocked_tools = ["write"]'))
    expect(page.locator("#t-write")).to_contain_text('blocked_tools "write"')
    config.write_text(right.toml("notes", 'blocked_tool = ["read"]'))
    expect(page.locator("#config-problem")).to_contain_text("crux.toml:3")
    expect(page.locator("#t-write")).to_contain_text('blocked_tools "write"')

    config.write_text("")
    expect(page.locator("#undeclared")).to_contain_text("no longer declares")
    expect(page.locator("#config-problem")).to_have_count(0)
    page.get_by_text("Forget this server").click()
    page.get_by_role("button", name="Forget notes").click()
    expect(page.get_by_role("heading", name="No servers yet")).to_be_visible()


def test_drift_follows_the_lock(page, new_site, tmp_path):
    before, after, lock = [tool("read"), tool("write")], [tool("read")], tmp_path / "crux.lock"
    (tmp_path / "crux.toml").write_text(Mock(tmp_path).toml("crm"))
    site = new_site(folder=tmp_path)
    site.send(*spans_of([by_runtime(before, 0), by_runtime(after, 1)]))
    page.goto(f"{site.url}/drift")
    Lock({"crm": to_locked_tools(before)}).write(lock)
    expect(page.locator("article")).to_contain_text("fails crux check")
    page.get_by_role("button", name="Accept").click()
    expect(page.get_by_role("heading", name="Nothing to review")).to_be_visible()
    expect(page.locator("#lock")).to_contain_text("crm differs from crux.lock")
    page.get_by_role("button", name="Undo").click()

    lock.write_text("<<<<<<< HEAD\n")
    expect(page.locator("#lock-problem")).to_contain_text("crux.lock")
    expect(page.locator("#lock")).to_be_visible()
    Lock({"crm": to_locked_tools(after)}).write(lock)
    expect(page.locator("#lock, #lock-problem, .top .count")).to_have_count(0)
    page.get_by_role("link", name="Reviewed").click()
    expect(page.locator("article")).to_contain_text("in crux.lock")


def test_accept_takes_one_card_and_keeps_the_focus(page, site):
    site.send(*spans_of(by_runtime([tool(f"tool_{n}") for n in range(at + 1)], at) for at in range(13)))
    page.goto(f"{site.url}/drift")
    accept = page.get_by_role("button", name="Accept")
    accept.first.dblclick(delay=150)
    expect(page.get_by_role("button", name="Undo")).to_be_focused()
    assert site.api("/drift")["reviewed_count"] == 1
    page.keyboard.press("Enter")
    expect(accept).to_have_count(10)
    expect(accept.first).to_be_focused()

    page.get_by_role("link", name="Next").click()
    for left in (1, 0):
        accept.first.click()
        expect(accept).to_have_count(left)
    expect(page.get_by_text("Nothing to review")).to_have_count(0)
    page.goto(f"{site.url}/drift?page=2")
    expect(accept).to_have_count(10)
