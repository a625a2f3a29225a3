"""The pages cut down for a coding agent, whose context is dear. A server's prose is under `untrusted_` keys."""

from typing import Any

import msgspec
from msgspec.structs import asdict

from crux_local.catalog.diff.results import Change
from crux_local.catalog.parameters import format_parameter
from crux_local.privacy.settings import NO_CAPTURE, Capture
from crux_local.store.call_queries import CallFilter
from crux_local.store.run_queries import RunFilter
from crux_local.views import call_words, words
from crux_local.views.call_list import list_calls, summarize_calls
from crux_local.views.catalog import catalog
from crux_local.views.drift import ToolChange, drift_feed
from crux_local.views.reader import Reader
from crux_local.views.run_detail import run_detail
from crux_local.views.run_list import list_runs
from crux_local.views.run_spans import SpanValues
from crux_local.views.server import server_detail
from crux_local.views.tool import tool_detail

Brief = dict[str, Any]
_MOST = 50
_MOST_CHANGES = 10
_RUN_WINDOW = 500


def _changes(changes: list[Change]) -> list[Brief]:
    """The most harmful come first."""
    telling = [each for each in changes if each.severity != "cosmetic"]
    briefs: list[Brief] = [
        {"severity": each.severity, "untrusted_change": f"{each.path} {words.change(each)}"}
        | ({"untrusted_new_text": each.new} if each.kind == "text" else {})
        for each in telling[:_MOST_CHANGES]
    ]
    if len(telling) > _MOST_CHANGES:
        briefs.append({"less_harmful_changes_left_out": len(telling) - _MOST_CHANGES})
    return briefs


def _tool_change(tool: ToolChange) -> Brief:
    return {
        "tool": tool.name, "kind": tool.kind, "severity": tool.severity, "renamed_from": tool.renamed_from,
        "changes": _changes(list(tool.diff.changes)) if tool.diff else None,
        "untrusted_witness": tool.diff.witness if tool.diff else None,
        "used_by": tool.used_by[:_MOST_CHANGES],
        "failed_calls_since": tool.impact.failed_since if tool.impact else None,
    }  # fmt: skip


def runs(reader: Reader, wanted: RunFilter, limit: int) -> Brief:
    found = list_runs(reader, wanted, limit=min(limit, _MOST))
    return {
        "runs": [
            {
                "id": each.id,
                "name": each.name,
                "status": each.status,
                "started": words.relative(each.started_at),
                "why": each.headline,
                "matching_step": each.step and words.matched_step(each.step),
            }
            for each in found.runs
        ],
        "has_more": found.next is not None,
    }


def calls(reader: Reader, wanted: CallFilter, limit: int) -> Brief:
    found = list_calls(reader, wanted, limit=min(limit, _MOST))
    return {
        "calls": [
            {
                "run_id": each.run_id,
                "span_id": each.span_id,
                "server": each.server,
                "server_inferred": each.server_inferred,
                "is_mcp": each.is_mcp,
                "tool": each.tool,
                "status": each.status,
                "cause": each.cause,
                "started": words.relative(each.started_at),
                "duration_ms": each.duration_ms,
            }
            for each in found.calls
        ],
        "has_more": found.next is not None,
    }


def call_summary(reader: Reader, wanted: CallFilter, sort: str, limit: int) -> Brief:
    return asdict(summarize_calls(reader, wanted, sort, min(limit, _MOST))) | {"chart": None}


def _values(values: SpanValues) -> Brief:
    """Arguments and results are JSON text, so that a null stays and a large one can be cut."""
    call = values.call
    brief: Brief = {"untrusted_message": values.message and values.message.value}
    if call is not None:
        brief["span_id"] = call.span_id
        for name, recorded in (("arguments", call.arguments), ("result", call.result)):
            if recorded and recorded.gap:
                brief[f"{name}_shape"] = recorded.shape
            elif recorded:
                brief[f"untrusted_{name}"] = msgspec.json.encode(recorded.value).decode()
        brief["untrusted_schema_flaws"] = [call_words.flaw(each) for each in call.flaws[:_MOST_CHANGES]] or None
        brief["run_again"] = [{"id": run.id, "status": run.status} for run in call.repeats[:_MOST_CHANGES]] or None
    return brief | {"why_not_kept": values.advice or None}


