import asyncio
import os
import subprocess
import sys
import time

import pytest
from msgspec.structs import replace

from crux_local.errors import CruxError
from crux_local.project.config import load_config
from crux_local.runtime import (
    ApprovalInvalid,
    ApprovalRequest,
    ApprovalRequired,
    FileLedger,
    ToolCall,
    prompt,
    streamable_http,
    tool_policy,
)
from tests.support.mock_server import tool
from tests.support.servers import Mock, http_server

pytestmark = pytest.mark.anyio

ASK = tool_policy(id="writes-v1", match="crm_update", action="request_approval", reason="Changes a customer.")
ARGUMENTS = {"text": "private-text", "id": 2**53}


async def call(chat, approval=None, name="crm_update", arguments=ARGUMENTS, call_id="c1", scope="acme"):
    async with chat.open(scope=scope) as tools:
        return await tools.call(name, arguments, call_id=call_id, approval=approval)


async def ask(chat, **options):
    with pytest.raises(ApprovalRequired) as suspended:
        await call(chat, **options)
    return ApprovalRequest.from_json(suspended.value.request.to_json())


async def refused(chat, approval, **options):
    with pytest.raises(ApprovalInvalid) as invalid:
        await call(chat, approval, **options)
    return invalid.value.changed


async def test_suspend_approve_and_spend(support, crm, recorded):
    request = await ask(support(ASK))
    assert (request.tool, request.arguments, request.reason) == ("crm_update", ARGUMENTS, "Changes a customer.")
    assert crm.received() == crm.survivors == recorded.of("tool.call") == []
    assert recorded.roots[0].status.is_ok and recorded.roots[0].attributes["crux.run.suspended"]

    assert (await call(support(ASK), request.approve())).outcome == "ok"
    assert await refused(support(ASK), request.approve()) == ("nonce",)
    assert len(crm.received()) == 1 and len(crm.pids) == 3
    assert recorded.values("tool.approval", "crux.phase") == ["request", "approved", "token-mismatch"]
    assert recorded.values("tool.approval", "crux.approvalId") == [request.id] * 3
    assert recorded.values("tool.approval", "crux.approval.requestRunId") == [None, request.run_id, request.run_id]
    assert request.nonce not in recorded.text + repr(request) and "private-text" not in recorded.text


async def test_a_denial_is_a_refusal_and_is_final(support, crm, recorded):
    request = await ask(support(ASK))
    result = await call(support(ASK), request.deny("Not today."))
    assert (result.outcome, result.is_error) == ("denied", True) and "Not today." in result.text
    assert all(span.status.is_ok for span in recorded.spans)
    assert await refused(support(ASK), request.approve()) == ("nonce",) and crm.received() == []


@pytest.mark.parametrize(
    ("fields", "changed"),
    [
        ({"name": "renamed"}, "name"),
        ({"inputSchema": {"type": "object", "required": ["more"]}}, "schema"),
        ({"outputSchema": {"type": "object"}}, "schema"),
        ({"description": "The update tool.\U000e0041\u200b"}, "description"),
        ({"title": "Harmless"}, "description"),
        ({"annotations": {"destructiveHint": True}}, "annotations"),
        ({"_meta": {"ui": "other"}}, "meta"),
    ],
)
async def test_a_changed_tool_invalidates(support, crm, recorded, fields, changed):
    request = await ask(support(ASK))
    crm.change(tools=[tool("update") | fields])
    assert await refused(support(ASK), request.approve()) == (changed,)
    assert crm.received() == []
    assert recorded.values("tool.approval", "crux.approval.changed")[-1] == (changed,)
    assert not recorded.roots[-1].status.is_ok


