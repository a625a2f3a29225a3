"""A tap sends the token of `crux login`, renews it, and never stores it."""

import json
from contextlib import ExitStack

from crux_local.project.attaching.plans import plan_attach
from tests.tap.conftest import Taps


def test_a_server_can_be_attached_once_it_is_signed_in_to(project, provider):
    config = project.folder / "servers.json"
    config.write_text(json.dumps({"mcpServers": {"crm": {"url": provider.url}}}))
    assert not plan_attach(config, project.folder).has_changes
    project.login()
    assert plan_attach(config, project.folder).has_changes


def test_a_token_that_is_renewed_during_a_call_is_masked_in_its_result(project, provider):
    project.login()
    with ExitStack() as stack:
        taps = Taps(project.folder, stack)
        client = taps.start("--url", provider.url, "--capture", "errors,payloads").connect()
        provider.access.clear()
        assert client.call("whoami")["result"]
        client.close()
    stored = taps.stored_text()
    assert "you sent ••• and may renew it with •••" in stored
    assert provider.refreshes == 1
    assert [secret for secret in provider.secrets if secret in stored] == []
