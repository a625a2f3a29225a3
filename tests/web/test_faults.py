import json
import resource
import sqlite3
from contextlib import closing
from itertools import count
from random import Random
from urllib.parse import quote

import pytest

from tests.support.crux_runs import CruxRun, record_batch, tool
from tests.support.kills import check_what_survived, kill_once
from tests.support.site import JSON, PROTOBUF, crux
from tests.support.spans import Span, otlp_json, protobuf


def test_every_acknowledged_span_survives_a_kill(tmp_path):
    random, clock, acknowledged = Random(8), count(), {}
    for _ in range(4):
        kill_once(tmp_path, random, clock, acknowledged)
    check_what_survived(tmp_path, acknowledged)


def test_a_held_lock_is_retryable_and_pages_still_answer(site):
    span = Span()
    with closing(sqlite3.connect(site.startup["database"], isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        busy = site.post(protobuf([span]))
        assert (busy.status_code, busy.headers["retry-after"]) == (503, "1")
        assert "locked by another process" in site.page("/setup")
    site.send(span)
    assert len(site.runs()) == 1


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux's limit on another process's files")
def test_a_full_disk_is_retryable_and_loses_nothing(site):
    def limit_files(size):
        resource.prlimit(site.process.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    site.send(Span("before"))
    batch = [Span("during", {"n": n}) for n in range(5000)]
    limit_files(400_000)
    full = site.post(protobuf(batch))
    assert (full.status_code, b"disk" in full.content) == (503, True)
    assert site.api("/status")["spans"] == 1
    limit_files(resource.RLIM_INFINITY)
    site.send(*batch)
    assert site.api("/status")["spans"] == 5001


@pytest.mark.parametrize("command", [["local", "--no-open", "--port", "0"], ["runs"], ["catalog"]])
def test_a_file_that_cannot_be_read_is_named_and_left_alone(tmp_path, command):
    corrupt, newer = tmp_path / "corrupt.db", tmp_path / "newer.db"
    corrupt.write_bytes(b"not a database" * 100)
    with closing(sqlite3.connect(newer)) as db:
        db.execute("PRAGMA user_version = 999")
    for path, said in ((corrupt, "corrupt"), (newer, "newer version")):
        before = path.read_bytes()
        result = crux(*command, "--db", path, cwd=tmp_path, timeout=60)
        assert result.returncode == 2 and said in result.stderr.replace(str(path), "")
        assert path.read_bytes() == before


def test_damaged_bodies_never_cause_a_server_error(site):
    run = CruxRun()
    run.discover("crm", [tool("search", q="string")])
    run.call("crm", "search")
    samples = [
        (protobuf(run.otel()), "/v1/traces", PROTOBUF),
        (otlp_json(run.otel()), "/v1/traces", JSON),
        (record_batch(run.records()), "/api/observability/records", JSON),
        (json.dumps(run.updates[0]).encode(), "/api/index/runtime-update", JSON),
    ]
    random, answers = Random(3), set()
    for body, path, headers in samples * 60:
        damaged = bytearray(body)
        for _ in range(random.randint(1, 3)):
            damaged[random.randrange(len(damaged))] = random.choice(b'0129ae"\\\x00\xff')
        answers.add(site.post(bytes(damaged), path, headers).status_code)
    assert answers == {200, 202, 204, 400}
    for each in site.runs(limit=1000):
        site.page("/runs/" + quote(each["id"], safe=""))
    assert site.page("/catalog") and site.page("/drift")