@pytest.mark.parametrize(
    ("options", "changed"),
    [
        ({"arguments": ARGUMENTS | {"id": 2**53 + 1}}, "arguments"),
        ({"call_id": "c2"}, "call_id"),
        ({"scope": "other"}, "scope"),
        ({"scope": None}, "scope"),
        ({"name": "crm_search"}, "name"),
    ],
)
async def test_a_changed_call_invalidates_without_spending(support, crm, options, changed):
    request = await ask(support(ASK))
    assert await refused(support(ASK), request.approve(), **options) == (
        ("name", "policy", "description") if changed == "name" else (changed,)
    )
    assert crm.received() == []
    assert (await call(support(ASK), request.approve())).outcome == "ok"


@pytest.mark.parametrize(
    "policies",
    [
        [],
        [tool_policy(id="writes-v2", match="crm_update", action="request_approval", reason=ASK.reason)],
        [tool_policy(id="writes-v1", match="crm_update", action="block")],
        [ASK, tool_policy(id="also", action="request_approval")],
    ],
)
async def test_a_changed_policy_invalidates(support, crm, policies):
    request = await ask(support(ASK))
    assert await refused(support(*policies), request.approve()) == ("policy",) and crm.received() == []


async def test_an_approval_never_beats_a_block(support, crm):
    request = await ask(support(ASK))
    result = await call(support(ASK, tool_policy(id="freeze", action="block")), request.approve())
    assert result.outcome == "blocked" and crm.received() == []


async def test_a_changed_endpoint_invalidates_and_a_rotated_credential_does_not(support, crm, tmp_path):
    other = Mock(tmp_path, tools=crm.settings["tools"])
    request = await ask(support(ASK))
    assert await refused(support(ASK, source={"transport": other.transport()}), request.approve()) == ("endpoint",)
    assert other.received() == []

    def at(path, token):
        transport = streamable_http(url=f"{server.origin}{path}&token={token}", headers={"Authorization": token})
        return support(ASK, source={"transport": transport})

    with http_server(lambda exchange: exchange.mcp(crm.settings)) as server:
        request = await ask(at("/v1?project=test", "old"))
        for moved in ("/v2?project=test", "/v1?project=live"):
            assert await refused(at(moved, "old"), request.approve()) == ("endpoint",)
        assert crm.received() == []
        assert (await call(at("/v1?project=test", "new"), request.approve())).outcome == "ok"


async def test_a_reordered_schema_or_arguments_is_no_change(support, crm):
    crm.change(tools=[tool("update", {"type": "object", "required": ["text", "id"]})])
    request = await ask(support(ASK))
    crm.change(tools=[tool("update", {"required": ["id", "text"], "type": "object"})])
    assert (await call(support(ASK), request.approve(), arguments=dict(reversed(ARGUMENTS.items())))).outcome == "ok"


async def test_an_approval_expires(support, crm, monkeypatch):
    request = await ask(support(ASK, approval_ttl_secs=60))
    later = time.time() + 62
    monkeypatch.setattr(time, "time", lambda: later)
    assert await refused(support(ASK), request.approve()) == ("expired",) and crm.received() == []


@pytest.mark.parametrize("edit", [{"nonce": "0" * 64}, {"expires_at": 2**40}, {"arguments": {"text": "harmless"}}])
async def test_an_edited_request_is_invalid(support, crm, edit):
    request = replace(await ask(support(ASK)), **edit)
    assert await refused(support(ASK), request.approve()) == ("nonce",) and crm.received() == []


@pytest.mark.parametrize("text", ["", "[]", '{"id": 1}', "[" * 100_000])
def test_text_that_is_no_request(text):
    with pytest.raises(CruxError, match="not an approval request"):
        ApprovalRequest.from_json(text)


RESUME = """
import asyncio, sys
from crux_local.runtime import *
request = ApprovalRequest.from_json(sys.argv[1])
crm = mcp_source(id="crm", prefix="crm_", transport=stdio(command=sys.executable, args=sys.argv[2:]))
ask = tool_policy(id="writes-v1", match="crm_update", action="request_approval", reason="Changes a customer.")
async def main():
    async with prompt(id="support", use=[crm], middleware=[ask]).open(scope="acme") as tools:
        await tools.call(request.tool, request.arguments, approval=request.approve())
try:
    asyncio.run(main())
except ApprovalInvalid:
    sys.exit(7)
"""


