"""A person's approval of one call: the request, the ledger that keeps it open, the answer and its check."""

import json
import math
import os
import secrets
import time
from collections.abc import Awaitable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path
from typing import Any, Protocol

import msgspec
from msgspec import Struct

from crux_local import paths
from crux_local.errors import CruxError
from crux_local.privacy.digests import keyed_digest
from crux_local.runtime.cancellation import await_if_needed
from crux_local.runtime.policy import Policy
from crux_local.runtime.schemas import schemas_digest
from crux_local.runtime.tools import Tool, ToolCall

DEFAULT_TTL_SECS = 3600.0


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
        return _exact_json(self).decode()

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
        return sha256(_exact_json(self)).hexdigest()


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


class Ledger(Protocol):
    """Keeps open requests, so that each is spent once. Every process that may resume has to share it.

    Methods may be sync or async. Keys are hex digests.
    Records hold only digests, keyed with a nonce that the ledger never sees.
    """

    def put(self, key: str, record: str, ttl_secs: float) -> Awaitable[object] | object: ...

    def get(self, key: str) -> Awaitable[str | None] | str | None: ...

    def delete(self, key: str) -> Awaitable[bool] | bool:
        """Whether the key was there. Of any number of racing callers, only one may get true."""
        ...


class FileLedger:
    """A file for each request, shared by this user's processes on this machine."""

    def __init__(self, folder: Path | None = None):
        self._given_folder = folder
        self._next_sweep = 0.0

    @property
    def _folder(self) -> Path:
        return self._given_folder or paths.state_folder() / "approvals"

    def put(self, key: str, record: str, ttl_secs: float) -> None:
        now = time.time()
        try:
            folder = self._folder
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            # A file's modification time is its expiry.
            (folder / key).write_text(record)
            os.utime(folder / key, (now, now + ttl_secs))
        except OSError as error:
            advice = "Set CRUX_STATE_DIR to a writable folder, or give the prompt a ledger."
            raise CruxError(f"cannot record the approval request: {error.strerror}. {advice}") from None
        if now >= self._next_sweep:
            self._delete_expired(now)

    def _delete_expired(self, now: float) -> None:
        self._next_sweep = now + 60
        for path in self._folder.glob("[0-9a-f]" * 64):
            with suppress(FileNotFoundError):
                # A file that is being written does not have its expiry yet, so each is left for a minute longer.
                if path.stat().st_mtime < now - 60:
                    path.unlink()

    def get(self, key: str) -> str | None:
        try:
            return (self._folder / key).read_text()
        except FileNotFoundError:
            return None

    def delete(self, key: str) -> bool:
        try:
            (self._folder / key).unlink()
        except FileNotFoundError:
            return False
        return True


class MemoryLedger:
    """For requests that only this process may resume. It works on a full or read-only disk."""

    def __init__(self) -> None:
        # Each record, with its expiry.
        self._records: dict[str, tuple[str, float]] = {}

    def put(self, key: str, record: str, ttl_secs: float) -> None:
        now = time.time()
        self._records = {each: entry for each, entry in self._records.items() if entry[1] > now}
        self._records[key] = (record, now + ttl_secs)

    def get(self, key: str) -> str | None:
        return self._records[key][0] if key in self._records else None

    def delete(self, key: str) -> bool:
        return self._records.pop(key, None) is not None


@dataclass(frozen=True)
class ApprovalSubject:
    """What an approval is for."""

    tool: Tool
    call: ToolCall
    policies: Sequence[Policy]
    scope: str | None

    def digests(self, nonce: str) -> dict[str, str]:
        """A digest of each fact that must not change between the request and the call."""
        tool = self.tool
        definition = tool.definition
        facts: dict[str, Any] = {
            "name": [tool.server, tool.remote_name, tool.name],
            "schema": schemas_digest(tool.raw),
            "arguments": self.call.arguments,
            "call_id": self.call.id,
            "policy": sorted(_exact_json(policy.identity()) for policy in self.policies),
            "description": [definition.title, definition.description],
            "annotations": definition.annotations or {},
            "meta": tool.raw.get("_meta") or {},
            "endpoint": tool.connection.transport.destination(),
            "scope": self.scope,
        }
        return {name: keyed_digest(nonce.encode(), _exact_json(fact)) for name, fact in facts.items()}


@dataclass(frozen=True)
class ApprovalIssuer:
    ledger: Ledger = field(default_factory=FileLedger)
    ttl_secs: float = DEFAULT_TTL_SECS

    async def issue(self, subject: ApprovalSubject, run_id: str) -> ApprovalRequest:
        request = ApprovalRequest(
            id=f"approval_{secrets.token_hex(12)}",
            server=subject.tool.server,
            tool=subject.tool.name,
            description=subject.tool.description,
            arguments=subject.call.arguments,
            call_id=subject.call.id,
            reason=" ".join(policy.reason for policy in subject.policies if policy.reason),
            run_id=run_id,
            expires_at=math.ceil(time.time() + self.ttl_secs),
            nonce=secrets.token_hex(32),
        )
        record = json.dumps(subject.digests(request.nonce))
        await await_if_needed(self.ledger.put(request.ledger_key(), record, self.ttl_secs + 1))
        return request

    async def verify(self, request: ApprovalRequest, subject: ApprovalSubject) -> None:
        """Raises `ApprovalInvalid`. It spends nothing."""
        if time.time() >= request.expires_at:
            raise ApprovalInvalid(request, ["expired"])
        record = await await_if_needed(self.ledger.get(request.ledger_key()))
        if record is None:
            raise ApprovalInvalid(request, ["nonce"])
        asked = json.loads(record)
        changed = [name for name, digest in subject.digests(request.nonce).items() if asked.get(name) != digest]
        if changed:
            raise ApprovalInvalid(request, changed)

    async def spend(self, request: ApprovalRequest) -> bool:
        """Returns whether the request was still open."""
        return bool(await await_if_needed(self.ledger.delete(request.ledger_key())))


def _exact_json(value: Any) -> bytes:
    """Unlike the JSON of a fingerprint, this keeps large integers apart."""
    return msgspec.json.encode(value, order="sorted")
