"""What happens to the company in a day. A scene belongs to one file, and starts some hours before the day ends."""

import random
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import NamedTuple

from opentelemetry import trace
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from crux_local.gateway.call_request import CallRequest
from crux_local.runtime import SourceError
from examples import support
from sample_runs.company import AGENTS, Company, child, configured


class Scene(NamedTuple):
    hours_ago: float
    story: str
    play: Callable[[Company], Awaitable[object]]


def run(agent: str, *calls: tuple[str, dict]):
    return lambda company: company.run(agent, list(calls))


def discovery(server: str, transport=None, **settings):
    """`crux discover`, as configured or with another transport for this once."""
    return lambda company: company.discover(
        company.changed(server, transport or company.sources[server].transport, **settings)
    )


def release(server: str, number: int, then):
    async def play(company: Company) -> None:
        if server == "docs":
            company.docs.deploy(number)
        else:
            company.reconfigure(server, child(server, number))
        await then(company)

    return play


async def move_tickets(company: Company) -> None:
    company.reconfigure("tickets", company.tickets_at("/v2/mcp"))
    with suppress(SourceError):
        await company.run("draft-reply")


async def add_billing(company: Company) -> None:
    await company.discover(configured("billing", child("billing", API_KEY="{env:ACME_BILLING_KEY}")))


async def fail_and_run_again(company: Company) -> None:
    """With capture on, an agent's call fails. The server is repaired, and a person runs the call again."""
    capture, seen = "errors,payloads", InMemorySpanExporter()
    arguments = {"sql": "select plan, avg(total) from orders group by plan", "max_rows": 20}
    trace.get_tracer_provider().add_span_processor(SimpleSpanProcessor(seen))
    company.reconfigure("warehouse", child("warehouse", 2))
    await company.run("sales-report", [("run_query", arguments)], capture)
    failed = next(span for span in seen.get_finished_spans() if span.name == "execute_tool run_query")
    repeats = (failed.attributes["crux.run.id"], f"{failed.context.span_id:016x}")
    company.reconfigure("warehouse", child("warehouse", 3))
    await company.call(CallRequest("warehouse", "run_query", arguments, repeats), capture)


SEARCH_WIDELY = ("search_docs", {"query": "refund policy", "limit": 25})
BLAME = ("get_blame", {"path": "src/billing.py"})
QUERY = ("run_query", {"sql": "select sum(total) from orders"})

STORIES = [
    Scene(0.2, "01-good-run", run("code-review", *AGENTS["code-review"][2])),
    Scene(0.9, "02-failed-discovery", run("draft-reply", *AGENTS["draft-reply"][2])),
    Scene(0.05, "02-failed-discovery", move_tickets),
    Scene(21.0, "03-removed-tool", run("code-review", BLAME)),
    Scene(14.0, "03-removed-tool", release("repo", 2, run("code-review", BLAME))),
    Scene(9.0, "04-changed-schema", run("answer-question", SEARCH_WIDELY)),
    Scene(4.5, "04-changed-schema", release("docs", 2, run("answer-question", SEARCH_WIDELY))),
    Scene(25.0, "05-blocked-tool-renamed", discovery("warehouse")),
    Scene(3.2, "05-blocked-tool-renamed", release("warehouse", 2, discovery("warehouse"))),
    Scene(23.0, "06-policy-allowed", lambda _: support.allow()),
    Scene(2.4, "07-policy-block", lambda _: support.block()),
    Scene(19.0, "08-approval-resumed", lambda _: support.approve()),
    Scene(6.5, "09-approval-denied", lambda _: support.deny()),
    Scene(1.4, "10-approval-invalid", lambda _: support.invalid()),
    Scene(5.5, "11-tool-error", run("sales-report", ("run_query", {"sql": "select * from orders_2019"}), QUERY)),
    Scene(17.0, "12-process-exited", discovery("warehouse", child("warehouse", FAULT="crash"))),
    Scene(11.0, "13-command-not-found", discovery("repo", child("repo", command=".venv/bin/acme-repo"))),
    Scene(2.0, "14-missing-variable", add_billing),
    Scene(8.0, "15-timeout", discovery("warehouse", child("warehouse", FAULT="hang"), timeout_secs=5)),
    Scene(7.2, "16-stdout-noise", release("repo", 3, discovery("repo", child("repo", 3, FAULT="noise")))),
    Scene(0.23, "18-captured-and-run-again", fail_and_run_again),
]
_ORDINARY_RUNS = 40
_SHARES = {"answer-question": 5, "triage": 3, "code-review": 2, "sales-report": 2}


def day() -> list[Scene]:
    """Every scene, oldest first."""
    agents = random.choices(list(_SHARES), list(_SHARES.values()), k=_ORDINARY_RUNS)
    ordinary = [Scene(random.triangular(0.25, 26, 2), "17-ordinary-runs", run(agent)) for agent in agents]
    return sorted([*STORIES, *ordinary], key=lambda scene: -scene.hours_ago)
