"""`tests/formats/crux.lock` was written by the first release. Never rewrite it: add a file for a new version."""

from pathlib import Path

from crux_local.project.lock import Lock, read_lock, to_locked_tools

RELEASED = Path(__file__).parents[1] / "formats" / "crux.lock"
SEARCH = {
    "name": "search_customer",
    "title": "Search",
    "description": "Find a café's customers.\u200b",
    "annotations": {"readOnlyHint": True},
    "inputSchema": {
        "type": "object",
        "properties": {"query": {"type": "string"}, "plan": {"enum": ["team", "starter"]}},
        "required": ["query", "plan"],
    },
    "outputSchema": {"type": "object", "properties": {"count": {"type": "integer"}}},
    "_meta": {"owner": "sales"},
}
PING = {"name": "ping", "inputSchema": {"type": "object"}}


def test_a_released_lock_still_vouches_for_its_tools_and_no_others():
    lock = read_lock(RELEASED)
    assert {id: list(tools) for id, tools in lock.servers.items()} == {"crm": ["ping", "search_customer"], "empty": []}
    assert [lock.describe_mismatch("crm", tool) for tool in (SEARCH, PING)] == [None, None]
    assert "_meta" in lock.describe_mismatch("crm", SEARCH | {"_meta": {"owner": "support"}})
    assert "description" in lock.describe_mismatch("crm", SEARCH | {"description": "Find a café's customers."})


def test_the_same_tools_are_still_written_the_same():
    assert Lock({"empty": {}, "crm": to_locked_tools([SEARCH, PING])}).text() == RELEASED.read_text(encoding="utf-8")
