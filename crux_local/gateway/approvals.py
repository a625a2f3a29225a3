"""Asks the person at the client whether a call may go ahead, in either protocol era."""

import json

import anyio

from crux_local.gateway.messages import Channel, ask_one
from crux_local.privacy.inert import one_line, visible
from crux_local.runtime.approval import Approval, ApprovalRequest
from crux_local.runtime.relay import Client, RpcError

CANNOT_ASK = (
    "It needs a person's approval, and this client cannot ask for one: it does not support MCP elicitation. "
    "Use a client that does, or take the tool out of require_approval."
)
_KEY = "approval"
# With no fields, the form is a plain yes or no.
_FORM = {"type": "object", "properties": {}}
_NOT_APPROVED = {
    "decline": "A person denied it.",
    "cancel": "The question was dismissed without an answer.",
}


def can_ask(client: Client) -> bool:
    modes = client.capabilities.get("elicitation")
    # Naming no mode means forms.
    return isinstance(modes, dict) and ("form" in modes or "url" not in modes)


async def ask(channel: Channel, request: ApprovalRequest, *, seconds: float) -> Approval:
    form = {"mode": "form", "message": _question(request), "requestedSchema": _FORM}
    with anyio.move_on_after(seconds):
        try:
            action = (await ask_one(channel, "elicitation/create", form, key=_KEY)).get("action")
        except RpcError:
            action = None
        if action == "accept":
            return request.approve()
        return request.deny(_NOT_APPROVED.get(str(action), "The client gave no answer."))
    return request.deny(f"Nobody answered within {seconds:g} s.")


def _question(request: ApprovalRequest) -> str:
    arguments = visible(json.dumps(request.arguments, indent=2, ensure_ascii=False))
    tool, server = one_line(request.tool), one_line(request.server)
    return f"Allow {tool}, of the server {server}, to run with these arguments?\n\n{arguments}"
