"""Release 0.1.0, from this clone's history, to run beside the present code."""

import subprocess
import tarfile
from io import BytesIO
from pathlib import Path

COMMIT = "92040a0"
NOT_IN_HISTORY = "this clone does not have release 0.1.0 in its history"


def check_out(folder):
    """The environment in which `python -m crux_local` is the release, or None if the history lacks it."""
    archive = subprocess.run(
        ["git", "archive", COMMIT], cwd=Path(__file__).parents[2], capture_output=True, check=False
    )
    if archive.returncode:
        return None
    with tarfile.open(fileobj=BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return {"PYTHONPATH": str(folder)}


def documented(site, **query):
    """What the API promises, for the runs that match and for the whole Catalog."""

    def pick(fields, *names):
        return [fields[name] for name in names]

    answers = {"status": pick(site.api("/status"), "spans", "runs", "servers")}
    for listed in site.runs(limit=1000, **query):
        run = site.api(f"/runs/{listed['id']}")
        answers[run["id"]] = [
            pick(listed, "name", "status", "started_at", "duration_ms", "span_count"),
            [pick(step, "phase", "status", "tool") for step in run["steps"]],
            # The release inferred no servers.
            [None if step.get("server_inferred") else step["server"] for step in run["steps"]],
            [pick(span, "span_id", "parent_id", "name") for span in run["spans"]],
            site.api(f"/runs/{run['id']}", span=run["spans"][-1]["key"])["selected"]["attributes"],
        ]
    for server in site.api("/catalog")["servers"]:
        tools = site.api(f"/catalog/{server['id']}")["tools"]
        answers[server["id"]] = [server["status"], [pick(t, "remote_name", "availability") for t in tools]]
    return answers
