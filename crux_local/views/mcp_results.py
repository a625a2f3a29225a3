"""What the tools of `crux mcp` return: the views of the pages, cut down to spare a coding agent's context.

A server's prose and a call's values are under keys that begin with `untrusted_`.
"""

from typing import Any

import msgspec
from msgspec.structs import asdict

from crux_local.catalog.diff.results import Change
from crux_local.catalog.parameters import format_parameter
from crux_local.privacy.settings import NO_CAPTURE, Capture
from crux_local.store.call_queries import CallFilter
from crux_local.store.run_queries import RunFilter
from crux_local.views import run_words, words
from crux_local.views.call_list import list_calls, summarize_calls
from crux_local.views.catalog import catalog
from crux_local.views.drift import COUNTED_CALLS, ToolChange, drift_feed
from crux_local.views.reader import Reader
from crux_local.views.run_detail import run_detail
from crux_local.views.run_list import list_runs
from crux_local.views.run_spans import SpanValues
from crux_local.views.run_steps import StepView
from crux_local.views.server import server_detail
from crux_local.views.tool import tool_detail

Json = dict[str, Any]
_MOST_ITEMS = 50
_MOST_SERVERS = 200
_MOST_TOOLS = 100
# The length of a list within one item, such as its warnings or its changes.
_MOST_DETAILS = 10
_RUN_WINDOW = 500


def runs(reader: Reader, wanted: RunFilter, limit: int) -> Json:
    found = list_runs(reader, wanted, limit=min(limit, _MOST_ITEMS))
    return {
        "runs": [
            {
                "id": each.id,
                "name": each.name,
                "status": each.status,
                "started": words.relative_time(each.started_at),
                "why": each.headline,
                "matching_step": each.step and run_words.describe_matched_step(each.step),
            }
            for each in found.runs
        ],
        "has_more": found.next is not None,
    }


def calls(reader: Reader, wanted: CallFilter, limit: int) -> Json:
    found = list_calls(reader, wanted, limit=min(limit, _MOST_ITEMS))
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
                "started": words.relative_time(each.started_at),
                "duration_ms": each.duration_ms,
            }
            for each in found.calls
        ],
        "has_more": found.next is not None,
    }


def call_summary(reader: Reader, wanted: CallFilter, sort: str, limit: int) -> Json:
    return asdict(summarize_calls(reader, wanted, sort, min(limit, _MOST_ITEMS))) | {"chart": None}


def run(reader: Reader, id: str, capturing: Capture = NO_CAPTURE) -> Json:
    found = run_detail(reader, id, window=_RUN_WINDOW, as_excerpt=True, capturing=capturing)
    verdict = found.verdict
    steps = found.steps
    if len(steps) > _MOST_ITEMS:
        steps = [step for step in steps if step.status != "ok"][:_MOST_ITEMS]
    problems = [run_words.describe_other_problem(problem) for problem in verdict.other_problems]
    if verdict.other_problems_left_out:
        problems.append(f"and {verdict.other_problems_left_out:,} more")
    has_all_steps = len(steps) == len(found.steps) and len(found.spans) >= found.span_count
    return {
        "id": found.id,
        "name": found.name,
        "status": found.status,
        "started": words.relative_time(found.started_at),
        "verdict": verdict.headline,
        "ending": run_words.describe_ending(verdict),
        "fix": verdict.fix,
        "untrusted_reason": verdict.captured_reason,
        **_summarize_values(found.values),
        "compared_with_the_call_it_repeats": found.comparison and found.comparison.headline,
        "also_went_wrong": problems,
        "untrusted_warnings": [f"{each.cause}: {each.summary}" for each in verdict.warnings] or None,
        "warnings_left_out": verdict.warnings_left_out or None,
        "approvals": [run_words.describe_approval(approval) for approval in verdict.approvals],
        "earlier_approvals_left_out": verdict.approvals_left_out or None,
        "cause": verdict.step.diagnosis.cause if verdict.step and verdict.step.diagnosis else None,
        "since_it_worked": verdict.since_it_worked and words.since_it_worked(verdict.since_it_worked),
        "related_changes": [
            _summarize_tool_change(each.change) for each in verdict.changes + verdict.changed_during_run
        ],
        "some_changes_left_out": verdict.has_more_changes or None,
        "steps": [_describe_step(step) for step in steps],
        "some_steps_left_out": None if has_all_steps else True,
    }


def servers(reader: Reader) -> Json:
    found = catalog(reader).servers
    return {
        "count": len(found),
        "servers": [
            {
                "untrusted_id" if each.self_reported else "id": each.id,
                "status": each.status,
                "tools": each.tool_counts,
                "declared": each.declared,
                "lock": each.lock,
                "why": each.diagnosis and each.diagnosis.summary,
            }
            for each in found[:_MOST_SERVERS]
        ],
    }


