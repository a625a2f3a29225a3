"""Which tools a server has, from every kind of report and in every order."""

from random import Random

import msgspec
import pytest

from crux_local.catalog.availability import replay_availability
from crux_local.catalog.definitions import Listing
from crux_local.runs import vocabulary
from crux_local.views.history import read_history
from crux_local.views.server_state import read_server_state
from tests.support.crux_runs import CruxRun, listed_tools, tool


def tools(names):
    return [tool(name, q="string") for name in names]


def selected(names, at, of=None):
    """Crux's spans and its index update. `of` is how many tools the server listed."""
    run = CruxRun(start=at * 1000)
    run.discover("crm", tools(names)).attributes["discoveredToolCount"] = of or len(names)
    return run


def traced(names, at, calls=""):
    """Crux's spans alone, which carry a fingerprint and no list."""
    run = selected(names, at)
    run.updates.clear()
    for name in calls:
        run.call("crm", name)
    return run


def whole(names, at, complete=True, **authored):
    """Our own runtime's spans, which carry the server's whole list."""
    run = traced(names, at)
    connect, discover = run.spans
    listing = Listing(listed_tools(tools(names)), "whole", complete)
    connect.attributes[vocabulary.AUTHORED] = msgspec.json.encode(vocabulary.AuthoredSettings(**authored)).decode()
    discover.attributes[vocabulary.LISTING] = msgspec.json.encode(listing).decode()
    discover.status = "ok" if complete else "error"
    return run


def failed(at):
    run = CruxRun(start=at * 1000)
    run.connect("crm", error="refused")
    return run


def deliver(local, runs):
    for run in runs:
        local.send(*run.otel())
        local.send_updates(*run.updates)
    return local


STORIES = {
    "an outage is no removal": ([whole("ab", 0), failed(1)], "failed", "stale stale"),
    "a recovery": ([whole("ab", 0), failed(1), whole("ab", 2)], "ok", "active active"),
    "a removal": ([whole("ab", 0), whole("a", 1)], "ok", "active removed"),
    "a failure leaves it removed": ([whole("ab", 0), whole("a", 1), failed(2)], "failed", "stale removed"),
    "a listing brings it back": ([whole("ab", 0), whole("a", 1), whole("ab", 2)], "ok", "active active"),
    "half a listing removes nothing": ([whole("ab", 0), whole("a", 1, complete=False)], "failed", "stale stale"),
    "a selection removes what a selection showed": ([selected("ab", 0), selected("a", 1)], "ok", "active removed"),
    "but not what it left out": ([whole("ab", 0), selected("a", 1, of=2)], "ok", "active active"),
    "what no app selects is stale": ([selected("ab", 0, of=3), selected("a", 1, of=3)], "ok", "active stale"),
    "a known fingerprint is its list": ([selected("ab", 0), failed(1), traced("ab", 2)], "ok", "active active"),
    "even if the list comes later": ([traced("ab", 0), selected("ab", 1)], "ok", "active active"),
    "an unknown fingerprint proves what is called": (
        [selected("ab", 0), traced("ac", 1, "c")],
        "ok",
        "stale stale active",
    ),
    "and does so whenever it recurs": ([traced("ab", 0, "a"), failed(1), traced("ab", 2, "b")], "ok", "active active"),
    "an allowed tool that never came": ([whole("a", 0, allow=("a", "b"))], "ok", "active expected"),
}


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("story", STORIES)
def test_availability(local, story, order):
    runs, status, expected = STORIES[story]
    deliver(local, runs[::order])
    assert (local.servers(), local.tools("crm")) == ({"crm": status}, dict(zip("abc", expected.split(), strict=False)))


def test_a_call_gives_fingerprints_and_no_schema(local):
    [called] = deliver(local, [traced("ab", 0, "a")]).server("crm").tools
    assert called.input_fingerprint.startswith("sha256:") and not called.has_schema


def history(random):
    def any_run(at):
        names = "".join(random.sample("abcd", random.randint(1, 3)))
        kinds = [
            whole(names, at),
            whole(names, at, False),
            selected(names, at),
            traced(names, at, names[0]),
            failed(at),
        ]
        return random.choice(kinds)

    # Few distinct times and lists, so that there are ties and repeats.
    runs = [any_run(random.randrange(12)) for _ in range(8)]
    return runs + [whole("ab", random.randrange(12)) for _ in range(3)] + [failed(random.randrange(12)) for _ in "abc"]


@pytest.mark.parametrize("seed", range(30))
def test_the_catalog_is_the_same_for_every_arrival_order(new_local, seed):
    runs = history(random := Random(seed))
    first, second = deliver(new_local(), runs), deliver(new_local(), random.sample(runs * 2, len(runs) * 2))
    assert (second.server("crm"), second.drift()) == (first.server("crm"), first.drift())

    # The views skip the discoveries that later ones make redundant. That must give what all of them would.
    def from_every_one(reader):
        *_, (_, tools) = replay_availability(
            read_history(reader, "crm"), read_server_state(reader, "crm").calls, in_full_from=0
        )
        return {name: state.availability for name, state in tools.items()}

    assert first.tools("crm") == first.view(from_every_one)
