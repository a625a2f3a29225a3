"""Spans recorded from real agent frameworks, against what the logs of their servers and model say happened.

`python -m tests.frameworks.recording` records them again.
"""

import gzip
import json
import re
from collections import Counter
from pathlib import Path

import msgspec
import pytest

from tests.frameworks.recording.scenes import SCENES

CAPTURES = Path(__file__).parent / "captures"
FRAMEWORKS = sorted(folder.name for folder in CAPTURES.iterdir())
STATUSES = {"clean": "ok", "pause": "suspended"}
# Where the spans hold no sign of what happened. `docs/sending-data.md` lists each of these.
UNREPORTED = {
    ("google-adk", "server-dies"): "ok",
    ("google-adk", "pause"): "incomplete",
    ("vercel-ai-legacy", "pause"): "ok",
}


def body_of(framework, scene):
    return gzip.decompress((CAPTURES / framework / f"{scene}.pb.gz").read_bytes())


def replay(local, framework, scene):
    """Returns what really happened."""
    assert not local.post(body_of(framework, scene), "protobuf").rejected
    return json.loads((CAPTURES / framework / f"{scene}.json").read_text())


@pytest.mark.parametrize("scene", [scene for scene in SCENES if scene != "server-down"])
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_run_shows_what_the_logs_say(local, framework, scene):
    truth = replay(local, framework, scene)
    run = local.run()

    assert run.status == UNREPORTED.get((framework, scene), STATUSES.get(scene, "error"))
    assert msgspec.to_builtins(run.tokens) == truth["tokens"]
    died = UNREPORTED.get((framework, scene), "error")
    logged = Counter((call["tool"], call["status"].replace("died", died)) for call in truth["calls"])
    calls = [step for step in run.steps if step.phase == "call"]
    assert Counter((call.tool, call.status) for call in calls if call.tool != "send_reminder") == logged
    # It waits for approval, so it never ran.
    assert "ok" not in {call.status for call in calls if call.tool == "send_reminder"}
    assert b"CANARY" not in local.stored_bytes()


def test_a_death_that_no_span_shows_is_not_called_a_success(local):
    replay(local, "google-adk", "server-dies")
    assert local.run().verdict.headline == (
        "No failure was reported in 2 calls. These spans would not show a call that is cancelled or loses its server"
    )


@pytest.mark.parametrize("framework", sorted(set(FRAMEWORKS) - {"google-adk"}))
def test_a_server_that_died_is_not_taken_for_a_tools_error(local, framework):
    replay(local, framework, "server-dies")
    assert local.run().verdict.headline.startswith("rebuild_index failed: the connection closed before the")


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_server_that_is_down_is_shown_if_any_span_is_sent(local, framework):
    replay(local, framework, "server-down")
    if framework in ("langgraph", "vercel-ai", "vercel-ai-legacy"):
        assert local.runs() == []
        return
    runs = [local.run(summary.id) for summary in local.runs()]
    assert any(run.status != "ok" and run.verdict.step.phase == "connect" for run in runs)


def test_no_capture_names_the_machine_that_recorded_it():
    for framework in FRAMEWORKS:
        for scene in SCENES:
            folders = set(re.findall(rb"(?:File \\?\"|file://)(/\w+)", body_of(framework, scene)))
            assert folders <= {b"/app", b"/venv", b"/python"}, (framework, scene)
