"""Plants markers under generated keys, in map keys and in names, and looks for them wherever anything is kept."""

import json
import re
import sqlite3
import zlib
from contextlib import closing
from random import Random
from string import ascii_lowercase

import grpc
import pytest
from mcp.shared.exceptions import MCPError

from tests.support.crux_runs import CruxRun, record_batch
from tests.support.mock_server import tool
from tests.support.site import JSON, Site, crux
from tests.support.spans import Span, crux_array, otlp_json, protobuf

# Every marker has this in it, so that one search finds any of them, and shows which.
MARK = "vexil"
GRPC_EXPORT = "/opentelemetry.proto.collector.trace.v1.TraceService/Export"
# Keys near to those that are known are the likeliest to be let through by mistake.
NAMESPACES = ["", "app.", "http.", "db.", "gen_ai.", "crux.", "mcp.", "user.", "service.", "tool.", "llm.messages.0."]
ENDINGS = ["", ".id", ".name", ".type", ".version", "_count", ".url", ".path", ".command", ".role", ".shape"]
PAYLOAD_KEYS = ["gen_ai.tool.call.arguments", "gen_ai.tool.call.result", "output.value", "mcp.request._meta"]


class Planter:
    def __init__(self, seed):
        self.random = Random(seed)

    def word(self):
        return "".join(self.random.choices(ascii_lowercase, k=self.random.randint(3, 8)))

    def key(self):
        return self.random.choice(NAMESPACES) + "x" + self.word() + self.random.choice(ENDINGS)

    def address(self):
        return f"{self.word()}.{MARK}@{self.word()}.example"

    def token(self):
        return f"{self.random.randrange(100, 999)}{MARK}{self.random.randbytes(8).hex()}"

    def text(self):
        marker = MARK + self.word()
        forms = [marker, marker.title(), f"Ada {marker}", f"{marker}-42", f"/{marker}", f"https://a.example/{marker}"]
        return self.random.choice([*forms, f"two\n{marker}", self.address(), self.token()])

    def map(self):
        inner = self.random.choice([1, self.text(), {self.text(): 1}, [{self.text(): None}]])
        return {self.text(): inner, "items": inner}

    def value(self):
        return self.random.choice([self.text(), self.text(), [self.text(), 1], self.map(), json.dumps(self.map())])

    def attributes(self):
        planted = {self.key(): self.value() for _ in range(6)}
        planted[self.random.choice(PAYLOAD_KEYS)] = json.dumps(self.map())
        planted[f"{self.word()}.{self.random.choice([self.address(), self.token()])}.seen"] = True
        return planted

    def name(self):
        names = [
            f"mail to {self.address()}",
            f"GET /{self.word()}/{self.token()}",
            f"POST https://a.example/{self.token()}?{self.word()}={MARK}",
            f"UPDATE {self.word()} SET a = 'Ada {MARK}'",
            f'find "{MARK}"',
            f"redeem {self.token()}",
        ]
        return self.random.choice(names)

    def spans(self):
        resource = {"service.name": self.address(), **self.attributes()}
        root = Span(self.name(), self.attributes(), resource=resource, scope=self.address())
        called = {"openinference.span.kind": "TOOL", "gen_ai.request.model": self.address()}
        children = [
            root.child(self.name(), self.attributes() | called, events=[(self.name(), 2, self.attributes())])
            for _ in range(8)
        ]
        children[0].status, children[0].message = "ERROR", self.text()
        return [root, *children]

    def crux_run(self):
        run = CruxRun(self.name())
        run.id = f"run_{'0' * 16}_{self.address()}"
        run.connect("files", serverName=self.address(), endpoint=f"https://a.example/{self.token()}")
        for _ in range(4):
            span = run.add("custom.step", self.name(), self.attributes())
            span.artifacts.append(("tool.args", self.attributes(), self.map()))
        return run

    def tool(self):
        schema = {"type": "object", "properties": {"api_key": {"type": "string", "default": self.token()}}}
        return tool("lookup", schema, description=f"Reads postgres://app:{MARK}@db/shop.")


def search_index(site):
    """The words are compressed, so a look at the file's bytes would miss them."""
    # A search brings the index up to date.
    site.runs(q="anything")
    with closing(sqlite3.connect(site.folder / ".crux" / "local.db")) as db:
        texts = [zlib.decompress(words).decode() for (words,) in db.execute("SELECT words FROM search_texts")]
    assert len(texts) >= len(site.runs())
    return " ".join(texts)


