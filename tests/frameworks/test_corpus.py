"""Captures of another task, with other servers."""

import gzip
from collections import Counter

import pytest

from tests.frameworks.test_inference import discover
from tests.support.corpus import CORPUS, needs_corpus
from tests.support.spans import tool


@needs_corpus
@pytest.mark.parametrize("framework", ["langgraph", "openai-agents", "pydantic-ai", "strands", "vercel-ai"])
def test_six_mcp_calls_of_which_three_failed(local, framework):
    local.post(gzip.decompress((CORPUS / "frameworks" / f"{framework}.pb.gz").read_bytes()), "protobuf")
    [listed] = local.runs()
    assert sum(step.is_mcp for step in local.run().steps if step.phase == "call") == 6
    discover(local, "orders", [tool("get_order"), tool("refund")])
    discover(local, "files", [tool("read_text_file")])

    run = local.run(listed.id)
    assert (run.status, run.tokens.model_calls, run.tokens.input, run.tokens.output) == ("error", 7, 7000, 140)
    remote = [("orders", "get_order"), ("orders", "refund"), ("files", "read_text_file")]
    expected = [(*each, status) for each in remote for status in ("ok", "error")] + [(None, "local_add", "ok")]
    calls = [(step.server, step.tool, step.status) for step in run.steps if step.phase == "call"]
    assert Counter(calls) == Counter(expected)
