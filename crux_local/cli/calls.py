"""`crux calls`."""

from contextlib import closing
from pathlib import Path

import click
from rich.text import Text

from crux_local import paths
from crux_local.cli import options
from crux_local.cli.terminal import out, plain, print_json, state, table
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
    summary: bool, sort: str, limit: int, cursor: str, config: Path | None, db: Path | None, as_json: bool, **given: str
) -> None:
    """List tool calls across runs, newest first; or sum them up."""
    wanted = CallFilter(**given)
    with closing(Reader(paths.database_path(db, config))) as reader, reader.snapshot():
        view = summarize_calls(reader, wanted, sort, limit) if summary else list_calls(reader, wanted, cursor, limit)
    if as_json:
        print_json(view)
    elif not view.calls:
        out.print(
            plain(f"No calls in {reader.path}." if wanted == CallFilter() else "No call matches."), soft_wrap=True
        )
    elif isinstance(view, CallSummary):
        _print_summary(view)
    else:
        _print_list(view)


def _print_list(found: CallList) -> None:
    for call in found.calls:
        status = state(call.status, words.state_word(call.status))
        status.pad_right(10 - len(status))
        facts = Text(f"{words.relative(call.started_at):>10}  {words.duration(call.duration_ms):>7}")
        subject = plain(call.tool or "not named", "bold") + Text(" on " if call.server else "") + plain(call.server)
        if call.server_inferred or not call.is_mcp:
            subject += Text(" (inferred)" if call.server_inferred else " (not known to be MCP)", "dim")
        cause = [plain(words.cause_word(call.cause))] if call.cause else []
        cells = [plain(call.run_id, "dim"), status, facts, subject, *cause, plain(f"span {call.span_id}", "dim")]
        out.print(Text("  ").join(cells), soft_wrap=True)
    if found.next:
        out.print(plain(f"For older calls, add --cursor {found.next}", "dim"))


def _print_summary(summary: CallSummary) -> None:
    totals = f"{words.counted(summary.calls, 'call')} to {words.counted(summary.tool_count, 'tool')}"
    out.print(f"{totals}, {summary.failures:,} failed.\n")
    tools = table("TOOL", "SERVER", "CALLS", "FAILED", "RATE", "P95")
    for tool in summary.tools:
        figures = (f"{tool.calls:,}", f"{tool.failures:,}", words.percent(tool.failure_rate))
        tools.add_row(plain(tool.tool or "–"), plain(tool.server or "–"), *figures, words.duration(tool.p95_ms))
    out.print(tools)
    _print_rest(len(summary.tools), summary.tool_count, "tool")
    if not summary.failure_groups:
        return
    failures = table("FAILED", "SERVER", "CAUSE", "TIMES", "FIRST SEEN", "LAST SEEN")
    for group in summary.failure_groups:
        names = (plain(name or "–") for name in (group.tool, group.server, group.cause))
        seen = (words.relative(group.first_seen_at), words.relative(group.last_seen_at))
        failures.add_row(*names, f"{group.count:,}", *seen)
    out.line()
    out.print(failures)
    _print_rest(len(summary.failure_groups), summary.failure_group_count, "failure")


def _print_rest(shown: int, count: int, noun: str) -> None:
    if count > shown:
        out.print(plain(f"{shown:,} of {words.counted(count, noun)}; --limit shows more.", "dim"))
