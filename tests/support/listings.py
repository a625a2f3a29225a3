"""Discoveries of one server, as each kind of consumer reports them. Times are in seconds."""

import msgspec

from crux_local.catalog.definitions import Definition, ListedTool, Listing, list_fingerprint
from crux_local.runs import vocabulary
from tests.support.crux_runs import CruxRun


def by_devtools(tools, at, *, prompt=None, allow=None, prefix="", spans=True, update=True, server="crm"):
    """Crux for TypeScript. Its update has the selected tools, and its spans have the count and the prompt."""
    selected = [tool for tool in tools if allow is None or tool["name"] in allow]
    run = CruxRun(name=prompt or "run", start=at * 1000)
    discover = run.discover(server, selected, prefix)
    discover.attributes |= {"discoveredToolCount": len(tools)} | ({"promptId": prompt} if prompt else {})
    if not spans:
        run.spans.clear()
    if not update:
        run.updates.clear()
    return run


def by_runtime(tools, at, *, prompt=None, allow=None, prefix="", release=None, server="crm"):
    """Our own runtime, or with no prompt `crux discover`. It reports the whole list, and what its rules hide."""
    run = by_devtools(tools, at, prompt=prompt, allow=allow, prefix=prefix, update=False, server=server)
    listed = tuple(
        ListedTool(
            Definition.from_json(tool, b"key"),
            prefix + tool["name"],
            hidden_by=None if allow is None or tool["name"] in allow else "not in allow",
        )
        for tool in tools
    )
    connect, discover = run.spans
    authored = vocabulary.AuthoredSettings(prefix=prefix, allow=None if allow is None else tuple(allow))
    connect.attributes[vocabulary.AUTHORED] = msgspec.json.encode(authored).decode()
    connect.attributes |= {"serverVersion": release} if release else {}
    discover.attributes[vocabulary.LISTING] = msgspec.json.encode(Listing(listed)).decode()
    discover.attributes["toolListFingerprint"] = list_fingerprint(listed)
    return run


def failure(at, prompt=None, server="crm"):
    run = CruxRun(start=at * 1000)
    run.connect(server, error="refused").attributes.update({"promptId": prompt} if prompt else {})
    return run


def spans_of(runs):
    return [span for run in runs if run.spans for span in run.otel()]


def deliver(local, runs):
    local.send(*spans_of(runs))
    local.send_updates(*(update for run in runs for update in run.updates))
    return local