def run(reader: Reader, id: str, capturing: Capture = NO_CAPTURE) -> Brief:
    found = run_detail(reader, id, window=_RUN_WINDOW, as_excerpt=True, capturing=capturing)
    verdict = found.verdict
    telling = found.steps if len(found.steps) <= _MOST else [step for step in found.steps if step.status != "ok"]
    return {
        "id": found.id, "name": found.name, "status": found.status, "started": words.relative(found.started_at),
        "verdict": verdict.headline, "ending": words.ending(verdict), "fix": verdict.fix,
        "untrusted_reason": verdict.captured_reason,
        **_values(found.values),
        "compared_with_the_call_it_repeats": found.comparison and found.comparison.headline,
        "also_went_wrong": [words.other_problem(problem) for problem in verdict.other_problems],
        "approvals": [words.approval_line(approval) for approval in verdict.approvals],
        "cause": verdict.step.diagnosis.cause if verdict.step and verdict.step.diagnosis else None,
        "since_it_worked": verdict.since_it_worked and words.since_it_worked(verdict.since_it_worked),
        "related_changes": [_tool_change(each.change) for each in verdict.changes + verdict.changed_during_run],
        "steps": [
            " ".join(filter(None, (s.phase, s.server_label, s.tool, s.state))) + f": {words.step_outcome(s)}"
            for s in telling[:_MOST]
        ],
        "some_steps_left_out": len(telling[:_MOST]) < len(found.steps) or len(found.spans) < found.span_count or None,
    }  # fmt: skip


def servers(reader: Reader) -> Brief:
    found = catalog(reader).servers
    return {
        "count": len(found),
        "servers": [
            {"untrusted_id" if s.self_reported else "id": s.id, "status": s.status, "tools": s.tool_counts}
            | {"declared": s.declared, "lock": s.lock}
            | {"why": s.diagnosis and s.diagnosis.summary}
            for s in found[: 4 * _MOST]
        ],
    }


def server(reader: Reader, id: str, search: str) -> Brief:
    found = server_detail(reader, id, search, slice(2 * _MOST))
    return {
        "id": found.id, "status": found.status, "diagnosis": found.diagnosis,
        "since_it_worked": found.since_it_worked and words.since_it_worked(found.since_it_worked),
        "declared_in": found.declaration and f"{found.declaration.file}:{found.declaration.line or 1}",
        "changes_to_review": found.unreviewed, "matching_tools": found.matching, "similar_names": found.similar_names,
        "warning_count": len(found.warnings) or None,
        "untrusted_warnings": [f"{each.cause}: {each.summary}" for each in found.warnings[:_MOST_CHANGES]] or None,
        "tools": [{"name": t.name, "availability": t.availability, "why_missing": t.why_missing} for t in found.tools],
    }  # fmt: skip


def tool(reader: Reader, server: str, name: str, page: int) -> Brief:
    found = tool_detail(reader, server, name)
    usage = found.usage
    refusals = [f"{each.refused_by}: {each.path} {each.problem}. {each.fix}." for each in found.refusals]
    return {
        "name": found.name,
        "remote_name": found.remote_name,
        "availability": found.availability,
        "why_missing": found.why_missing,
        "versions": found.version_count,
        "used_by": found.used_by,
        "untrusted_description": found.description,
        "untrusted_parameters": [format_parameter(row) for row in found.parameters[(page - 1) * _MOST : page * _MOST]],
        "next_page": page + 1 if len(found.parameters) > page * _MOST else None,
        "refusal_count": len(refusals) or None,
        "untrusted_refused_by": refusals[:_MOST_CHANGES] or None,
        "calls": usage and {"count": usage.chart.count, "failed": usage.chart.failures, "p95_ms": usage.p95_ms},
    }


def drift(reader: Reader, server: str, page: int) -> Brief:
    feed = drift_feed(reader, server, page=page)
    return {
        "to_review": feed.counts,
        "next_page": feed.next_page,
        "changes": [
            {"server": each.server, "when": words.relative(each.at), "severity": each.severity, "lock": each.lock}
            | {"findings": _changes(each.findings), "tool_count": each.tool_count}
            | {"tools": [_tool_change(tool) for tool in each.tools]}
            for each in feed.changes
        ],
    }