def server(reader: Reader, id: str, search: str) -> Json:
    found = server_detail(reader, id, search, slice(_MOST_TOOLS))
    return {
        "id": found.id,
        "status": found.status,
        "diagnosis": found.diagnosis,
        "since_it_worked": found.since_it_worked and words.since_it_worked(found.since_it_worked),
        "declared_in": found.declaration and f"{found.declaration.file}:{found.declaration.line or 1}",
        "changes_to_review": found.unreviewed,
        "matching_tools": found.matching,
        "similar_names": found.similar_names,
        "warning_count": len(found.warnings) or None,
        "untrusted_warnings": [f"{each.cause}: {each.summary}" for each in found.warnings[:_MOST_DETAILS]] or None,
        "tools": [
            {"name": each.name, "availability": each.availability, "why_missing": each.why_missing}
            for each in found.tools
        ],
    }


def tool(reader: Reader, server: str, name: str, page: int) -> Json:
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
        "untrusted_parameters": [
            format_parameter(row) for row in found.parameters[(page - 1) * _MOST_ITEMS : page * _MOST_ITEMS]
        ],
        "next_page": page + 1 if len(found.parameters) > page * _MOST_ITEMS else None,
        "refusal_count": len(refusals) or None,
        "untrusted_refused_by": refusals[:_MOST_DETAILS] or None,
        "calls": usage and {"count": usage.chart.count, "failed": usage.chart.failures, "p95_ms": usage.p95_ms},
        "older_calls_left_out": True if usage and usage.has_older_calls else None,
    }


def drift(reader: Reader, server: str, page: int) -> Json:
    feed = drift_feed(reader, server, page=page)
    return {
        "to_review": feed.counts,
        "next_page": feed.next_page,
        "changes": [
            {
                "server": each.server,
                "when": words.relative_time(each.at),
                "severity": each.severity,
                "lock": each.lock,
                "findings": _summarize_changes(each.findings),
                "tool_count": each.tool_count,
                "tools": [_summarize_tool_change(tool) for tool in each.tools],
            }
            for each in feed.changes
        ],
    }


def _summarize_changes(changes: list[Change]) -> list[Json]:
    """`changes` are in order of severity, worst first. Cosmetic changes are left out."""
    notable = [change for change in changes if change.severity != "cosmetic"]
    summaries: list[Json] = []
    for change in notable[:_MOST_DETAILS]:
        summary: Json = {
            "severity": change.severity,
            "untrusted_change": f"{change.path} {words.describe_change(change)}",
        }
        if change.kind == "text":
            summary["untrusted_new_text"] = change.new
        summaries.append(summary)
    if len(notable) > _MOST_DETAILS:
        summaries.append({"lower_priority_changes_left_out": len(notable) - _MOST_DETAILS})
    return summaries


def _summarize_tool_change(tool: ToolChange) -> Json:
    failed = tool.impact.failed_since if tool.impact else None
    return {
        "tool": tool.name,
        "kind": tool.kind,
        "severity": tool.severity,
        "renamed_from": tool.renamed_from,
        "undone": words.relative_time(tool.undone_at) if tool.undone_at else None,
        "changes": _summarize_changes(list(tool.diff.changes)) if tool.diff else None,
        "untrusted_witness": tool.diff.witness if tool.diff else None,
        "used_by": words.first_few(tool.used_by, _MOST_DETAILS),
        "failed_calls_since": f"{failed} or more" if failed == COUNTED_CALLS else failed,
    }


def _summarize_values(values: SpanValues) -> Json:
    """Arguments and results are JSON text, so that a null stays and a large one can be cut."""
    call = values.call
    result: Json = {"untrusted_message": values.message and values.message.value}
    if call is not None:
        result["span_id"] = call.span_id
        for name, recorded in (("arguments", call.arguments), ("result", call.result)):
            if recorded and recorded.why_missing:
                result[f"{name}_shape"] = recorded.shape
            elif recorded:
                result[f"untrusted_{name}"] = msgspec.json.encode(recorded.value).decode()
        errors = [error.text for error in call.argument_errors]
        result["untrusted_argument_errors"] = words.first_few(errors, _MOST_DETAILS) or None
        result["run_again"] = [{"id": run.id, "status": run.status} for run in call.repeats[:_MOST_DETAILS]] or None
        result["earlier_repeats_left_out"] = len(call.repeats[_MOST_DETAILS:]) or None
    return result | {"why_not_kept": values.advice or None}


def _describe_step(step: StepView) -> str:
    subject = " ".join(filter(None, (step.phase, step.server_label, step.tool, step.state)))
    return f"{subject}: {run_words.step_outcome(step)}"
