"""A server may list more tools to a client that declares more capabilities, which is no drift."""

import pytest

from crux_local.runs import vocabulary
from crux_local.views.drift import drift_feed
from crux_local.views.tool import tool_detail
from tests.support.crux_runs import tool
from tests.support.listings import by_runtime, deliver, failure

CLIENTS = {"discover": [], "editor": ["roots", "sampling"], "other": ["roots"]}


def listing(step, at):
    if step == "fails":
        return failure(at)
    client, names = step.split()
    run = by_runtime([tool(name, f"Does {name}.", **{name: "string"}) for name in names], at)
    if CLIENTS[client]:
        run.spans[1].attributes |= vocabulary.capabilities_attribute(CLIENTS[client])
    return run


# The lists in turn; then the changes, the availability of x, and the capabilities that it is not listed to.
STORIES = [
    ("editor ax, discover a, discover a, editor ax, discover a, editor ax, discover a", [], "active", [()]),
    ("discover a, editor ax, discover a, editor ax, discover a", ["added x"], "active", [()]),
    ("editor ax, discover a, other ax", [], "active", [()]),
    ("editor a, discover ax, editor a", ["added x"], "active", [("roots", "sampling")]),
    ("editor ax, discover a, editor ax, fails, discover a", [], "active", [()]),
    ("editor ax, discover a", ["removed x"], "removed", []),
    ("editor ax, discover ax, discover a", ["removed x"], "removed", []),
    ("editor ax, discover a, editor ax, editor a, discover a", ["removed x"], "removed", []),
    ("editor ax, discover a, editor a, editor ax", ["removed x", "added x"], "active", []),
    ("editor ax, discover a, discover ax", ["removed x", "added x"], "active", []),
    ("editor ax, discover a, editor ax, discover ax", [], "active", []),
    ("editor ax, discover ax, discover a, editor ax, discover a", ["removed x", "added x"], "active", [()]),
]


@pytest.mark.parametrize(("story", "changes", "availability", "not_listed_to"), STORIES)
def test_a_list_is_judged_by_those_for_the_same_capabilities(local, story, changes, availability, not_listed_to):
    deliver(local, [listing(step, at) for at, step in enumerate(story.split(", "))])
    events = sorted(local.view(drift_feed).changes, key=lambda event: event.at)
    assert [f"{each.kind} {each.remote_name}" for event in events for each in event.tools] == changes
    shown = local.view(tool_detail, "crm", "x")
    assert (shown.availability, list(shown.not_listed_to)) == (availability, not_listed_to)


def test_only_the_names_that_mcp_defines_are_recorded():
    declared = {"sampling": {}, "ada@example.com": {}, "roots": {"listChanged": True}}
    assert vocabulary.capabilities_attribute(declared) == {"crux.client.capabilities": "roots,sampling"}
