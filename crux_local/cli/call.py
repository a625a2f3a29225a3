"""`crux call`."""

import asyncio
import json
import os
import sys
import threading
from contextlib import closing, redirect_stdout, suppress
from pathlib import Path
from typing import Any

import click
from opentelemetry.trace import TracerProvider

from crux_local import paths
from crux_local.cli import options
from crux_local.cli.signals import cancel_on_stop_signal
from crux_local.cli.slow_start import Preloader, showing_progress_if_slow
from crux_local.cli.terminal import err, print_json, say_on_stderr
from crux_local.errors import CruxError
from crux_local.gateway.by_hand import call_by_hand
from crux_local.gateway.call_request import CallAnswer, CallRequest
from crux_local.ingest.recorder import recorder
from crux_local.privacy.escaping import one_line, visible
from crux_local.privacy.settings import Capture
from crux_local.project.config import Config, load_config
from crux_local.runs.arguments import parse_object
from crux_local.runtime.approval import Approval, ApprovalRequest
from crux_local.views.project import Project, make_completer
from crux_local.views.reader import Reader

# Any other outcome exits with 1. 130 is what a shell reports after Ctrl-C.
_EXIT_STATUS_BY_OUTCOME = {"ok": 0, "cancelled": 130}


@click.command("call")
@click.argument("server", required=False)
@click.argument("tool", required=False)
@click.option("--from", "span", metavar="SPAN_ID", help="Repeat this recorded call. `crux calls` lists the ids.")
@click.option(
    "--args", "arguments_json", metavar="JSON", help="The arguments. With --from, each replaces the recorded one."
)
@options.config
@options.db
@options.capture
@options.as_json
def command(
    server: str | None,
    tool: str | None,
    span: str | None,
    arguments_json: str | None,
    config: Path | None,
    db: Path | None,
    capture: Capture,
    as_json: bool,
) -> None:
    """Call one tool under the config's filters, hooks, approvals and lock, and record the call.

    \b
      crux call orders refund --args '{"order_id": "ORD-1"}'
      crux call --from 5b8efff798038103 --args '{"amount": 5}'

    The result goes to stdout. The exit status is 1 if the call fails or is blocked.
    """
    if (span and server is not None) or (not span and tool is None):
        raise click.UsageError("Give either SERVER and TOOL, or --from SPAN_ID.")
    given = None if arguments_json is None else parse_object(arguments_json, "--args")
    project = Project.load(config)
    loaded = project.config or load_config(config)
    # Where there is no config, this raises an error that names those of other clients.
    loaded.select([])
    database = paths.database_path(db, config)
    reader = Reader(database, lambda: project.declared)
    request = _make_repeat_request(reader, span, given) if span else CallRequest(server or "", tool or "", given or {})
    # This raises an error that says what to do if the config lacks the server.
    loaded.select([request.server])

    privacy = project.privacy.also_capturing(capture)
    answer = None
    not_recorded = None
    try:
        # What a hook prints must not pass for the result.
        with recorder(database, privacy, lazy=True) as recording, redirect_stdout(sys.stderr):
            recording.provider.add_span_processor(
                Preloader(["crux_local.cli.call_output", "crux_local.views.call_outcome"])
            )
            answer = asyncio.run(_call(request, loaded, database, recording.provider, privacy.capture))
    except CruxError as error:
        if answer is None:
            raise
        not_recorded = str(error)  # The tool has run, so its result is shown all the same.

    # What only the output needs is imported after the servers have been started.
    from crux_local.cli.call_output import print_outcome
    from crux_local.views.call_outcome import CallOutcome

    outcome = CallOutcome.from_answer(request, answer)
    outcome.not_recorded = not_recorded
    if not_recorded is None:
        with closing(reader), reader.snapshot():
            outcome.add_stored_facts(reader, answer.run_id)
    if as_json:
        print_json(outcome)
    else:
        print_outcome(outcome, make_completer(project, database, (request.server,)))
    sys.exit(_EXIT_STATUS_BY_OUTCOME.get(outcome.status, 1))


def _make_repeat_request(reader: Reader, span: str, given: dict[str, Any] | None) -> CallRequest:
    """`span` is the id of a recorded call, with or without its run's id and a slash before it."""
    from crux_local.views.call_form import find_call_to_repeat  # Only --from needs it, and it is slow to import.

    run_id, _, span_id = span.rpartition("/")
    with closing(reader), reader.snapshot():
        original, target, repeatable = find_call_to_repeat(reader, span_id, run_id)
    arguments = repeatable.completed(given, given_by="--args")
    return CallRequest(target.server, target.tool, arguments, (original.run.id, original.span_id))


async def _call(
    request: CallRequest, config: Config, database: Path, provider: TracerProvider, capture: Capture
) -> CallAnswer:
    cancel_on_stop_signal()
    return await call_by_hand(
        request,
        config=config,
        database=database,
        provider=provider,
        capture=capture,
        ask=_ask_for_approval if sys.stdin.isatty() else None,
        on_progress=_show_progress,
        while_connecting=showing_progress_if_slow({request.server: "connecting"}),
    )


async def _ask_for_approval(request: ApprovalRequest) -> Approval:
    arguments = visible(json.dumps(request.arguments, indent=2, ensure_ascii=False))
    question = f"Allow {one_line(request.tool)} on {one_line(request.server)} to run with these arguments? [y/N] "
    click.echo(f"{arguments}\n{question}", err=True, nl=False)
    loop = asyncio.get_running_loop()
    lines: asyncio.Queue[bytes] = asyncio.Queue()

    def read_answer() -> None:
        line = os.read(sys.stdin.fileno(), 1024)
        with suppress(RuntimeError):  # The loop has closed if the call was interrupted meanwhile.
            loop.call_soon_threadsafe(lines.put_nowait, line)

    # The loop would wait for a thread of its own executor, and then Ctrl-C could not end the command.
    threading.Thread(target=read_answer, daemon=True).start()
    reply = await lines.get()
    return request.approve() if reply.strip().lower() in (b"y", b"yes") else request.deny()


async def _show_progress(done: float, total: float | None, message: str | None) -> None:
    if err.is_terminal:
        count = f"{done:g} of {total:g}" if total else f"{done:g}"
        say_on_stderr(f"… {count} {message or ''}", "dim")
