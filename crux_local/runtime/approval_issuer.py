"""Issues approval requests, and checks an answer against the call as it now stands."""

import json
import math
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from crux_local.privacy.digests import keyed_digest
from crux_local.runtime.approval import ApprovalInvalid, ApprovalRequest, exact_json
from crux_local.runtime.cancellation import await_if_needed
from crux_local.runtime.ledger import FileLedger, Ledger
from crux_local.runtime.policy import Policy
from crux_local.runtime.schemas import schemas_digest
from crux_local.runtime.tools import Tool, ToolCall

DEFAULT_TTL_SECS = 3600.0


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
            "policy": sorted(exact_json(policy.identity()) for policy in self.policies),
            "description": [definition.title, definition.description],
            "annotations": definition.annotations or {},
            "meta": tool.raw.get("_meta") or {},
            "endpoint": tool.connection.transport.destination(),
            "scope": self.scope,
        }
        return {name: keyed_digest(nonce.encode(), exact_json(fact)) for name, fact in facts.items()}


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
