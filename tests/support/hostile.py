"""Markup, template syntax and terminal escapes, in every field that a page or a command shows."""

from tests.support.crux_runs import CruxRun, tool

MARKUP = "<img src=x onerror=alert(1)><script>alert(1)</script>\"'{{7*191}}{%raw%}"
MARKUP += "[red]\x1b[31m\x1b]0;t\x07\u202e/tools/?#%"
SERVER, TOOL = f"s{MARKUP}", f"t{MARKUP}"


def _tool(description, kind):
    listed = tool(TOOL, description, **{MARKUP: kind}) | {"title": MARKUP, "annotations": {MARKUP: MARKUP}}
    listed["inputSchema"]["properties"][MARKUP] |= {"description": description, "default": MARKUP}
    return listed


def hostile_runs():
    """The tool works, then changes, is blocked and fails."""
    before, after = CruxRun(MARKUP), CruxRun(MARKUP, start=5000)
    before.discover(SERVER, [_tool(MARKUP, "string")])
    before.call(SERVER, TOOL)
    after.discover(SERVER, [_tool(f"{MARKUP} and {MARKUP}", "integer")])
    after.spans[0].attributes |= {"serverName": MARKUP, "serverVersion": MARKUP, "promptId": MARKUP}
    after.call(SERVER, TOOL, {MARKUP: MARKUP}, status="error", error=MARKUP)
    after.call(SERVER, TOOL).decide(MARKUP, "block", reason=MARKUP)
    after.approval(TOOL, "request", MARKUP)
    after.add("generation.call", MARKUP, {"model": MARKUP, "inputTokens": 1})
    return before, after
