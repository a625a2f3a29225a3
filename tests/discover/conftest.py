import asyncio

import pytest

from crux_local.project.config import Server
from crux_local.project.discovery import discover
from crux_local.runtime import mcp_source
from tests.support.recorded import Recorded


@pytest.fixture
def recorded():
    return Recorded()


@pytest.fixture
def discover_one(recorded):
    def run(transport, **options):
        source = mcp_source(id="crm", transport=transport, **options)
        return asyncio.run(discover([Server(source)], recorded.provider))[0]

    return run
