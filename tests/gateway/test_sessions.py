"""When the servers of a client's session are started and closed."""

import anyio
import mcp_types as types
import pytest

from crux_local.gateway import session_manager
from tests.gateway.harness import RawClient, eventually

pytestmark = pytest.mark.anyio

NEWER_ERA = {types.PROTOCOL_VERSION_META_KEY: "2026-07-28", types.CLIENT_CAPABILITIES_META_KEY: {}}


async def test_the_servers_of_a_client_that_went_quiet_are_closed_and_come_back_with_it(project, monkeypatch):
    crm = project.server("crm")
    async with project.serving() as manager:
        client = RawClient(manager, is_remote=True)
        await client.start()
        await client.request("tools/list")
        monkeypatch.setattr(session_manager, "IDLE_SECS", 0)
        await eventually(lambda: not crm.survivors)
        assert (await client.request("tools/call", name="echo"))["content"] == [{"type": "text", "text": "{}"}]
    assert len(crm.pids) == 2


async def test_a_client_that_came_and_went_at_once_still_delays_the_gateways_own_connection(project, monkeypatch):
    monkeypatch.setattr(session_manager, "FIRST_CLIENT_SECS", 0)
    monkeypatch.setattr(session_manager, "NEXT_CLIENT_SECS", 600)
    project.server("crm")
    project.set(startup_wait_secs=0)
    async with project.serving() as manager:
        client = RawClient(manager)
        await client.start()
        await client.connection.close()
        await anyio.sleep(0.6)  # The gateway looks at its sessions twice a second.
        assert manager.connected == []


async def test_a_probe_that_the_client_gives_up_on_starts_no_second_copy_of_a_server(project, monkeypatch):
    monkeypatch.setattr(session_manager, "FIRST_CLIENT_SECS", 0)
    crm = project.server("crm")
    async with project.serving() as manager:
        # The probe has to wait until the gateway's own connection has closed, and the handshake comes meanwhile.
        await project.reaches("crm", "connected")
        client = RawClient(manager)
        probe = {"jsonrpc": "2.0", "id": "probe", "method": "server/discover", "params": {"_meta": NEWER_ERA}}
        probing = client.connection.receive(probe)
        await client.start()
        await probing
        await client.request("tools/list")
        assert len(crm.survivors) == 1


async def test_a_client_that_returns_while_its_idle_session_closes_leaves_no_server_behind(project, monkeypatch):
    crm = project.server("crm", stubborn=True)
    async with project.serving() as manager:
        client = RawClient(manager, is_remote=True)
        await client.request("tools/list", _meta=NEWER_ERA)
        with monkeypatch.context() as patch:
            patch.setattr(session_manager, "IDLE_SECS", 0)
            await eventually(lambda: not manager.connected)
        crm.change(stubborn=False)
        assert "content" in await client.request("tools/call", name="echo", _meta=NEWER_ERA)
    assert crm.survivors == []
