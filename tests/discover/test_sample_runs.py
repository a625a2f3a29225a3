"""The files behind `crux local --demo`, and the script that records them."""

import re
import subprocess
import sys
from contextlib import closing
from pathlib import Path

from crux_local.ingest.pipeline import Pipeline
from crux_local.store.run_queries import RunFilter
from crux_local.views.reader import Reader
from crux_local.views.run_detail import run_detail
from crux_local.views.run_list import list_runs
from crux_local.views.server_state import read_server_state
from crux_local.web.demo import load_demo

ROOT = Path(__file__).parents[2]
SAMPLES = sorted((ROOT / "sample_runs").glob("*.json"))


def availability_after(files, database):
    with closing(Pipeline(database)) as pipeline:
        for path in files:
            pipeline.traces(path.read_bytes(), "json").result()
    with closing(Reader(database)) as reader, reader.snapshot():
        states = {server: read_server_state(reader, server) for server in reader.servers()}
    return {f"{id}/{name}": tool.availability for id, state in states.items() for name, tool in state.tools.items()}


def test_the_samples_tell_their_stories(tmp_path):
    tools = availability_after(SAMPLES, tmp_path / "db")
    assert (tools["tickets/get_ticket"], tools["repo/get_blame"]) == ("stale", "removed")
    assert (tools["warehouse/drop_table"], tools["warehouse/remove_table"]) == ("removed", "active")
    text = "".join(path.read_text() for path in SAMPLES)
    assert set(re.findall(r'"cause\\":\\"(\w+)', text)) >= {
        "unauthorized",
        "process_exited",
        "command_not_found",
        "missing_variable",
        "timeout",
        "stdout_noise",
        "tool_error",
    }


def test_the_demo_has_a_captured_call_that_was_run_again(tmp_path):
    with closing(Pipeline(tmp_path / "db")) as pipeline:
        load_demo(pipeline)
    with closing(Reader(tmp_path / "db")) as reader, reader.snapshot():
        [again] = [run for run in list_runs(reader, RunFilter(), limit=100).runs if run.name.endswith(" again")]
        comparison = run_detail(reader, again.id).comparison
    assert comparison.headline.startswith("Fixed") and "division by zero" in comparison.before.message.value


def test_the_samples_hold_no_credential_and_no_absolute_path():
    for path in SAMPLES:
        assert not re.search(r"token-for|(?<![\w./])/(home|Users|root|usr|tmp|var|opt)/", path.read_text()), path.name


def test_the_script_still_records_a_story(tmp_path):
    code = """if True:
        import asyncio, pathlib, sys
        from sample_runs import record, stories
        scenes = [scene for scene in stories.day() if scene.story == "02-failed-discovery"]
        asyncio.run(record.record(scenes, pathlib.Path(sys.argv[1])))
    """
    subprocess.run([sys.executable, "-c", code, tmp_path], cwd=ROOT, check=True)
    tools = availability_after([tmp_path / "02-failed-discovery.json"], tmp_path / "db")
    assert (tools["tickets/get_ticket"], tools["docs/read_page"]) == ("stale", "active")
