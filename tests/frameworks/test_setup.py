"""The lines that Setup and the docs give for a framework are those that its captures were recorded with."""

from pathlib import Path

import pytest

from crux_local.web.setup import FRAMEWORKS

AGENTS = Path(__file__).parent / "recording" / "agents"
DOCS = Path(__file__).parents[2] / "docs" / "sending-data.md"


@pytest.mark.parametrize("framework", FRAMEWORKS, ids=lambda framework: framework.id)
def test_every_line_was_run_and_is_documented(framework):
    [agent] = AGENTS.glob(f"with_{framework.id.replace('-', '_')}.*")
    for line in framework.code.splitlines():
        if not line.startswith("//"):
            assert line in agent.read_text()
            assert line in DOCS.read_text()
