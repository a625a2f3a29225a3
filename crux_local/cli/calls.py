"""`crux calls`."""

from contextlib import closing
from pathlib import Path

import click
from rich.text import Text

from crux_local import paths
from crux_local.cli import options
from crux_local.cli.terminal import joined, out, plain, print_json, say, state, table
from crux_local.store.call_queries import CallFilter
from crux_local.views import words
from crux_local.views.call_list import SORTS, CallList, CallSummary, list_calls, summarize_calls
from crux_local.views.reader import Reader


@click.command("calls")
@click.option("--server", default="", help="Calls to this server.")
@click.option("--tool", default="", help="Calls to this tool, by either of its names.")
@click.option("--status", default="", help="ok, error, blocked, pending, running or unknown.")
@click.option("--cause", default="", help="Calls that failed with this cause, such as timeout.")
@options.search
@options.since
@options.until
@click.option("--summary", is_flag=True, help="Show each tool's figures, and the failures by tool and cause.")
@click.option("--sort", type=click.Choice(list(SORTS)), default="calls", show_default=True, help="With --summary.")
@click.option("--limit", type=click.IntRange(1, 1000), default=20, show_default=True)
@click.option("--cursor", default="", help="Go on from an earlier list.")
@options.config
@options.db
@options.as_json
def command(
    summary: bool,
    sort: str,
    limit: int,
    cursor: str,
    config: Path | None,
    db: Path | None,
    as_json: bool,
    **filters: str,
) -> None:
    """List tool calls across runs, newest first; or sum them up."""
    call_filter = CallFilter(**filters)
    with closing(Reader(paths.database_path(db, config))) as reader, reader.snapshot():
        view: CallSummary | CallList
        if summary:
            view = summarize_calls(reader, call_filter, sort, limit)
        else:
            view = list_calls(reader, call_filter, cursor, limit)
    if as_json:
        print_json(view)
    elif not view.calls:
        say(f"No calls in {reader.path}." if call_filter == CallFilter() else "No call matches.")
    elif isinstance(view, CallSummary):
        _print_summary(view)
    else:
        _print_list(view)


def _print_list(page: CallList) -> None:
    for call in page.calls:
        status = state(call.status, words.state_word(call.status))
        status.pad_right(10 - len(status))
        facts = Text(f"{words.relative_time(call.started_at):>10}  {words.duration(call.duration_ms):>7}")
        subject = plain(call.tool or "not named", "bold")
        if call.server:
            subject += Text(" on ") + plain(call.server)
        if call.server_inferred:
            subject += Text(" (inferred)", "dim")
        elif not call.is_mcp:
            subject += Text(" (not known to be MCP)", "dim")
        cells = [plain(call.run_id, "dim"), status, facts, subject]
        if call.cause:
            cells.append(plain(words.cause_word(call.cause)))
        say(joined("  ", [*cells, plain(f"span {call.span_id}", "dim")]))
    if page.next:
        say(f"For older calls, add --cursor {page.next}", "dim")


def _print_summary(summary: CallSummary) -> None:
    totals = f"{words.counted(summary.calls, 'call')} to {words.counted(summary.tool_count, 'tool')}"
    say(f"{totals}, {summary.failures:,} failed.")
    say()
    tools = table("TOOL", "SERVER", "CALLS", "FAILED", "RATE", "P95")
    for tool in summary.tools:
        figures = (f"{tool.calls:,}", f"{tool.failures:,}", words.percent(tool.failure_rate))
        tools.add_row(plain(tool.tool or "–"), plain(tool.server or "–"), *figures, words.duration(tool.p95_ms))
    out.print(tools)
    _print_shown_count(len(summary.tools), summary.tool_count, "tool")
    if not summary.failure_groups:
        return
    failures = table("FAILED", "SERVER", "CAUSE", "TIMES", "FIRST SEEN", "LAST SEEN")
    for group in summary.failure_groups:
        names = (plain(name or "–") for name in (group.tool, group.server, group.cause))
        seen = (words.relative_time(group.first_seen_at), words.relative_time(group.last_seen_at))
        failures.add_row(*names, f"{group.count:,}", *seen)
    say()
    out.print(failures)
    _print_shown_count(len(summary.failure_groups), summary.failure_group_count, "failure")


def _print_shown_count(shown: int, count: int, noun: str) -> None:
    if count > shown:
        say(f"{shown:,} of {words.counted(count, noun)}; --limit shows more.", "dim")
