"""What people do to the database's file while something is writing to it."""

import shutil
import sqlite3
import time
from contextlib import closing

import pytest

from crux_local.ingest.pipeline import Pipeline
from crux_local.store import database, writer
from crux_local.store.database import StoreUnavailable, checkpoint, files_of, open_for_writing
from tests.support.crux_runs import CruxRun, tool
from tests.support.local import Local
from tests.support.servers import wait_until
from tests.support.spans import Span, protobuf


@pytest.fixture
def local(tmp_path):
    with closing(Local(tmp_path / ".crux" / "local.db")) as local:
        yield local


@pytest.fixture
def stays_open(monkeypatch):
    monkeypatch.setattr(writer, "_IDLE_SECONDS", 60)


def names_in(path):
    with closing(sqlite3.connect(path)) as db:
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        return sorted(name for (name,) in db.execute("SELECT DISTINCT name FROM runs"))


def wait_until_closed(path):
    deadline = time.monotonic() + 30
    while files_of(path).wal.exists():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def other_database(path, tools):
    run = CruxRun("other")
    run.discover("crm", [tool(name) for name in tools])
    with closing(Local(path)) as other:
        other.send(*run.otel(), *(Span("other") for _ in range(300)))
        other.send_updates(*run.updates)
    return path


@pytest.mark.parametrize("what", ["folder", "file", "file and its log"])
def test_after_a_deletion_spans_go_to_a_new_database(local, stays_open, what):
    local.send(Span("before"))
    assert [run.name for run in local.runs()] == ["before"]
    if what == "folder":
        shutil.rmtree(local.path.parent)
    for file in {"folder": (), "file": [local.path], "file and its log": files_of(local.path)}[what]:
        file.unlink()
    assert local.runs() == []

    local.send(Span("after"))
    assert local.run().name == "after"
    local.close()
    assert names_in(local.path) == ["after"]
    assert (local.path.parent / ".gitignore").exists()


def test_a_deletion_during_a_write_is_not_acknowledged(local):
    with pytest.raises(StoreUnavailable, match="deleted or replaced during the write"):
        local.pipeline.writer.submit(lambda _: shutil.rmtree(local.path.parent)).result()


def test_a_file_that_is_moved_away_keeps_its_runs_and_its_replacement_is_not_damaged(local, stays_open, tmp_path):
    replacement = other_database(tmp_path / "other.db", ["a"])
    local.send(Span("before"))
    local.path.rename(tmp_path / "moved.db")
    replacement.rename(local.path)

    local.send(Span("after"))
    local.close()
    assert (names_in(tmp_path / "moved.db"), names_in(local.path)) == (["before"], ["after", "other"])


def test_when_idle_the_file_alone_is_whole_and_can_be_overwritten(local, tmp_path):
    run = CruxRun("before")
    run.discover("crm", [tool("old")])
    local.send(*run.otel())
    local.send_updates(*run.updates)
    assert local.tools("crm") == {"old": "active"}
    wait_until_closed(local.path)

    shutil.copyfile(local.path, tmp_path / "backup.db")
    shutil.copyfile(other_database(tmp_path / "other.db", ["new"]), local.path)
    assert local.tools("crm") == {"new": "active"}
    local.send(Span("after"))
    assert (names_in(tmp_path / "backup.db"), names_in(local.path)) == (["before"], ["after", "other"])


def test_a_lazy_pipeline_starts_on_an_unusable_file_and_writes_once_it_is_gone(tmp_path):
    path = tmp_path / "local.db"
    path.write_text("notes " * 100)
    with closing(Pipeline(path, lazy=True)) as pipeline:
        with pytest.raises(StoreUnavailable, match="not a SQLite database"):
            pipeline.traces(protobuf([Span()]), "protobuf").result()
        path.unlink()
        pipeline.traces(protobuf([Span("later")]), "protobuf").result()
    assert names_in(path) == ["later"]


def test_an_old_sqlite_is_named_with_the_version_needed(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 31, 1))
    monkeypatch.setattr(sqlite3, "sqlite_version", "3.31.1")
    with pytest.raises(StoreUnavailable, match=r"needs SQLite 3\.37 or later, and this Python has 3\.31\.1"):
        Pipeline(tmp_path / "local.db")


def test_no_writer_can_start_the_wal_again_while_a_checkpoint_begins(tmp_path, monkeypatch):
    """That is the moment of SQLite's WAL-reset bug. A WAL that has started again has other salts in its header."""
    path = tmp_path / "local.db"
    with closing(open_for_writing(path)) as other:
        assert other.execute("PRAGMA wal_autocheckpoint").fetchone() == (0,)
        salts = []

        def race(statement):
            if "wal_checkpoint" in statement:
                other.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
                other.execute("UPDATE totals SET commits = commits + 1")
                salts.append(files_of(path).wal.read_bytes()[16:24])

        def watched(*arguments, connect=database._connect, **options):
            db = connect(*arguments, **options)
            db.set_trace_callback(race)
            return db

        before = files_of(path).wal.read_bytes()[16:24]
        monkeypatch.setattr(database, "_connect", watched)
        checkpoint(path)
        race("wal_checkpoint with nothing to hold the WAL")
        assert salts[0] == before != salts[1]


def test_the_wal_stays_small_under_steady_writing(tmp_path, stays_open, monkeypatch):
    # Both are read when the database is opened.
    monkeypatch.setattr(database, "WAL_BYTES", 500_000)
    monkeypatch.setattr(database, "_CHECKPOINT_SECONDS", 0)
    with closing(Local(tmp_path / "local.db")) as local:
        for _ in range(150):
            local.send(*(Span() for _ in range(20)))
        assert files_of(local.path).wal.stat().st_size < 8_000_000
        assert local.totals() == (3000, 3000)


def test_another_process_can_write_while_a_request_is_decoded(local):
    def decode(_receipt):
        with closing(sqlite3.connect(local.path, timeout=0)) as other:
            other.execute("BEGIN IMMEDIATE")
        return []

    assert local.pipeline.reports(decode).result().spans == 0


def test_the_writer_is_not_idle_during_a_long_job(local):
    def long_job(_db):
        time.sleep(0.05)
        return local.pipeline.writer.seconds_idle

    assert local.pipeline.writer.submit(long_job).result() == 0
    wait_until(lambda: local.pipeline.writer.seconds_idle > 0)
