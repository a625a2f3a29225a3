import gzip
import json
import sqlite3
from contextlib import closing
from random import Random

import pytest

from crux_local.ingest import files
from crux_local.store import database
from tests.support.crux_runs import CruxRun, record_batch, tool
from tests.support.damage import ROUNDS, damaged_bytes
from tests.support.spans import Span, crux_array, otlp_document, otlp_json, protobuf

SPANS = [Span("café", start=0), Span("second", start=20), Span("third", start=40)]
LINES = b"".join(otlp_json([span]) + b"\n" for span in SPANS)
REQUESTS = [protobuf([span]) for span in SPANS]
PRETTY = json.dumps(otlp_document(SPANS), indent=2, ensure_ascii=False)
FORMS = {
    "protobuf": protobuf(SPANS),
    "protobuf requests end to end": b"".join(REQUESTS),
    "protobuf with empty resources": b"".join(b"\n\0\n\2\x12\0" + body for body in REQUESTS) + b"\n\0",
    "the Collector's protobuf": b"".join(len(body).to_bytes(4) + body for body in REQUESTS),
    "JSON": otlp_json(SPANS),
    "indented JSON": PRETTY.encode(),
    "JSON after an empty line": b"\n" + PRETTY.encode(),
    "JSON as PowerShell saves it": PRETTY.replace("\n", "\r\n").encode("utf-16"),
    "JSON Lines": LINES,
    "JSON Lines with a mark, CRLF and gaps": b"\xef\xbb\xbf" + LINES.replace(b"\n", b"\r\n\r\n"),
    "JSON Lines through jq": "\n".join(json.dumps(otlp_document([span]), indent=2) for span in SPANS).encode(),
    "Crux's array": crux_array(SPANS),
    "Crux's array, a span to a line": crux_array(SPANS).replace(b'{"traceId', b'\n{"traceId'),
}


@pytest.fixture
def saved(tmp_path):
    def save(content, name="traces"):
        (tmp_path / name).write_bytes(content)
        return tmp_path / name

    return save


def names(local):
    return [run.name for run in local.runs()]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_is_known_by_its_content_and_is_safe_to_repeat(crux, local, saved, form, pack):
    file = saved(pack(FORMS[form]))
    for _ in range(2):
        done = crux(local, "import", file)
        assert (done.exit_code, done.output) == (0, f"{file}: imported 3 spans\n")
    assert (names(local), local.totals()) == (["café", "second", "third"], (3, 3))


def test_standard_input(crux, local):
    assert crux(local, "import", "-", input=LINES).exit_code == 0
    assert local.totals() == (3, 3)


def test_what_crux_posts_can_share_a_file_with_other_signals(crux, local, saved):
    run = CruxRun()
    run.discover("crm", [tool("search", q="string")])
    others = [*run.updates, {"resourceMetrics": []}, {"resourceLogs": []}, {"schemaVersion": 1, "prompts": []}]
    file = saved(b"\n".join([record_batch(run.records()), *(json.dumps(each).encode() for each in others)]))

    [imported] = json.loads(crux(local, "import", file, "--json").stdout)["files"]
    assert [imported[name] for name in ("records", "index_updates", "not_stored", "problems")] == [6, 1, 3, []]
    assert (local.run().id, local.server("crm").tools[0].has_schema) == (run.id, True)


@pytest.mark.parametrize("place", [0, 1, 3])
@pytest.mark.parametrize(
    ("line", "words"),
    [
        (b"a secret note", "not JSON"),
        (b'{"resourceSpans": [{"scopeSpans": [', "truncated"),
        (b"[%s]" % otlp_json(SPANS), "an array of requests"),
        (b'{"secret": 1}', "neither OTLP nor from Crux"),
        (b'{"records": [{"recordId": "secret"}]}', "1 rejected"),
        (otlp_json([Span(id="00" * 8)]), "1 rejected: a trace id or span id is all zero"),
        (otlp_json([Span("secret")]).replace(b"secret", b"\xff"), "1 rejected"),
    ],
)
def test_a_bad_line_is_named_and_the_rest_kept(crux, local, saved, line, words, place):
    lines = LINES.splitlines()
    lines.insert(place, line)
    done = crux(local, "import", saved(b"\n".join(lines)))

    assert (done.exit_code, local.totals()) == (2, (3, 3))
    assert f"traces: line {place + 1}: " in done.stderr
    assert words in done.stderr and "secret" not in done.stderr


@pytest.mark.parametrize(
    ("content", "words", "kept"),
    [
        (protobuf([SPANS[0]]) + protobuf([SPANS[1]])[:-4], "cut short", 1),
        (gzip.compress(LINES) + gzip.compress(LINES)[:20], "the rest cannot be read", 3),
        (PRETTY.encode()[:-20], "truncated", 0),
        (b'{\n "resourceSpans": [\n  ?\n ]\n}', "line 3: ", 0),
        (b"\x28\xb5\x2f\xfd" + bytes(range(256)), "not JSON", 0),
        (b"", "empty", 0),
    ],
)
def test_a_damaged_file_keeps_what_came_before_the_damage(crux, local, saved, content, words, kept):
    done = crux(local, "import", saved(content))
    assert (done.exit_code, local.totals()) == (2, (kept, kept))
    assert words in done.stderr


def test_an_unreadable_file_does_not_stop_the_others(crux, local, saved, tmp_path):
    done = crux(local, "import", tmp_path / "gone\x1b[2J", tmp_path, saved(LINES))
    assert (done.exit_code, local.totals()) == (2, (3, 3))
    assert "gone⟨U+001B⟩[2J: cannot be read: No such file" in done.stderr


@pytest.mark.parametrize(("content", "kept"), [(b"x" * 3000 + b"\n" + LINES, 3), (PRETTY.encode() * 9, 0)])
def test_the_limit_on_a_request_holds_for_each_line(crux, local, saved, monkeypatch, content, kept):
    monkeypatch.setattr(files, "REQUEST_BYTES", 1000)
    assert "limit of 64 MiB" in crux(local, "import", saved(gzip.compress(content))).stderr
    assert local.totals() == (kept, kept)


def test_an_import_is_redacted_unless_told_to_capture(crux, new_local, saved):
    file = saved(protobuf([Span(status="ERROR", message="it broke")]))
    plain, capturing = new_local(), new_local()
    crux(plain, "import", file)
    crux(capturing, "import", file, "--capture", "errors")
    assert [each.run().selected.message for each in (plain, capturing)] == ["", "it broke"]


def test_a_locked_database_stops_the_import(crux, local, saved, monkeypatch):
    monkeypatch.setattr(database, "LOCK_WAIT_SECONDS", 0.05)
    with closing(sqlite3.connect(local.path, isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        done = crux(local, "import", saved(LINES))
    assert (done.exit_code, "locked by another process" in done.stderr) == (2, True)


def test_damaged_files(crux, local, saved):
    random, forms = Random(1), [*FORMS.values(), gzip.compress(LINES)]
    files = [saved(damaged_bytes(random.choice(forms), random), str(n)) for n in range(3 * ROUNDS)]
    done = crux(local, "import", *files, "--json")
    assert (done.exit_code, len(json.loads(done.stdout)["files"])) == (2, len(files))
