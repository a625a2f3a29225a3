"""A request for a person's approval of one call, their answer, and the exceptions that carry the two."""

from collections.abc import Sequence
from hashlib import sha256
from typing import Any

import msgspec
from msgspec import Struct

from crux_local.errors import CruxError


def exact_json(value: Any) -> bytes:
    """Unlike the JSON of a fingerprint, this keeps large integers apart."""
    return msgspec.json.encode(value, order="sorted")


class ApprovalRequest(Struct, frozen=True, forbid_unknown_fields=True):
    """Whoever holds a request can approve it, so keep it on your side and show people its fields."""

    id: str
    server: str
    tool: str
    description: str
    arguments: dict[str, Any]
    call_id: str
    reason: str
    run_id: str
    # In Unix seconds.
    expires_at: int
    nonce: str

    def __repr__(self) -> str:
        return f"<ApprovalRequest {self.id} for {self.tool}>"

    def to_json(self) -> str:
        return exact_json(self).decode()

    @classmethod
    def from_json(cls, text: str | bytes) -> "ApprovalRequest":
        try:
            return msgspec.json.decode(text, type=cls)
        except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
            raise CruxError(f"not an approval request: {error}") from None

    def approve(self) -> "Approval":
        return Approval(self, approved=True)

    def deny(self, reason: str = "") -> "Approval":
        """The model is told the reason."""
        return Approval(self, approved=False, reason=reason)

    def ledger_key(self) -> str:
        """The key covers every field, so a request that was edited is one that the ledger has never seen."""
        return sha256(exact_json(self)).hexdigest()


class Approval(Struct, frozen=True):
    """The answer to a request."""

    request: ApprovalRequest
    approved: bool
    reason: str = ""


class ApprovalRequired(Exception):
    """No tool was called. Leave the `async with`, ask a person, and open the prompt again with the answer."""

    def __init__(self, requests: Sequence[ApprovalRequest]):
        super().__init__(tuple(requests))
        # There is more than one request when several calls of one model turn need approval.
        self.requests = tuple(requests)
        self.request = requests[0]

    def __str__(self) -> str:
        return f"{', '.join(request.tool for request in self.requests)} needs approval"


class ApprovalInvalid(Exception):
    """The approval does not cover this call, and the tool was not called. Ask again."""

    reason = "approval-invalid"

    def __init__(self, request: ApprovalRequest, changed: Sequence[str]):
        super().__init__(request, tuple(changed))
        self.request = request
        # Any of name, schema, arguments, call_id, policy, description, annotations, meta, endpoint and scope;
        # or expired; or nonce, for one that was spent, edited or issued with another ledger.
        self.changed = tuple(changed)

    @property
    def why(self) -> str:
        if self.changed == ("expired",):
            return "the approval expired"
        if self.changed == ("nonce",):
            return "the approval was already used, was edited, or comes from another ledger"
        return f"changed since the request: {', '.join(self.changed)}"

    def __str__(self) -> str:
        return f"{self.reason}: {self.why}"
