"""Five things that can happen to a support agent's tool call. It needs no key and no network.

    python examples/support.py

Start `crux local` first to watch. The calls are written out here; docs/runtime.md lets a model make them.
"""

import asyncio
import sys
from dataclasses import dataclass
from pathlib import Path

from crux_local.runtime import (
    Approval,
    ApprovalInvalid,
    ApprovalRequest,
    ApprovalRequired,
    export_to_crux_local,
    mcp_source,
    prompt,
    stdio,
    tool_policy,
)


@dataclass(frozen=True)
class Tenant:
    id: str = "acme"
    crm_token: str = "example-token-for-acme"
    crm_release: str = "1"


def crm_transport(tenant: Tenant):
    env = {"CRM_TOKEN": tenant.crm_token, "CRM_RELEASE": tenant.crm_release}
    return stdio(command=sys.executable, args=[Path(__file__).with_name("crm_server.py")], env=env)


crm = mcp_source(
    id="crm", transport=crm_transport, allow=["search_customer", "update_customer", "delete_customer"], prefix="crm_"
)
support = prompt(
    id="support",
    use=[crm],
    middleware=[
        tool_policy(id="allow-reads-v1", match="crm_search_*", action="allow"),
        tool_policy(id="no-deletes-v1", match="crm_delete_*", action="block", reason="Support cannot delete."),
        tool_policy(
            id="approve-writes-v1", match="crm_update_*", action="request_approval", reason="Changes a customer."
        ),
    ],
)

ACME = Tenant()
UPGRADE = {"customer_id": "c-17", "plan": "team"}


async def call(name: str, arguments: dict, approval: Approval | None = None, tenant: Tenant = ACME) -> str:
    async with support.open(context=tenant, scope=tenant.id) as tools:
        result = await tools.call(name, arguments, call_id="call_1", approval=approval)
    return f"{result.outcome}: {' '.join(result.text.split())}"


async def ask_to_upgrade() -> ApprovalRequest:
    try:
        await call("crm_update_customer", UPGRADE)
    except ApprovalRequired as suspended:
        saved = suspended.request.to_json()  # the server has been closed, and this process could end here
        return ApprovalRequest.from_json(saved)
    raise AssertionError("the policy should have asked")


async def allow() -> str:
    return await call("crm_search_customer", {"query": "ada"})


async def block() -> str:
    return await call("crm_delete_customer", {"customer_id": "c-17"})


async def approve() -> str:
    request = await ask_to_upgrade()
    return await call("crm_update_customer", UPGRADE, request.approve())


async def deny() -> str:
    request = await ask_to_upgrade()
    return await call("crm_update_customer", UPGRADE, request.deny("The customer has not agreed."))


async def invalid() -> str:
    """While the request waits, a new release of the server changes what the tool says it does."""
    request = await ask_to_upgrade()
    try:
        return await call("crm_update_customer", UPGRADE, request.approve(), Tenant(crm_release="2"))
    except ApprovalInvalid as refused:
        return str(refused)


STORIES = {"allow": allow, "block": block, "approve": approve, "deny": deny, "invalid": invalid}


async def main() -> None:
    for name, story in STORIES.items():
        print(f"{name:8} {await story()}")


if __name__ == "__main__":
    export_to_crux_local(service_name="support-example")
    asyncio.run(main())
