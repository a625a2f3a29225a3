import pytest

from crux_local.runtime import mcp_source, prompt
from tests.support.mock_server import tool
from tests.support.recorded import Recorded
from tests.support.servers import Mock


@pytest.fixture
def recorded():
    return Recorded()


@pytest.fixture
def crm(tmp_path):
    """A server that counts its calls."""
    return Mock(tmp_path, tools=[tool("search"), tool("update")])


@pytest.fixture
def support(crm, recorded):
    """Makes a prompt over `crm`, with these policies and middleware."""

    def make(*middleware, source=None, **options):
        source = {"id": "crm", "transport": crm.transport(), "prefix": "crm_"} | (source or {})
        return prompt(
            id="support",
            use=[mcp_source(**source)],
            middleware=middleware,
            tracer_provider=recorded.provider,
            **options,
        )

    return make
