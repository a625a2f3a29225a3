"""An editor that has a tap is a consumer in the Catalog."""

from contextlib import ExitStack

from tests.support.servers import Mock, wait_until
from tests.tap.conftest import HELLO, Taps
from tests.web.test_pages import words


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
