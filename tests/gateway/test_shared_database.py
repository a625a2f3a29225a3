import asyncio
import sqlite3
import subprocess
import time
from collections import Counter
from contextlib import closing
from itertools import count

import anyio
import pytest

from tests.gateway.harness import ERAS
from tests.support.site import Site

pytestmark = pytest.mark.anyio


async def test_the_app_two_gateways_and_discover_lose_nothing_of_each_other(project):
    project.server("crm")
    made, calling, discovered = Counter(), asyncio.Barrier(len(ERAS) + 1), asyncio.Event()

    async def keep_calling(era):
        async with project.spawned(era) as session:
            await session.names()
            await calling.wait()
            while not discovered.is_set():
                assert not (await session.call("echo")).is_error
                made["call echo"] += 1
                await anyio.sleep(0.01)

    async def discover():
        await calling.wait()
        await anyio.run_process(project.command("discover"), stderr=subprocess.STDOUT)
        discovered.set()

    async def keep_sending():
        for number in count(1):
            span = {"traceId": f"{number:032x}", "spanId": f"{number:016x}", "name": "sent"}
            span |= {"startTimeUnixNano": (now := time.time_ns()), "endTimeUnixNano": now + 1}
            body = {"resourceSpans": [{"scopeSpans": [{"spans": [span]}]}]}
            (await asyncio.to_thread(site.http.post, "/v1/traces", json=body)).raise_for_status()
            made["sent"] += 1
            if discovered.is_set():
                return
            await anyio.sleep(0.02)

    with Site(project.folder) as site:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(keep_sending)
            tasks.start_soon(discover)
            for era in ERAS:
                tasks.start_soon(keep_calling, era)
        runs, page = [], {"next": ""}
        while page["next"] is not None:
            page = site.api("/runs", **({"cursor": page["next"]} if page["next"] else {}))
            runs += page["runs"]
        assert site.api("/catalog/crm")["tools"][0]["availability"] == "active"
    names = Counter(run["name"] for run in runs)
    assert names.pop("editor → gateway") >= 2  # A long session goes on in further runs.
    assert names == {"sent": made["sent"], "discover crm": 1}
    assert {run["status"] for run in runs} == {"ok"}
    with closing(sqlite3.connect(project.db)) as db:
        assert db.execute("SELECT count(*) FROM steps WHERE phase = 'call'").fetchone() == (made["call echo"],)
