"""The gateway's own reasons to withhold a tool, on top of the runtime's."""

from crux_local.catalog.definitions import ListedTool, Listing
from crux_local.gateway import bridge
from crux_local.gateway.drift_guard import DriftGuard
from crux_local.gateway.eras import tool_flaw
from crux_local.runs.diagnosis import Diagnosis
from crux_local.runtime.connection import Discovery
from crux_local.runtime.selection import withholding


def vetted(discovery: Discovery, guard: DriftGuard) -> Listing:
    """Comparing changed schemas can take a moment, so run this off the event loop."""
    server = discovery.connection.source.id

    def problem(tool: ListedTool) -> Diagnosis | None:
        name, raw = tool.exposed_name, discovery.raw_tools[tool.definition.name]
        if name in bridge.INPUTS:
            fix = f"Set a prefix on {server}, or leave the tool out with a filter."
            return Diagnosis("discover", "name_collision", f'"{name}" is the name of a tool of the gateway', fix)
        if flaw := tool_flaw(raw):
            fix = "Correct the definition in the server, or leave the tool out with a filter."
            return Diagnosis("discover", "invalid_schema", f'"{name}" has an invalid definition: {flaw}', fix)
        return guard.problem(server, name, raw)

    return withholding(discovery.listing, problem)
