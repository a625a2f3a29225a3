"""Sends the same requests to Crux Local, MLflow and release 0.1.0, and times the upgrade from that release."""

import os
import signal
import socket
import sqlite3
import subprocess
import time
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

import httpx

from benchmarks.bench import Bench
from benchmarks.environments import environment_with, installed_version
from benchmarks.ingest import SPANS, Trial, best_rates, post_each, time_on_new_site
from benchmarks.installation import Installation
from benchmarks.tables import Row, row
from benchmarks.timing import time_command, wait_until_idle
from benchmarks.workloads import request_bodies, usual_spans
from tests.support.first_release import NOT_IN_HISTORY, check_out, documented
from tests.support.servers import wait_until
from tests.support.site import PROTOBUF, Site

_MLFLOW_OFFLINE = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
}


def measure(bench: Bench) -> Iterator[Row]:
    release = check_out(bench.new_folder())
    assert release, NOT_IN_HISTORY
    spans = usual_spans(bench.scaled(SPANS))
    bodies = request_bodies(spans)
    trials = {
        "ours": Trial(len(spans), partial(time_on_new_site, bench, post_each, bodies)),
        "release": Trial(len(spans), partial(time_on_new_site, bench, post_each, bodies, env=release)),
        "MLflow": Trial(len(spans), partial(_time_mlflow, bench, bodies, len(spans))),
    }
    rates = best_rates(bench, trials, rounds=2)

    times = rates["ours"] / rates["MLflow"]
    name = f"Protobuf over HTTP, beside MLflow {installed_version('mlflow')}"
    yield row(name, f"{times:.1f} times its {rates['MLflow']:,.0f} spans/s", "20 times", is_met=times >= 20)
    share = rates["ours"] / rates["release"]
    measured = f"{share:.2f} of its {rates['release']:,.0f} spans/s"
    yield row("Protobuf over HTTP, beside release 0.1.0", measured, "0.8 of it", is_met=share >= 0.8)
    yield _measure_upgrade(bench, release)


def _time_mlflow(bench: Bench, bodies: list[bytes], span_count: int) -> float:
    """The seconds from the first request until MLflow's new database holds every span."""
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    database = bench.new_folder() / "mlflow.db"
    options = [f"--port={port}", "--workers=1", f"--backend-store-uri=sqlite:///{database}"]
    server = subprocess.Popen(
        [environment_with("mlflow") / "bin/mlflow", "server", *options],
        cwd=database.parent,
        env=os.environ | _MLFLOW_OFFLINE,
        start_new_session=True,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    try:
        headers = PROTOBUF | {"x-mlflow-experiment-id": "0"}
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", headers=headers, timeout=120, trust_env=False) as http:
            wait_until(partial(_is_healthy, http), 180)
            wait_until_idle(server.pid)
            began = time.perf_counter()
            for body in bodies:
                http.post("/v1/traces", content=body).raise_for_status()
            wait_until(lambda: _count_spans(database) >= span_count, 300)
            return time.perf_counter() - began
    finally:
        os.killpg(server.pid, signal.SIGTERM)
        server.wait()


def _is_healthy(http: httpx.Client) -> bool:
    try:
        return http.get("/health").is_success
    except httpx.TransportError:
        return False


def _count_spans(database: Path) -> int:
    with closing(sqlite3.connect(database, timeout=60)) as db:
        return db.execute("SELECT count(*) FROM spans").fetchone()[0]


def _measure_upgrade(bench: Bench, release: dict[str, str]) -> Row:
    folder = bench.new_folder()
    installation = Installation(servers=bench.scaled(20, at_least=10), runs=bench.scaled(10_400, at_least=100))
    with Site(folder, env=release) as old:
        installation.send_to(old)
        answers = documented(old, server="server-7", status="error")
    seconds = time_command(folder, "runs")
    with Site(folder) as new:
        assert documented(new, server="server-7", status="error") == answers
        spans = new.api("/status")["spans"]
    return row(f"Upgrading {spans:,} spans from format 1", f"{seconds:.1f} s, {spans / seconds:,.0f} spans/s")
