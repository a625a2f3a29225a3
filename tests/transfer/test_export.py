import json
import math
from contextlib import suppress
from random import Random

import msgspec
import pytest
from google.protobuf.json_format import ParseDict
from opentelemetry.proto.trace.v1.trace_pb2 import TracesData

from crux_local.ingest.formats.validation import BadRequest
from crux_local.ingest.instrumentations.exported import EXPORT_ATTRIBUTE
from crux_local.runs import vocabulary
from crux_local.runs.diagnosis import Diagnosis
from crux_local.views import otlp_export
from tests.support.crux_runs import CruxRun, index_update, tool
from tests.support.damage import ROUNDS, damaged_json
from tests.support.listings import by_runtime, spans_of
from tests.support.spans import Span, crux_array, json_spans
from tests.support.traffic import TOOLS, crux_run, deliver, mixed_traffic, spans_of_other_instrumentations

TOKEN = "ghp_" + "Zq7" * 12


def filled(local, seed=0):
    for format, items in mixed_traffic(Random(seed)).items():
        deliver(local, format, items)
    run, unfinished = crux_run(), CruxRun(start=5000, status="running")
    unfinished.connect("slow").status = "running"
    local.send_records(run.records() + [record | {"traceId": None} for record in unfinished.records()])
    local.post(crux_array(run.array()))
    odd = {"ratio": math.inf, "none": None, "sizes": [1, 2.0], "input.value": '{"a b": [1]}', "url.query": "a=1"}
    local.send(
        *spans_of_other_instrumentations(),
        Span("é\x1b\x9b", odd, resource={"process.command_args": ["a"]}, links=[Span()]),
    )
    local.send_updates(index_update("never-traced", TOOLS, 0), index_update("never-traced", TOOLS[:1], 10))
    return local


@pytest.mark.parametrize("seed", range(5))
def test_an_export_imports_to_the_same_runs_and_catalog(crux, new_local, tmp_path, seed):
    local, copy, file = filled(new_local(), seed), new_local(), tmp_path / ("all.json.gz" if seed else "all.json")
    expected = local.everything()
    assert crux(local, "export", "-o", file).exit_code == 0

    for target in (copy, copy, local):
        done = crux(target, "import", file, "--json")
        assert (done.exit_code, json.loads(done.stdout)["spans"]) == (0, expected["totals"][1])
        assert target.everything() == expected


def test_each_line_of_a_large_export_stands_alone(new_local, monkeypatch):
    monkeypatch.setattr(otlp_export, "LINE_BYTES", 4000)
    local, copy = filled(new_local()), new_local()
    lines = local.export()
    for line in reversed(lines):
        copy.post(line.encode())
    assert len(lines) > 10
    assert copy.everything() == local.everything()


def test_it_is_plain_otlp_to_any_other_reader(crux, new_local):
    local, other = filled(new_local()), new_local()
    output = crux(local, "export").stdout
    assert output.isascii() and "\x1b" not in output
    document = json.loads(output)
    ParseDict(document, TracesData())

    for span in json_spans(document):
        span["attributes"] = [each for each in span["attributes"] if each["key"] != EXPORT_ATTRIBUTE]
    receipt = other.post(json.dumps(document).encode())
    assert (receipt.spans, receipt.message()) == (local.totals()[1], "")


def test_a_chosen_run_takes_the_history_of_its_servers_only(crux, new_local):
    local, copy = new_local(), new_local()
    runs = [CruxRun(start=at) for at in (0, 1000, 2000)]
    runs[0].discover("crm", TOOLS)
    runs[1].discover("crm", TOOLS[:1])
    runs[2].connect("files", error="refused")
    for run in runs:
        local.send(*run.otel())
        local.send_updates(*run.updates)

    copy.post(crux(local, "export", runs[1].trace).stdout_bytes)
    assert ([run.id for run in copy.runs()], copy.servers()) == ([runs[1].id], {"crm": "ok"})
    assert copy.server("crm").tools == local.server("crm").tools
    assert len(copy.drift()) == 1
    failed = crux(local, "export", "--status", "error").stdout
    assert runs[2].id in failed and runs[0].id not in failed


def test_a_catalog_without_runs_is_exported_too(new_local):
    local, copy = new_local(), new_local()
    local.send_updates(index_update("crm", [tool("search")], 0))
    copy.post(local.export()[0].encode())
    assert (copy.tools("crm"), copy.totals()) == ({"search": "active"}, (0, 0))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [(["nope"], "no run or trace with the id 'nope'"), (["--status", "fine"], "status must be one of")],
)
def test_a_wrong_choice_writes_nothing(crux, local, tmp_path, arguments, words):
    done = crux(local, "export", *arguments, "-o", tmp_path / "out.json")
    assert (done.exit_code, words in done.stderr, (tmp_path / "out.json").exists()) == (2, True, False)


def test_the_database_is_never_the_output(crux, local):
    local.send(Span())
    assert crux(local, "export", "-o", local.path).exit_code == 2
    assert crux(local, "export", "-o", f"{local.path}-wal").exit_code == 2
    assert local.totals() == (1, 1)


def test_captured_text_is_withheld_again_unless_the_import_captures(new_local):
    local, plain, capturing = new_local("payloads"), new_local(), new_local("payloads")
    local.send(Span(attributes={"input.value": "tulip"}))
    for each in (plain, capturing):
        each.post(local.export()[0].encode())
    assert b"tulip" not in plain.stored_bytes()
    assert capturing.everything() == local.everything()


def strings_replaced(value, random):
    if isinstance(value, dict):
        return {TOKEN if random.random() < 0.02 else k: strings_replaced(v, random) for k, v in value.items()}
    if isinstance(value, list):
        return [strings_replaced(each, random) for each in value]
    return TOKEN if isinstance(value, str) and random.random() < 0.1 else value


def test_an_edited_export_is_redacted_like_anything_else(new_local):
    [line], copy, random = filled(new_local()).export(), new_local(), Random(1)
    for _ in range(15):
        document = json.loads(line)
        for span in json_spans(document):
            mark = span["attributes"][-1]["value"]
            mark["stringValue"] = json.dumps(strings_replaced(json.loads(mark["stringValue"]), random))
        assert copy.post(json.dumps(document).encode()).spans > 0
    assert TOKEN.encode() not in copy.stored_bytes()


def test_damaged_exports(new_local):
    [line], random = filled(new_local()).export(), Random(1)
    for _ in range(ROUNDS // 10):
        document, copy = json.loads(line), new_local()
        for span in json_spans(document):
            mark = span["attributes"][-1]["value"]
            mark["stringValue"] = damaged_json(json.loads(mark["stringValue"]), random).decode()
        with suppress(BadRequest):
            assert "damaged" in copy.post(json.dumps(document).encode()).message()
        assert copy.everything()["runs"]


def test_a_history_with_many_warnings_can_be_imported(new_local):
    local, other = new_local(), new_local()
    runs = [by_runtime([tool("find")], at) for at in range(50)]
    for at, run in enumerate(runs):
        warnings = [Diagnosis("discover", "drift", f"tool {n} of {at} is held back", "Lock it.") for n in range(1000)]
        run.spans[1].attributes[vocabulary.WARNINGS] = msgspec.json.encode(warnings).decode()
    local.send(*spans_of(runs))
    for line in local.export(runs[-1].id):
        assert not other.post(line.encode()).rejected
    assert [len(each.warnings) for each in other.server("crm").attempts] == [1000] * 8
