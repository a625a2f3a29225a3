import asyncio
import subprocess
import time
from collections import Counter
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
    assert Counter(run["name"] for run in runs) == made + Counter({"connect crm": 2, "close crm": 2, "discover crm": 1})
    assert {run["status"] for run in runs} == {"ok"}
    assert {run["span_count"] for run in runs if run["name"] == "call echo"} == {2}
