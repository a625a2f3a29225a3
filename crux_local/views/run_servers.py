"""The servers of a run's steps where the spans name none, as far as the Catalog can tell."""

from functools import cache, cached_property

from msgspec import Struct

from crux_local.runs.steps import Step, named_servers
from crux_local.store import inference
from crux_local.store.inference import CandidateServer
from crux_local.views.reader import Reader

_SHOWN = 4


class Undecided(Struct):
    """A tool that was called, and that the Catalog gives to no single server."""

    tool: str
    # Those that have a tool of that name: none, or several.
    servers: list[str]


def _listed(names: list[str], last_word: str) -> str:
    shown = names if len(names) <= _SHOWN + 1 else [*names[:_SHOWN], f"{len(names) - _SHOWN} more"]
    return f"{', '.join(shown[:-1])} {last_word} {shown[-1]}" if len(shown) > 1 else shown[0]


def notes_on(undecided: list[Undecided], *, is_mcp: bool) -> list[str]:
    """Why these calls have no server, and what would give them one."""
    by_servers: dict[tuple[str, ...], list[str]] = {}
    for each in undecided:
        # A page shows what is between backticks as a command, which no outside name may pass for.
        tool, *names = (name.replace("`", "'") for name in (each.tool, *each.servers))
        by_servers.setdefault(tuple(names), []).append(tool)
    notes = []
    for servers, tools in sorted(by_servers.items()):
        if servers:
            finding = f"{_listed(tools, 'and')} could be on {_listed(list(servers), 'or')}."
            advice = (
                "`crux discover` would settle it if that is out of date. "
                f"Otherwise have the app prefix each server's tools, as in {servers[0]}_{tools[0]}."
            )
        else:
            finding = f"No server in the Catalog has {_listed(tools, 'or')}."
            advice = ("" if is_mcp else "If an MCP server does, ") + "`crux discover` would settle which."
        notes.append(f"{finding} {advice}")
    return notes


class InferredServers:
    def __init__(self, reader: Reader, steps: list[Step]) -> None:
        self._reader, self._steps = reader, steps
        self._candidates = cache(self._find)

    def _find(self, name: str, is_runtime: bool = False) -> list[CandidateServer]:
        return inference.candidates(self._reader.db, name, named_servers(self._steps) if is_runtime else None)

    def _only(self, name: str, is_runtime: bool = False) -> CandidateServer | None:
        found = self._candidates(name, is_runtime)
        return found[0] if len(found) == 1 else None

    def tool_of(self, step: Step) -> CandidateServer | None:
        return self._only(step.infer_by, is_runtime=not step.inferred) if step.infer_by else None

    @cached_property
    def _of_connections(self) -> dict[int | None, str | None]:
        tools = inference.first_tools(self._steps)
        return {connection: inference.server_of_tools(self._reader.db, names) for connection, names in tools.items()}

    def server_of(self, step: Step) -> str | None:
        if step.infer_by == "" and step.phase != "call":
            return self._of_connections.get(step.connection)
        tool = self.tool_of(step)
        return tool.server if tool else None

    def undecided(self, calls: list[Step]) -> list[Undecided]:
        """Takes calls that have no server."""
        names = dict.fromkeys(call.infer_by for call in calls if call.inferred)
        return [
            Undecided(name, [self._reader.public_id(each.server) for each in self._candidates(name, False)])
            for name in names
            if name
        ]
