"""A gateway that is running follows `crux login` at once, however far off its next attempt is."""

import anyio
import pytest

from tests.gateway.harness import Project, eventually

pytestmark = pytest.mark.anyio


def gateway_for(project, provider, rules=""):
    gateway = Project(project.folder)
    gateway.add(provider.toml().replace('name = "crm"', f'name = "crm"\n{rules}'))
    gateway.set(retry_secs=300, check_secs=300)
    return gateway


@pytest.mark.parametrize("rules", ["", "auto_reconnect = false"])
async def test_the_tools_arrive_after_the_first_sign_in(project, provider, rules):
    gateway = gateway_for(project, provider, rules)
    async with gateway.session() as session:
        assert await session.names() == []
        assert "crux login crm" in (await gateway.reaches("crm", "failed")).diagnosis.fix
        await anyio.to_thread.run_sync(project.login)
        await eventually(lambda: session.notices, seconds=10)
        assert not (await session.call("whoami")).is_error
        await gateway.reaches("crm", "connected", diagnosis=None)


async def test_a_call_straight_after_signing_in_again_works(project, provider):
    gateway = gateway_for(project, provider)
    await anyio.to_thread.run_sync(project.login)
    async with gateway.session() as session:
        assert not (await session.call("whoami")).is_error
        provider.access.clear()
        provider.refresh.clear()
        assert (await session.call("whoami")).is_error
        await gateway.reaches("crm", "failed")

        # The sign-in that has ended is still saved, and must not bring the next attempt forward.
        attempts = len(gateway.steps("connect"))
        assert (await session.call("whoami")).is_error
        assert len(gateway.steps("connect")) == attempts

        await anyio.to_thread.run_sync(project.login)
        assert not (await session.call("whoami")).is_error
