"""Keeps the gateway's status file current, and says when spans cannot be recorded."""

import logging
import os
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

from crux_local.gateway.server import GatewayServer
from crux_local.gateway.status import GatewayStatus, StatusFile, UpstreamStatus
from crux_local.ingest.recorder import Recorder

logger = logging.getLogger(__name__)

_LOOK_EVERY_SECS = 0.5


async def report_status(database: Path, server: GatewayServer, recorder: Recorder, skipped: dict[str, str]) -> None:
    """Until cancelled."""
    started_at = datetime.now(UTC)
    trouble, has_warned_of_file = None, False
    with closing(StatusFile(database)) as file:
        while True:
            offers = [session.offer for session in server.connected]
            status = GatewayStatus(
                pid=os.getpid(),
                started_at=started_at,
                client=server.client,
                plan=server.setup.plan,
                deferred=len(offers[-1].deferred) if offers else 0,
                dropped_spans=recorder.dropped,
                trouble=recorder.trouble,
                servers=_statuses(server),
                skipped=skipped,
                warnings=offers[-1].hooks.warnings if offers else [],
                stuck_hooks=server.setup.hook_runner.stuck,
            )
            if status.trouble != trouble:
                trouble = status.trouble
                _log_recording(status)
            try:
                file.write(status)
                has_warned_of_file = False
            except OSError as error:
                if not has_warned_of_file:
                    place = database.parent
                    logger.warning("`crux status` may not show this gateway: %s: %s", place, error.strerror)
                has_warned_of_file = True
            await server.pulse.next(_LOOK_EVERY_SECS)


def _statuses(server: GatewayServer) -> list[UpstreamStatus]:
    """Each client has its own connection to a server. The one that is doing worst is shown, or else the latest."""
    shown = {each.id: UpstreamStatus(each.id, "pending") for each in server.setup.servers}
    statuses = [status for session in server.connected for status in session.offer.statuses]
    for status in sorted(statuses, key=lambda each: each.diagnosis is not None):
        shown[status.id] = status
    return list(shown.values())


def _log_recording(status: GatewayStatus) -> None:
    if status.trouble:
        logger.warning(
            "not recording: %s. Calls carry on; their spans wait in memory, up to a limit.", status.trouble.rstrip(".")
        )
    else:
        logger.warning("recording again; %d spans have been dropped", status.dropped_spans)
