"""A database of each format, with what it showed then. Once a format is released, its files never change."""

import gzip
import json
from contextlib import closing
from pathlib import Path

import pytest

from crux_local.store.schema import FORMAT_VERSION
from crux_local.views.drift import drift_feed
from tests.support.local import Local
from tests.support.spans import Span

FORMATS = Path(__file__).parents[1] / "formats"


def summary(local):
    shown = local.everything()
    runs = {
        run["id"]: {
            "summary": f"{listed['name']} {listed['status']} {listed['started_at']} {listed['span_count']}",
            "steps": "; ".join(local.steps(run["id"])),
            "attributes": sum(len(span["attributes"]) + len(span["withheld"]) for span in opened),
        }
        for (listed, run), opened in zip(shown["runs"], shown["opened"], strict=True)
    }
    tools = {
        f"{server['id']} {tool['name']}": f"{tool['availability']} {tool['input_fingerprint']}"
        for server in shown["servers"]
        for tool in server["tools"]
    }
    drift = local.view(drift_feed)
    reviews = {"to review": drift.counts, "reviewed": drift.reviewed_count}
    return {"runs": runs, "servers": local.servers(), "tools": tools, "drift": reviews}


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_it_opens_whole_and_takes_more(tmp_path, version):
    path = tmp_path / "local.db"
    path.write_bytes(gzip.decompress((FORMATS / f"local-{version}.db.gz").read_bytes()))
    with closing(Local(path)) as local:
        held = json.loads((FORMATS / f"local-{version}.json").read_text("utf-8"))
        assert summary(local) == held
        local.send(Span())
        assert len(local.runs()) == len(held["runs"]) + 1
