"""What the Python agents share: the servers' addresses, the prompt and two local tools."""

import json
import os
import sys
from pathlib import Path

COMMAND, *ARGUMENTS = json.loads(os.environ["LIBRARY_COMMAND"])
WEATHER_URL = os.environ["WEATHER_URL"]
MODEL_URL = os.environ["OPENAI_BASE_URL"]
PROMPT = "Plan the loan for CANARY_prompt"


def stay_on_loopback(event, arguments):
    """Stops a framework that would upload something in spite of the settings that forbid it."""
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event == "socket.connect" and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host not in ("127.0.0.1", b"127.0.0.1"):
        raise PermissionError(f"A recording may not reach {host}")


sys.addaudithook(stay_on_loopback)


def log(tool, status):
    with Path(os.environ["CALL_LOG"]).open("a") as file:
        file.write(json.dumps({"server": None, "tool": tool, "status": status}) + "\n")


def add_days(day: int, days: int) -> int:
    """Adds days to a day of the month."""
    log("add_days", "error" if days < 0 else "ok")
    if days < 0:
        raise ValueError("No going back to CANARY_error")
    return day + days


def send_reminder(text: str) -> str:
    """Sends a reminder."""
    log("send_reminder", "ok")
    return "Sent"
