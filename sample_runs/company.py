"""A small company's servers and agents, in a state that the stories change."""

import asyncio
import json
import random
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import uvicorn
from opentelemetry import trace
from starlette.responses import Response

from crux_local.gateway.by_hand import call_by_hand
from crux_local.gateway.call_request import CallRequest
from crux_local.privacy.settings import parse_capture
from crux_local.project.config import Config, Server
from crux_local.project.config.references import crux_syntax
from crux_local.project.config.server import TransportTemplate
from crux_local.project.discovery import discover
from crux_local.runtime import Source, mcp_source, prompt, stdio, streamable_http, tool_policy
from crux_local.runtime.selection import Selection
from sample_runs.servers import SampleServer

HERE = Path(__file__).parent
TOKEN = "sample-token-for-tickets"
tracer = trace.get_tracer("sample_runs")

# For each agent: its model, its servers, and the calls that its scripted model chooses from.
AGENTS = {
    "triage": ("demo-small", ["tickets"], [
        ("search_tickets", {"query": "refund", "status": "open"}),
        ("get_ticket", {"ticket_id": "T-1042"}),
        ("add_reply", {"ticket_id": "T-1042", "body": "Passed to billing.", "internal": True}),
    ]),
    "answer-question": ("demo-small", ["docs"], [
        ("search_docs", {"query": "reset password", "limit": 5}),
        ("read_page", {"path": "/help/passwords"}),
    ]),
    "draft-reply": ("demo-large", ["tickets", "docs"], [
        ("get_ticket", {"ticket_id": "T-1057"}),
        ("help_search_docs", {"query": "export invoices", "space": "help"}),
        ("add_reply", {"ticket_id": "T-1057", "body": "Invoices are under Settings, then Billing."}),
    ]),
    "code-review": ("demo-large", ["repo"], [
        ("list_pull_requests", {"state": "open"}),
        ("get_file", {"path": "src/billing.py"}),
        ("search_code", {"query": "charge_card"}),
    ]),
    "sales-report": ("demo-large", ["warehouse"], [
        ("list_tables", {"dataset": "sales"}),
        ("run_query", {"sql": "select plan, count(*) from accounts group by plan"}),
    ]),
}  # fmt: skip
# Agents that share a server each take their own selection from it.
SELECTIONS = {
    ("draft-reply", "docs"): Selection(prefix="help_", allow=("search_docs",)),
    ("draft-reply", "tickets"): Selection(deny=("search_tickets",)),
}
POLICIES = [
    tool_policy(id="watch-replies-v1", match="add_reply", action="report", reason="Writes to a ticket."),
    tool_policy(id="people-close-tickets-v1", match="close_ticket", action="block", reason="A person closes tickets."),
]


def child(name: str, release: int = 1, command: str = sys.executable, **env: str):
    return stdio(command=command, args=[HERE / "servers.py", name], env={"RELEASE": str(release), **env})


def configured(id: str, transport) -> Source:
    """As if written in crux.toml, where `{env:NAME}` is a reference."""
    return TransportTemplate(transport, crux_syntax(HERE), HERE).source(id)


@asynccontextmanager
async def listening(app) -> AsyncIterator[str]:
    server = uvicorn.Server(uvicorn.Config(app, host="127.0.0.1", port=0, log_level="error"))
    serving = asyncio.create_task(server.serve())
    while not (server.started or serving.done()):
        await asyncio.sleep(0.01)
    try:
        yield f"http://127.0.0.1:{server.servers[0].sockets[0].getsockname()[1]}"
    finally:
        server.should_exit = True
        await serving


def _only_v1_takes_the_token(app):
    async def guarded(scope, receive, send):
        refused = scope["type"] == "http" and not scope["path"].startswith("/v1/")
        await (Response(status_code=401) if refused else app)(scope, receive, send)

    return guarded


async def _model_turn(model: str, read: str, wrote: str) -> None:
    """A scripted model: it takes a while, and counts a token for every four characters."""
    attributes = {
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": model,
        "gen_ai.usage.input_tokens": 350 + len(read) // 4,
        "gen_ai.usage.output_tokens": 12 + len(wrote) // 4,
    }
    with tracer.start_as_current_span(f"chat {model}", kind=trace.SpanKind.CLIENT, attributes=attributes):
        await asyncio.sleep(random.uniform(0.2, 0.5) + len(wrote) / 1500)


class Company:
    def __init__(self, docs: SampleServer, docs_origin: str, tickets_origin: str):
        self.docs, self._tickets_origin = docs, tickets_origin
        sources = [
            mcp_source(id="tickets", transport=self.tickets_at("/v1/mcp")),
            mcp_source(id="docs", transport=streamable_http(url=f"{docs_origin}/mcp")),
            mcp_source(id="repo", transport=child("repo")),
            mcp_source(id="warehouse", transport=child("warehouse"), deny=["drop_table"]),
        ]
        self.sources = {source.id: source for source in sources}

    def tickets_at(self, path: str):
        return streamable_http(url=self._tickets_origin + path, headers={"Authorization": f"Bearer {TOKEN}"})

    def changed(self, server: str, transport, **settings) -> Source:
        return replace(self.sources[server], transport=transport, **settings)

    def reconfigure(self, server: str, transport) -> None:
        self.sources[server] = self.changed(server, transport)

    async def discover(self, source: Source) -> None:
        await discover([Server(source)], trace.get_tracer_provider())

    async def call(self, request: CallRequest, capture: str) -> None:
        """`crux call`, in a project that has no lock."""
        with TemporaryDirectory() as folder:
            root = Path(folder)
            await call_by_hand(
                request,
                config=Config((Server(self.sources[request.server]),), root / "crux.toml", root),
                database=root / "local.db",
                provider=trace.get_tracer_provider(),
                capture=parse_capture(capture),
                ask=None,
                on_progress=None,
            )

    async def run(self, agent: str, calls: list[tuple[str, dict]] | None = None, capture: str = "") -> None:
        model, servers, usual = AGENTS[agent]
        sources = [self.sources[id] for id in servers]
        use = [replace(each, selection=SELECTIONS.get((agent, each.id), each.selection)) for each in sources]
        policies = POLICIES if "tickets" in servers else []
        definition = prompt(id=agent, use=use, middleware=policies, capture=capture)
        async with definition.open() as tools:
            transcript = json.dumps([tool.raw for tool in tools])
            for name, arguments in calls or [random.choice(usual)]:
                await _model_turn(model, transcript, json.dumps([name, arguments]))
                transcript += (await tools.call(name, arguments)).text
            await _model_turn(model, transcript, "An answer. " * random.randint(10, 90))


@asynccontextmanager
async def company() -> AsyncIterator[Company]:
    docs, tickets = SampleServer("docs"), SampleServer("tickets")
    tickets_app = _only_v1_takes_the_token(tickets.streamable_http_app(streamable_http_path="/v1/mcp"))
    async with listening(docs.streamable_http_app()) as docs_origin, listening(tickets_app) as tickets_origin:
        yield Company(docs, docs_origin, tickets_origin)
