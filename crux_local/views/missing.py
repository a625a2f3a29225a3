"""Answers "why is my tool missing?"."""

from crux_local.catalog.availability import ToolState
from crux_local.store import catalog_queries
from crux_local.views.common import moment
from crux_local.views.reader import Reader
from crux_local.views.words import sentence

_STALE = {
    "failed": "The latest connect or discovery failed, so it may or may not still be there.",
    "incomplete": "The latest listing broke off, so it may or may not still be there.",
    "unseen": "The server has since reported a list whose tools were not sent, and it has not been called since.",
}


def why_missing(reader: Reader, server: str, tool: ToolState) -> str | None:
    if tool.availability == "expected":
        return "An allowlist names it, but no discovery has returned it. Check its spelling against the remote names."
    if tool.availability == "removed":
        row = catalog_queries.first_listing_after(reader.db, server, tool.seen_at)
        when = f" on {moment(row.at):%Y-%m-%d at %H:%M} UTC" if row else ""
        if row and row.lane == "selection":
            return f"Gone from the app's selection{when}: the server removed it, or the app now filters it out."
        return f"The server stopped listing it{when}."
    if tool.listed and tool.listed.hidden_by:
        return f"The server lists it, but a rule hides it from the model: {tool.listed.hidden_by}."
    if tool.listed and (problem := tool.listed.problem):
        return f"{sentence(problem.summary)} {problem.fix}"
    return _STALE[tool.stale_reason] if tool.stale_reason else None
