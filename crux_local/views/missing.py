"""Answers "why is my tool missing?"."""

from crux_local.catalog.availability import ToolState
from crux_local.views.common import moment
from crux_local.views.consumers import Offer, hidden_from_all
from crux_local.views.words import sentence

_NAMED_RULES = 5
_STALE = {
    "failed": "The latest connect or discovery failed, so it may or may not still be there.",
    "incomplete": "The latest listing broke off, so it may or may not still be there.",
    "unseen": "The server has since reported a list whose tools were not sent, and it has not been called since.",
    "unselected": "No app selects it any more. The server may have renamed it, or the app now filters it out. "
    "`crux discover` shows the whole list.",
}


def why_missing(tool: ToolState, offers: list[Offer]) -> str | None:
    """Why no model is offered the tool, or why some model may not be. A rule of one consumer among several is not."""
    if tool.availability == "expected":
        return "An allowlist names it, but no discovery has returned it. Check its spelling against the remote names."
    if tool.removed_in:
        when = f"on {moment(tool.removed_in.at):%Y-%m-%d at %H:%M} UTC"
        if tool.removed_in.tool_count is None:
            return f"Gone from the app's selection {when}: the server removed it, or the app now filters it out."
        return f"The server stopped listing it {when}."
    if hidden_from_all(offers):
        rules = [f"{offer.consumer.id if offer.consumer else 'the model'}: {offer.hidden_by}" for offer in offers]
        return f"The server lists it, but a rule hides it from {'; and from '.join(rules[:_NAMED_RULES])}."
    for offer in offers:
        if offer.problem:
            return f"{sentence(offer.problem.summary)} {offer.problem.fix}"
    return _STALE[tool.stale_reason] if tool.stale_reason else None
