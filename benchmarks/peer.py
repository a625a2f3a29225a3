"""Sends the same requests to MLflow and to Crux Local. Run: python -m benchmarks.peer

Install MLflow in an environment of its own, and put its `mlflow` on PATH or in CRUX_BENCHMARK_MLFLOW.
"""

import os
import shutil
import signal
import socket
import sqlite3
import subprocess
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

import httpx

from benchmarks.ingest import SPANS_A_BATCH, agent_runs, batches, best_rates, posted, take
from tests.support.servers import wait_until
from tests.support.site import PROTOBUF
from tests.support.spans import protobuf

SPANS = 20_000
_OFFLINE = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
}


def _answers(http: httpx.Client) -> bool:
    with suppress(httpx.TransportError):
        return http.get("/health").is_success
    return False


def _count(database: Path) -> int:
    with closing(sqlite3.connect(database, timeout=60)) as db:
        return db.execute("SELECT count(*) FROM spans").fetchone()[0]


def mlflow_seconds(program: str, bodies: list[bytes]) -> float:
    """From the first request until its database holds every span."""
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    with TemporaryDirectory() as folder, httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as http:
        database = Path(folder, "mlflow.db")
        server = subprocess.Popen(
            [program, "server", f"--port={port}", "--workers=1", f"--backend-store-uri=sqlite:///{database}"],
            cwd=folder, env=os.environ | _OFFLINE, start_new_session=True,
            stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL,
        )  # fmt: skip
        try:
            wait_until(partial(_answers, http), 120)
            began, headers = time.perf_counter(), PROTOBUF | {"x-mlflow-experiment-id": "0"}
            for body in bodies:
                http.post("/v1/traces", content=body, headers=headers, timeout=120).raise_for_status()
            wait_until(lambda: _count(database) >= SPANS, 300)
            return time.perf_counter() - began
        finally:
            os.killpg(server.pid, signal.SIGTERM)
            server.wait()


def measure() -> Iterator[tuple[str, str, str]]:
    if not (program := os.environ.get("CRUX_BENCHMARK_MLFLOW") or shutil.which("mlflow")):
        yield "Protobuf over HTTP, beside MLflow", "not measured, as MLflow is not installed", "20 times"
        return
    version = subprocess.run([program, "--version"], capture_output=True, text=True, check=True).stdout.split()[-1]
    bodies = batches(take((run.otel() for run in agent_runs(Random(1))), SPANS), SPANS_A_BATCH, protobuf)
    rates = best_rates({"ours": (SPANS, posted(bodies)), "theirs": (SPANS, partial(mlflow_seconds, program, bodies))})
    measured = f"{rates['ours'] / rates['theirs']:.1f} times its {rates['theirs']:,.0f} spans/s"
    yield f"Protobuf over HTTP, beside MLflow {version}", measured, "20 times"


if __name__ == "__main__":
    for row in measure():
        print(*row, sep=" | ")
