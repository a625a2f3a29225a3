"""Kills `crux local` at a random moment under load, and checks what it left."""

import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import httpx

from tests.support.crux_runs import CruxRun, tool
from tests.support.site import PLAIN_HTTP, PROTOBUF, Site
from tests.support.spans import protobuf

SENDERS = 3
_TOOLS = [tool("a"), tool("b")]


def _send_until_cut_off(url, clock, acknowledged):
    with httpx.Client(base_url=url, timeout=60, **PLAIN_HTTP) as http, suppress(httpx.TransportError):
        while True:
            runs = [CruxRun(start=1000 * next(clock)) for _ in range(5)]
            for run in runs:
                if run.start // 1000 % 3 == 0:
                    run.connect("crm", error="refused")
                else:
                    run.discover("crm", _TOOLS)
            body = protobuf([span for run in runs for span in run.otel()])
            if http.post("/v1/traces", content=body, headers=PROTOBUF).status_code == 200:
                acknowledged.update({run.id: len(run.otel()) for run in runs})


def kill_once(folder, random, clock, acknowledged):
    """Adds the span count of each run whose request was acknowledged to `acknowledged`, by run id."""
    with Site(folder) as site, ThreadPoolExecutor(SENDERS) as pool:
        site.api("/status")
        senders = [pool.submit(_send_until_cut_off, site.url, clock, acknowledged) for _ in range(SENDERS)]
        time.sleep(random.uniform(0.1, 0.5))
        site.process.kill()
        for sender in senders:
            sender.result()
    with closing(sqlite3.connect(site.startup["database"])) as db:
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def check_what_survived(folder, acknowledged):
    with Site(folder) as site:
        listed = []
        cursor = ""
        while cursor is not None:
            page = site.api("/runs", limit=1000, cursor=cursor)
            listed += page["runs"]
            cursor = page["next"]
        assert acknowledged and acknowledged.items() <= {run["id"]: run["span_count"] for run in listed}.items()
        for id in list(acknowledged)[-20:]:
            assert len(site.api(f"/runs/{id}")["spans"]) == acknowledged[id]
        assert site.api("/status")["spans"] == sum(run["span_count"] for run in listed)
        server = site.api("/catalog/crm")
        assert [each["run"]["id"] for each in server["attempts"]] == [run["id"] for run in listed[:8]]
        assert server["status"] == {"ok": "ok", "error": "failed"}[listed[0]["status"]]