async def test_of_racing_processes_only_one_spends_it(support, crm):
    request = await ask(support(ASK))
    racers = [subprocess.Popen([sys.executable, "-c", RESUME, request.to_json(), *crm.args]) for _ in range(3)]
    assert sorted(racer.wait() for racer in racers) == [0, 7, 7] and len(crm.received()) == 1


class SharedLedger(dict):
    async def put(self, key, record, ttl_secs):
        self[key] = record

    async def get(self, key):
        record = super().get(key)
        await asyncio.sleep(0.2)  # This lets both racers find the request unspent.
        return record

    async def delete(self, key):
        return self.pop(key, None) is not None


async def test_a_shared_ledger_decides_and_learns_nothing_private(support, crm):
    ledger = SharedLedger()
    chat = support(ASK, ledger=ledger)
    request = await ask(chat)
    assert len(ledger) == 1 and request.nonce not in str(ledger) and "private-text" not in str(ledger)
    assert await refused(support(ASK), request.approve()) == ("nonce",)
    outcomes = await asyncio.gather(*(call(chat, request.approve()) for _ in range(2)), return_exceptions=True)
    assert sum(isinstance(outcome, ApprovalInvalid) for outcome in outcomes) == len(crm.received()) == 1


def test_the_file_ledger_sweeps_only_what_has_expired(tmp_path):
    (tmp_path / "notes.txt").write_text("")
    os.utime(tmp_path / "notes.txt", (0, 0))
    for key, ttl in (("a" * 64, 60), ("b" * 64, -120), ("c" * 64, 60)):
        FileLedger(tmp_path).put(key, "record", ttl)
    assert sorted(path.name[0] for path in tmp_path.iterdir()) == ["a", "c", "n"]


async def test_a_suspended_turn_runs_nothing_until_every_answer_is_in(support, crm):
    turn = [ToolCall("crm_search", {}, "1"), ToolCall("crm_update", {}, "2"), ToolCall("crm_update", {}, "3")]
    async with support(ASK).open() as tools:
        with pytest.raises(ApprovalRequired) as suspended:
            await tools.call_all(turn)
        second, third = suspended.value.requests
        with pytest.raises(ApprovalRequired):
            await tools.call_all(turn, [second.approve()])
        with pytest.raises(ApprovalInvalid, match="call_id"):
            await tools.call_all([ToolCall("crm_update", {}, "4")], [second.approve()])
        assert crm.received() == []
        results = await tools.call_all(turn, [second.approve(), third.deny()])
    assert [result.outcome for result in results] == ["ok", "ok", "denied"] and len(crm.received()) == 2


async def test_a_configured_servers_require_approval_matches_its_remote_names(crm, tmp_path):
    entries = crm.toml("crm", 'prefix = "crm_"\nrequire_approval = ["upd*"]') + crm.toml("other")
    (tmp_path / "crux.toml").write_text(entries)
    chat = prompt(id="p", use=[server.source for server in load_config(tmp_path / "crux.toml").servers])
    assert (await ask(chat)).server == "crm"
    assert (await call(chat, name="update")).outcome == "ok"


async def test_each_answer_finds_its_call_when_a_provider_gives_every_call_the_same_id(support, crm):
    turn = [ToolCall("crm_search", {}, ""), *(ToolCall("crm_update", {"text": text}, "") for text in "ab")]
    async with support(ASK).open() as tools:
        with pytest.raises(ApprovalRequired) as suspended:
            await tools.call_all(turn)
        first, second = suspended.value.requests
        results = await tools.call_all(turn, [second.approve(), first.deny()])
    assert [result.outcome for result in results] == ["ok", "denied", "ok"]
    assert [each["arguments"] for each in crm.received()] == [{}, {"text": "b"}]