def all_that_is_kept(site):
    """By where it was found."""
    kept = {"log": site.log, "crux export": crux("export", cwd=site.folder).stdout, "search": search_index(site)}
    paths = ["/", "/calls", "/catalog", "/drift", "/setup", "/api/runs", "/api/calls", "/api/setup"]
    for run in site.runs():
        paths += [f"/runs/{run['id']}{query}" for query in ("", "?export=html", "?export=markdown")]
        paths += [f"/api/runs/{run['id']}?span={span['key']}" for span in site.api(f"/runs/{run['id']}")["spans"]]
    for server in site.api("/catalog")["servers"]:
        paths += [f"/catalog/{server['id']}", f"/api/catalog/{server['id']}"]
    kept |= {path: site.page(path) for path in paths}
    files = [path for path in (site.folder / ".crux").rglob("*") if path.is_file()]
    return kept | {path.name: path.read_bytes().decode("latin-1") for path in files}


def markers_in(kept):
    found = {
        place: re.findall(rf"(?is).{{0,60}}{MARK}.{{0,20}}", text)
        for place, text in kept.items()
        if MARK in text.lower()
    }
    return {place: around[:3] for place, around in found.items()}


def test_no_format_lets_a_marker_through(tmp_path):
    planter = Planter(seed=11)
    with Site(tmp_path, "--otlp-grpc-port", "0") as site:
        site.send(*planter.spans())
        site.post(otlp_json(planter.spans()), headers=JSON).raise_for_status()
        site.post(crux_array(planter.spans()), headers=JSON).raise_for_status()
        address = site.startup["otlp_grpc"].removeprefix("http://")
        with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
            channel.unary_unary(GRPC_EXPORT)(protobuf(planter.spans()))
        receipt = site.post(record_batch(planter.crux_run().records()), "/api/observability/records", JSON).json()
        assert [each for each in receipt["dispositions"] if each["outcome"] != "accepted"] == []
        indexed = CruxRun()
        indexed.discover("crm", [planter.tool()])
        site.send_run(indexed)
        (tmp_path / "spans.json").write_bytes(otlp_json(planter.spans()))
        assert crux("import", "spans.json", cwd=tmp_path).returncode == 0
        assert site.post(b"", f"/v1/{planter.address()}/{planter.token()}").status_code >= 400

        assert sorted(run["span_count"] for run in site.runs()) == [3, 6, 9, 9, 9, 9, 9]
        assert markers_in(all_that_is_kept(site)) == {}


@pytest.mark.parametrize("seed", range(3))
def test_no_marker_in_many_spans_reaches_the_database(local, seed):
    planter = Planter(seed)
    local.send(*(span for _ in range(15) for span in planter.spans()))
    assert markers_in({"database": local.stored_bytes().decode("latin-1")}) == {}


@pytest.mark.anyio
async def test_the_gateway_lets_no_marker_through(project):
    planter = Planter(seed=12)
    project.server("crm", tools=[planter.tool(), tool("guarded")])
    project.hooks("""
@on("pre_tool_call", pattern="guarded")
def guard(call):
    if "fail" in call.arguments:
        raise ValueError(call.arguments["fail"])
    return Block(f"Not for {call.arguments}")
""")
    assert crux("lock", cwd=project.folder).returncode == 0
    async with project.spawned() as session:
        for _ in range(5):
            reply = {"content": [{"type": "text", "text": planter.text()}], "structuredContent": planter.map()}
            assert not (await session.call("lookup", planter.map() | {"reply": reply})).is_error
            await session.call("lookup", {"reply": reply | {"isError": True}})
        await session.call("lookup", {"api_key": planter.map()})
        assert (await session.call("guarded", planter.map())).is_error
        assert (await session.call("guarded", {"fail": planter.text()})).is_error
        for name in (planter.address(), planter.token(), f"ask Ada {MARK}"):
            with pytest.raises(MCPError, match="Unknown tool"):
                await session.call(name, planter.map())

    with Site(project.folder) as site:
        assert len(project.steps("call")) == 14
        kept = all_that_is_kept(site) | {"lock": project.lock_file.read_text(), "gateway": project.stderr.read_text()}
    assert markers_in(kept) == {}
