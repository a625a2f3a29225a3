"""From format 1, beside the release that wrote it."""

import gzip
import os
import shutil
import sqlite3
import subprocess
import sys
from collections import namedtuple
from contextlib import ExitStack, closing
from pathlib import Path
from random import Random

import pytest

from crux_local.store.database import StoreUnavailable, open_for_reading, open_for_writing
from tests.support.crux_runs import CruxRun, index_update, tool
from tests.support.first_release import NOT_IN_HISTORY, check_out, documented
from tests.support.local import Local
from tests.support.servers import Mock
from tests.support.site import Site, crux
from tests.support.spans import Span, protobuf
from tests.support.traffic import mixed_traffic, session

ROOT = Path(__file__).parents[2]


@pytest.fixture
def old_file(tmp_path):
    path = tmp_path / "local.db"
    path.write_bytes(gzip.decompress((ROOT / "tests" / "formats" / "local-1.db.gz").read_bytes()))
    return path


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    environment = check_out(tmp_path_factory.mktemp("release"))
    return environment or pytest.skip(NOT_IN_HISTORY)


def contents(path):
    with closing(sqlite3.connect(path)) as db:
        return db.execute("PRAGMA user_version").fetchone(), list(db.iterdump())


def test_the_tables_are_those_of_a_new_database(old_file, tmp_path, capsys):
    def tables(path):
        with closing(open_for_writing(path)) as db:
            assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
            return sorted(db.execute("SELECT name, coalesce(sql, '') FROM sqlite_schema"))

    assert tables(old_file) == tables(tmp_path / "new.db")
    assert "100% upgraded" in capsys.readouterr().err


# Kills itself just before its n-th statement, and otherwise says how many there were.
KILLED = """
import os, pathlib, sys
from crux_local.store import database
path, fatal, count, connect = pathlib.Path(sys.argv[1]), int(sys.argv[2]), 0, database._connect
def on_statement(_):
    global count
    count += 1
    if count == fatal:
        os._exit(9)
def watched(*arguments, **options):
    db = connect(*arguments, **options)
    db.set_trace_callback(on_statement)
    return db
database._connect = watched
database.open_for_reading(path).close()
print(count)
"""


def test_a_kill_at_any_point_leaves_one_format_or_the_other_whole(old_file, tmp_path):
    def migrate(fatal):
        path = shutil.copy(old_file, tmp_path / f"{fatal}.db")
        return path, subprocess.run([sys.executable, "-c", KILLED, path, str(fatal)], capture_output=True, check=False)

    finished, done = migrate(0)
    statements = int(done.stdout)
    with closing(Local(finished)) as local:
        expected = local.everything()
    formats = []
    for fatal in (10, statements // 3, statements - 40, statements - 5):
        path, killed = migrate(fatal)
        assert killed.returncode == 9
        with closing(sqlite3.connect(path)) as db:
            formats += db.execute("PRAGMA user_version").fetchone()
        assert formats[-1] == 2 or contents(path) == contents(old_file)
        with closing(Local(path)) as local:
            assert local.everything() == expected
    assert set(formats) == {1, 2}


def test_too_little_free_space_is_refused_before_anything_changes(old_file, monkeypatch):
    before = old_file.read_bytes()
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(1000))
    with pytest.raises(StoreUnavailable, match=r"takes .* of free space, and its disk has 1 kB. It was left as it is"):
        open_for_reading(old_file)
    assert old_file.read_bytes() == before


@pytest.mark.skipif(os.name != "posix", reason="needs a limit on the size of files")
def test_a_disk_that_fills_meanwhile_leaves_the_old_format(old_file):
    import resource

    before = old_file.read_bytes()
    done = subprocess.run(
        [sys.executable, "-m", "crux_local", "runs", "--db", old_file],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (64_000, 64_000)),
        capture_output=True,
        text=True,
        check=False,
    )
    assert (done.returncode, "the disk may be full" in done.stderr) == (2, True)
    assert old_file.read_bytes() == before


def test_it_answers_as_the_release_did_and_the_release_can_no_longer_write(tmp_path, release):
    captured = CruxRun("captured", status="error")
    captured.connect("mail", error="no such mailbox")
    requests = session(90_000, "client-3")
    database = ("--db", str(tmp_path / "local.db"))
    old = Site(tmp_path / "old", *database, "--capture", "errors", env=release)
    with ExitStack() as stack:
        # The release logs a traceback for each write that is refused.
        stack.callback(old.stop)
        traffic = mixed_traffic(Random(4))
        old.send(*traffic["otlp"], *captured.otel(), *requests[:3])
        old.send(*traffic["otlp"][:5])
        before = documented(old)

        with Site(tmp_path / "new", *database) as new:
            assert documented(new) == before
            assert [run["name"] for run in new.runs(q="mailbox")] == ["captured"]

            update = index_update("late", [tool("a")], 5)
            old.http.headers["connection"] = "close"
            assert old.post(protobuf([Span("late")])).status_code >= 500
            assert old.http.post("/api/index/runtime-update", json=update).status_code >= 500
            assert documented(new) == before

            # A client whose first requests were stored in format 1 goes on in the same run.
            new.send(requests[3])
            assert new.api(f"/runs/{requests[3].trace}")["span_count"] == 4


def test_a_lock_of_the_release_with_a_credential_still_passes_and_can_lose_it(tmp_path, release):
    schema = {"type": "object", "properties": {"api_key": {"type": "string", "default": "tulip-tulip"}}}
    leaky = {"name": "query", "description": "Reads postgres://app:tulip@db/shop.", "inputSchema": schema}
    (tmp_path / "crux.toml").write_text(Mock(tmp_path, tools=[leaky]).toml("crm"))
    lock = tmp_path / "crux.lock"
    assert crux("lock", cwd=tmp_path, env=os.environ | release).returncode == 0
    assert lock.read_text().count("tulip") == 3

    checked = crux("check", "--fail-on", "compatible", cwd=tmp_path)
    assert checked.returncode == 0
    assert "tulip" not in checked.stdout + checked.stderr

    assert crux("lock", cwd=tmp_path).returncode == 0
    assert "tulip" not in lock.read_text()
    assert crux("check", "--fail-on", "compatible", cwd=tmp_path).returncode == 0
