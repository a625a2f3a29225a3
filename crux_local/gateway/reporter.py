"""Keeps the gateway's status file current, and says when spans cannot be recorded."""

import logging
import os
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

from crux_local.gateway.offer import Offer
from crux_local.gateway.server import GatewayServer
from crux_local.gateway.status import GatewayStatus, StatusFile
from crux_local.ingest.recorder import Recorder

logger = logging.getLogger(__name__)

_LOOK_EVERY_SECS = 0.5


async def report_status(
    database: Path, offer: Offer, server: GatewayServer, recorder: Recorder, skipped: dict[str, str]
) -> None:
    """Until cancelled."""
    started_at = datetime.now(UTC)
    trouble, has_warned_of_file = None, False
    with closing(StatusFile(database)) as file:
        while True:
            status = GatewayStatus(
                pid=os.getpid(),
                started_at=started_at,
                client=server.client,
                plan=offer.plan,
                deferred=len(offer.deferred),
                dropped_spans=recorder.dropped,
                trouble=recorder.trouble,
                servers=offer.statuses,
                skipped=skipped,
                warnings=offer.hooks.warnings,
                stuck_hooks=offer.hooks.runner.stuck,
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
            await offer.pulse.next(_LOOK_EVERY_SECS)


def _log_recording(status: GatewayStatus) -> None:
    if status.trouble:
        logger.warning(
            "not recording: %s. Calls carry on; their spans wait in memory, up to a limit.", status.trouble.rstrip(".")
        )
    else:
        logger.warning("recording again; %d spans have been dropped", status.dropped_spans)
