"""When the database cannot be used, the message says why, and nothing is lost or overwritten."""

import os
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from crux_local.errors import CruxError
from crux_local.ingest.pipeline import Pipeline
from crux_local.ingest.recorder import Recorder
from crux_local.privacy.settings import PrivacySettings
from crux_local.store import database, writer
from crux_local.store.database import StoreUnavailable
from crux_local.views.reader import Reader
from tests.support.crux_runs import CruxRun, tool
from tests.support.local import Local
from tests.support.spans import Span


@pytest.fixture(autouse=True)
def short_wait_for_locks(monkeypatch):
    monkeypatch.setattr(database, "LOCK_WAIT_SECONDS", 0.05)
    # A pragma that a test sets lasts only as long as the connection.
    monkeypatch.setattr(writer, "_IDLE_SECONDS", 60)


@contextmanager
def locked(path):
    with closing(sqlite3.connect(path, isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        yield


def set_pragma(local, pragma):
    local.pipeline.writer.submit(lambda db: db.execute(f"PRAGMA {pragma}").fetchall()).result()


def test_success_comes_only_after_the_commit(local):
    for count in range(1, 30):
        local.send(Span())
        assert local.totals() == (count, count)


def test_a_held_lock_is_retryable_and_reading_goes_on(local):
    local.send(Span("first"))
    with locked(local.path):
        with pytest.raises(StoreUnavailable, match="locked by another process"):
            local.send(second := Span("second"))
        assert local.run().name == "first"
    local.send(second)
    assert local.totals() == (2, 2)


def test_a_full_disk_keeps_none_of_the_batch_and_all_that_came_before(local):
    local.send(Span("first"))
    run = CruxRun()
    run.discover("crm", [tool("search")])
    batch = run.otel() + [Span(attributes={"n": n}) for n in range(1000)]
    set_pragma(local, "max_page_count = 1")
    with pytest.raises(StoreUnavailable, match="the disk is full"):
        local.send(*batch)
    assert (local.totals(), local.servers()) == ((1, 1), {})

    set_pragma(local, "max_page_count = 1000000")
    local.send(*batch)
    assert (local.totals(), local.run(run.id).selected.attributes["crux.run.id"]) == ((1002, 1004), run.id)
    assert local.reader.db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def test_a_full_queue_is_retryable(local, monkeypatch):
    monkeypatch.setattr(writer, "QUEUE_JOBS", 2)
    started, release = threading.Event(), threading.Event()
    local.pipeline.writer.submit(lambda _: started.set() or release.wait())
    started.wait()
    waiting = [local.pipeline.traces(b"[]", "json") for _ in range(2)]
    with pytest.raises(StoreUnavailable, match="queue is full"):
        local.post(b"[]")
    release.set()
    assert [each.result().spans for each in waiting] == [0, 0]


def test_a_fault_in_catching_up_does_not_stop_the_writer(tmp_path, caplog):
    failed = threading.Event()
    with closing(writer.Writer(tmp_path / "local.db", lambda _: failed.set() or 1 / 0)) as running:
        failed.wait()
        assert running.submit(lambda _: "written").result(10) == "written"
    assert "ZeroDivisionError" in caplog.text


def test_a_folder_that_cannot_be_made(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(CruxError, match=r"cannot create the database .* Pass --db"):
        Pipeline(tmp_path / "file" / "local.db")


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
def test_a_read_only_folder():
    script = """
import os, pathlib, sys
from crux_local.ingest.pipeline import Pipeline
from crux_local.errors import CruxError
if os.getuid() == 0:
    os.setuid(65534)  # permissions do not bind root
for name in ("local.db", "new.db"):
    try:
        Pipeline(pathlib.Path(sys.argv[1], name))
    except CruxError as error:
        print(error)
"""
    with TemporaryDirectory() as folder:
        Pipeline(path := Path(folder, "local.db")).close()
        before = path.read_bytes()
        path.chmod(0o444)
        path.parent.chmod(0o555)
        done = subprocess.run([sys.executable, "-c", script, folder], capture_output=True, text=True, check=True)
        existing, new = done.stdout.splitlines()
        assert "writable, or pass --db" in existing
        assert new.endswith("Permission denied. Pass --db")
        assert path.read_bytes() == before


def newer(path):
    Pipeline(path).close()
    with closing(sqlite3.connect(path)) as db:
        db.execute("PRAGMA user_version = 99")


def foreign(path):
    with closing(sqlite3.connect(path)) as db:
        db.execute("CREATE TABLE recipes (name)")


def cut_short(path):
    Pipeline(path).close()
    path.write_bytes(path.read_bytes()[:5000])


def read(path):
    with Reader(path).snapshot():
        pass


@pytest.mark.parametrize("opener", [Pipeline, read])
@pytest.mark.parametrize(
    ("make", "words"),
    [
        (newer, "newer version of Crux Local"),
        (foreign, "another program's database"),
        (cut_short, "corrupt"),
        (lambda path: path.write_text("notes " * 100), "not a SQLite database"),
    ],
)
def test_an_unusable_file_is_named_and_left_as_it_is(tmp_path, make, words, opener):
    make(path := tmp_path / "local.db")
    before = path.read_bytes()
    with pytest.raises(CruxError, match=words):
        opener(path)
    assert path.read_bytes() == before


def test_reading_a_missing_database_creates_nothing(tmp_path):
    with closing(Reader(tmp_path / ".crux" / "local.db")) as reader:
        assert reader.servers() == []
    assert list(tmp_path.iterdir()) == []


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
def test_the_data_folder_is_private_and_ignores_itself(tmp_path):
    with closing(Local(tmp_path / ".crux" / "local.db")) as local:
        local.send(Span())
        assert {path.stat().st_mode & 0o077 for path in (local.path.parent, *tmp_path.glob(".crux/local.db*"))} == {0}
    assert (tmp_path / ".crux" / ".gitignore").read_text() == "*\n"


def test_several_writers_create_and_fill_one_database(tmp_path, monkeypatch):
    monkeypatch.setattr(database, "LOCK_WAIT_SECONDS", 30)
    root = Span("shared")

    def write(_):
        with closing(Local(tmp_path / "local.db")) as local:
            for _ in range(25):
                local.send(root, root.child(), Span())

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(4)))
    with closing(Local(tmp_path / "local.db")) as local:
        assert (local.totals(), local.run(root.trace).span_count) == ((101, 201), 101)


def test_our_own_spans_wait_out_a_lock(local):
    recorder = Recorder(local.pipeline)
    with locked(local.path):
        recorder.provider.get_tracer("app").start_span("patient").end()
        assert not recorder.force_flush()
        assert "locked" in recorder.write_error
    recorder.close()
    assert (local.run().name, recorder.write_error) == ("patient", None)


def test_our_own_spans_survive_half_a_surrogate_pair(local):
    local.pipeline.privacy = PrivacySettings(keep=("*",))
    recorder = Recorder(local.pipeline)
    recorder.provider.get_tracer("app").start_span("cut \ud83d", attributes={"\ud83d": ("\ud83d", "é")}).end()
    recorder.close()
    assert (local.run().name, local.run().selected.attributes) == ("cut ?", {"?": ["?", "é"]})
