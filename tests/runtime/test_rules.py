"""Rules that match nothing, or only nearly, and checks that are cancelled."""

import asyncio
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from crux_local.runtime import ApprovalRequired, tool_middleware, tool_policy
from crux_local.runtime.patterns import glob
from crux_local.runtime.selection import Selection

pytestmark = pytest.mark.anyio

NAMES = ["read", "write", "get_user", "set_role"]


def warnings_in(recorded):
    lists = [json.loads(text) for text in recorded.values("mcp.discover", "crux.warnings") if text]
    return [warning["summary"] for each in lists for warning in each]


@pytest.mark.parametrize(
    ("rules", "offered", "said"),
    [
        ({"deny": ("fs_write",)}, 3, ""),
        ({"deny": ("{get,set}_{user,role}",)}, 2, ""),
        ({"deny": ("[A-Z]*",)}, 4, '"[A-Z]*" matches no tool.'),
        ({"deny": ("Write ",)}, 3, 'so it is applied to "write". Did you mean "write"?'),
        ({"deny": ("{read,wrte}",)}, 3, 'blocked_tools "wrte" matches no tool. Did you mean "write"?'),
        ({"deny": ("!read",)}, 4, "cannot be negated"),
        ({"deny": ("*_user",), "globs": False}, 3, 'applied to "get_user". Name each tool: deny takes exact names'),
        ({"allow": ("fs_read", "write")}, 1, 'allowed_tools "fs_read" matches no tool. Write "read"'),
        ({"allow": ("READ",)}, 0, 'Did you mean "read"?'),
        ({"require_approval": ("delete_*",)}, 4, 'require_approval "delete_*" matches no tool.'),
    ],
)
def test_what_a_doubtful_rule_does_and_says(rules, offered, said):
    selection = Selection(**{"prefix": "fs_", "globs": True} | rules)
    warnings = [f"{each.summary}. {each.fix}" for each in selection.unmatched_rules(NAMES)]
    assert len(selection.exposed_names(NAMES)) == offered
    assert [said in warning for warning in warnings] == ([True] if said else [])


patterns = st.lists(st.text("abAB_-*?[]{}, ", max_size=5), max_size=3).map(tuple)


@given(
    names=st.lists(st.text("abAB_-", min_size=1, max_size=3), max_size=5),
    prefix=st.sampled_from(["", "a_", "B-"]),
    allow=st.none() | patterns,
    deny=patterns,
)
def test_doubt_never_widens_and_a_rule_without_effect_is_never_silent(names, prefix, allow, deny):
    selection = Selection(prefix=prefix, allow=allow, deny=deny, globs=True)
    for name in names:
        if selection.hidden_by(name) is None:
            assert allow is None or any(glob(rule)(name) for rule in allow)
            assert not any(glob(rule)(each) for rule in deny for each in (name, prefix + name))
    for rule in deny:
        alone = Selection(prefix=prefix, deny=(rule,), globs=True)
        assert alone.unmatched_rules(names) or any(map(alone.hidden_by, names))


@pytest.mark.parametrize("match", ["update", "CRM_Update", "crm_{delete,Update}", re.compile(r"^update$")])
async def test_a_policy_that_misses_the_exposed_name_is_applied_and_reported(support, crm, recorded, match):
    async with support(tool_policy(id="no", match=match, action="block")).open() as tools:
        assert (await tools.call("crm_update")).outcome == "blocked"
        assert (await tools.call("crm_search")).outcome == "ok"
    assert any('applied to "crm_update"' in warning for warning in warnings_in(recorded))
    async with support(tool_policy(id="ask", match=match, action="request_approval")).open() as tools:
        with pytest.raises(ApprovalRequired) as required:
            await tools.call("crm_update")
        assert [call["name"] for call in crm.received()] == ["search"]
        assert (await tools.call("crm_update", approval=required.value.requests[0].approve())).outcome == "ok"


async def test_rules_that_match_nothing_are_in_every_run_and_logged_once(support, recorded, caplog):
    chat = support(tool_middleware(id="audit", match="crm_serach"), source={"deny": ["crm_update", "erase"]})
    for _ in range(2):
        async with chat.open() as tools:
            assert tools.names == ["crm_search"]
    expected = ['the pattern "crm_serach" of audit matches no tool', 'deny "erase" matches no tool']
    assert warnings_in(recorded) == expected * 2
    assert [caplog.text.count(warning) for warning in expected] == [1, 1]


async def awaits_a_cancelled_task(*_):
    lookup = asyncio.create_task(asyncio.sleep(9))
    lookup.cancel()
    await lookup


@pytest.mark.parametrize(
    "rule",
    [
        tool_policy(id="check", action="allow", when=awaits_a_cancelled_task),
        tool_middleware(id="check", before=awaits_a_cancelled_task),
        tool_middleware(id="check", after=awaits_a_cancelled_task),
    ],
)
async def test_a_check_that_awaits_a_cancelled_task_costs_only_its_call(support, rule):
    async with support(rule).open() as tools:
        assert (await tools.call("crm_search")).outcome == "blocked"


async def test_the_application_can_still_cancel_a_call_inside_a_check(support, crm):
    async with support(tool_middleware(id="slow", before=lambda call: asyncio.sleep(9))).open() as tools:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(tools.call("crm_search"), 0.05)
    assert crm.received() == []
