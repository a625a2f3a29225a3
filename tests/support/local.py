"""A real pipeline, database and reader in the test's own process, and the fixtures that make them."""

import json
from contextlib import ExitStack, closing
from itertools import count
from pathlib import Path

import msgspec
import pytest

from crux_local.ingest.formats import crux_records
from crux_local.ingest.pipeline import Pipeline
from crux_local.privacy.settings import PrivacySettings, parse_capture
from crux_local.store import run_queries
from crux_local.store.run_queries import RunFilter
from crux_local.views import catalog, drift, otlp_export, run_detail, run_list
from crux_local.views.lists import LARGEST_PAGE
from crux_local.views.reader import Reader
from crux_local.views.server import server_detail
from tests.support.crux_runs import record_batch
from tests.support.spans import protobuf


class Local:
    """A database with a pipeline in front of it and the views behind."""

    def __init__(self, path: Path, capture=""):
        self.path = path
        self.pipeline = Pipeline(path, PrivacySettings(parse_capture(capture)))
        self.reader = Reader(path)

    def close(self):
        self.reader.close()
        self.pipeline.close()

    def post(self, body, encoding="json"):
        return self.pipeline.traces(body, encoding).result()

    def send(self, *spans):
        receipt = self.post(protobuf(spans), "protobuf")
        assert not receipt.rejected
        return receipt

    def send_records(self, records):
        body = record_batch(records)
        return self.pipeline.records(crux_records.decode_batch(body), len(body)).result()

    def send_updates(self, *updates):
        for update in updates:
            self.pipeline.index_update(json.dumps(update).encode()).result()

    def view(self, function, *arguments, **options):
        with self.reader.snapshot():
            return function(self.reader, *arguments, **options)

    def runs(self, **wanted):
        """The runs that match, oldest first."""
        found = self.view(run_list.list_runs, RunFilter(**wanted), limit=LARGEST_PAGE).runs
        return sorted(found, key=lambda run: (run.started_at, run.id))

    def run(self, run_id=None, span=""):
        """The run with this id, or without an id the only run."""
        if run_id is None:
            [run_id] = [run.id for run in self.runs()]
        return self.view(run_detail.run_detail, run_id, span)

    def steps(self, run_id=None):
        """A line for each step, such as `call ok crm search`."""
        parts = ((step.phase, step.status, step.server, step.tool) for step in self.run(run_id).steps)
        return [" ".join(filter(None, each)) for each in parts]

    def server(self, server):
        return self.view(server_detail, server)

    def servers(self):
        return {server.id: server.status for server in self.view(catalog.catalog).servers}

    def tools(self, server):
        return {each.remote_name: each.availability for each in self.server(server).tools}

    def drift(self):
        return self.view(drift.drift_feed).changes

    def totals(self):
        """The number of runs, and of spans."""
        return run_queries.totals(self.reader.db)

    def everything(self):
        """All that the views show, to compare two databases by."""
        runs = [(summary, self.run(summary.id)) for summary in self.runs()]
        opened = [self.view(run_detail.open_spans, run.id, [span.key for span in run.spans]) for _, run in runs]
        servers = [self.server(server) for server in self.servers()]
        shown = {"runs": runs, "opened": opened, "servers": servers, "drift": self.drift(), "totals": self.totals()}
        return json.loads(msgspec.json.encode(shown))

    def export(self, *ids):
        """The lines that `crux export` would write."""
        with self.reader.snapshot() as reader:
            rows = otlp_export.chosen_runs(reader, ids, RunFilter())
            return list(otlp_export.otlp_lines(reader, rows, whole_catalog=not ids))

    def stored_bytes(self):
        """Every byte of the database, its WAL included."""
        return b"".join(file.read_bytes() for file in self.path.parent.glob(f"{self.path.name}*"))


@pytest.fixture
def new_local(tmp_path):
    """Makes a `Local` with a database of its own."""
    numbers = count()
    with ExitStack() as stack:
        yield lambda capture="": stack.enter_context(closing(Local(tmp_path / f"{next(numbers)}-local.db", capture)))


@pytest.fixture
def local(new_local):
    return new_local()
