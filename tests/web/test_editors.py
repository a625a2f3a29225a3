"""An editor that has a tap is a consumer in the Catalog, and each of its sessions is a run."""

from contextlib import ExitStack

import pytest

from tests.support.servers import Mock, wait_until
from tests.support.site import words
from tests.tap.conftest import HELLO, Taps


def list_tools_as(editor, taps, mock, server):
    client = taps.of_mock(mock, id=server)
    client.request("initialize", **HELLO | {"clientInfo": {"name": editor, "version": "1"}})
    client.send(method="notifications/initialized")
    client.request("tools/list")
    client.close()


def test_tapped_editors_are_among_those_who_use_a_server(site, tmp_path):
    mock = Mock(tmp_path)
    with ExitStack() as stack:
        taps = Taps(site.folder, stack)
        list_tools_as("cursor", taps, mock, "files")
        list_tools_as("claude-code", taps, mock, "files")
        list_tools_as("cursor", taps, mock, "notes")

    def uses():
        relations = site.api("/catalog")["relations"]
        return {(each["user"]["kind"], each["user"]["id"]): each["servers"] for each in relations}

    wait_until(lambda: uses() == {("editor", "claude-code"): ["files"], ("editor", "cursor"): ["files", "notes"]})
    assert "The editor cursor uses files, notes through a tap" in words(site.page("/catalog"))
    assert "claude-code editor, through a tap" in words(site.page("/catalog/files"))
    assert site.api("/catalog/files")["tools"][0]["used_by"] == ["claude-code", "cursor"]


@pytest.mark.parametrize(
    ("good_calls", "server_exits", "shown"),
    [(3, False, "partly failed"), (0, False, "failed"), (3, True, "failed")],
)
def test_a_session_is_shown_as_failed_only_if_its_server_did_not_work(site, tmp_path, good_calls, server_exits, shown):
    with ExitStack() as stack:
        taps = Taps(site.folder, stack)
        client = taps.of_mock(Mock(tmp_path, exit_on={"ping": 1})).connect()
        client.call(reply={"isError": True, "content": []})
        for _ in range(good_calls):
            client.call()
        if server_exits:
            client.ask("ping")
            client.process.wait(timeout=30)
        client.close()
        taps.expect("SELECT count(*) FROM spans WHERE parent_id IS NULL", [(1,)])
    [run] = site.runs(status="error")
    assert f"Started {shown} editor → files" in words(site.page("/"))
    assert f"editor → files {shown} Copy" in words(site.page(f"/runs/{run['id']}"))
