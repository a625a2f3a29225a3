"""Keeps the gateway's status file current, and says when spans cannot be recorded."""

import logging
import os
from contextlib import closing, suppress
from datetime import UTC, datetime
from pathlib import Path

from crux_local.gateway.offer import Offer
from crux_local.gateway.server import GatewayServer
from crux_local.gateway.status import GatewayStatus, StatusFile
from crux_local.ingest.recorder import Recorder

logger = logging.getLogger(__name__)

_LOOK_EVERY_SECS = 0.5


async def report_status(database: Path, offer: Offer, server: GatewayServer, recorder: Recorder) -> None:
    """Until cancelled."""
    try:
        file = StatusFile(database)
    except OSError as error:
        logger.warning("`crux status` will not show this gateway: %s: %s", error.filename, error.strerror)
        return
    started_at, written, trouble = datetime.now(UTC), None, None
    with closing(file):
        while True:
            status = GatewayStatus(
                os.getpid(), started_at, server.client, offer.plan, offer.deferred, recorder.dropped, recorder.trouble,
                offer.statuses,
            )  # fmt: skip
            if status.trouble != trouble:
                trouble = status.trouble
                _log_recording(status)
            if status != written:
                with suppress(OSError):
                    file.write(status)
                    written = status
            await offer.pulse.next(_LOOK_EVERY_SECS)


def _log_recording(status: GatewayStatus) -> None:
    if status.trouble:
        logger.warning("%s. Calls carry on; their spans wait in memory, up to a limit.", status.trouble)
    else:
        logger.warning("recording again; %d spans have been dropped", status.dropped_spans)
