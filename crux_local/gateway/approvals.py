"""Asks the person at the client whether a call may go ahead, in either protocol era."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import anyio
import mcp_types as types
import msgspec
from mcp.server.session import ServerSession
from mcp.shared.exceptions import MCPError
from msgspec import Struct
from pydantic import ValidationError

from crux_local.privacy.inert import one_line, visible
from crux_local.runtime.approval import Approval, ApprovalRequest, exact_json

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


class _State(Struct):
    """What a client of the newer era carries to its retry. The ledger knows a request that was edited."""

    request: ApprovalRequest
    # A digest of the arguments as the client sent them, before any hook.
    sent: str


def can_ask(session: ServerSession) -> bool:
    offered = session.client_capabilities and session.client_capabilities.elicitation
    # Naming no mode means forms.
    return bool(offered and (offered.form is not None or offered.url is None))


def _question(request: ApprovalRequest) -> str:
    arguments = visible(json.dumps(request.arguments, indent=2, ensure_ascii=False))
    return (
        f"Allow {request.tool}, of the server {one_line(request.server)}, to run with these arguments?\n\n{arguments}"
    )


def _answer(request: ApprovalRequest, action: object) -> Approval:
    if action == "accept":
        return request.approve()
    return request.deny(_NOT_APPROVED.get(str(action), "The client gave no answer."))


async def ask(
    session: ServerSession, during: types.RequestId | None, request: ApprovalRequest, seconds: float
) -> Approval:
    """The older era: a request to the client while its call waits."""
    with anyio.move_on_after(seconds):
        try:
            return _answer(request, (await session.elicit_form(_question(request), _FORM, during)).action)
        except (MCPError, ValidationError):
            return request.deny("The client failed to ask for approval.")
    return request.deny(f"Nobody answered within {seconds:g} s.")


def input_required(request: ApprovalRequest, sent: Mapping[str, Any]) -> dict[str, Any]:
    """The newer era: a result that has the client ask, and then repeat its call."""
    form = {"mode": "form", "message": _question(request), "requestedSchema": _FORM}
    return {
        "resultType": "input_required",
        "inputRequests": {_KEY: {"method": "elicitation/create", "params": form}},
        "requestState": msgspec.json.encode(_State(request, _digest(sent))).decode(),
    }


def answer_in(params: Mapping[str, Any], sent: dict[str, Any]) -> tuple[Approval, dict[str, Any]] | None:
    """The answer that a repeated call carries, and the arguments to hold against it."""
    if params.get("requestState") is None:
        return None
    try:
        state = msgspec.json.decode(params["requestState"], type=_State)
    except (msgspec.DecodeError, RecursionError):
        raise MCPError(types.INVALID_PARAMS, "requestState is not one that this gateway gave out") from None
    response = (params.get("inputResponses") or {}).get(_KEY) or {}
    arguments = state.request.arguments if state.sent == _digest(sent) else sent
    return _answer(state.request, response.get("action")), arguments


def _digest(arguments: Mapping[str, Any]) -> str:
    return hashlib.sha256(exact_json(arguments)).hexdigest()
