"""Passes on all but tool calls: prompts, completions, logging, tasks, and whatever else a server understands."""

import asyncio
import logging
from collections import Counter
from collections.abc import Sequence

import mcp_types as types

from crux_local import limits
from crux_local.gateway.calls import PLAN_MODE, next_attempt, outage
from crux_local.gateway.config import GatewayConfig
from crux_local.gateway.eras import is_modern
from crux_local.gateway.messages import ClientRequest, as_object, method_not_found, without
from crux_local.gateway.relay import LOG_LEVELS, ClientSide
from crux_local.gateway.upstream import Runs, Upstream
from crux_local.gateway.upstream_group import UpstreamGroup, with_server
from crux_local.privacy.escaping import one_line
from crux_local.runtime.failure import Failure
from crux_local.runtime.protocol import Json, RpcError
from crux_local.runtime.tools import trace_context

logger = logging.getLogger(__name__)

TASKS_EXTENSION = "io.modelcontextprotocol/tasks"
# What is declared on behalf of a server that has not connected yet, since a client asks only once.
_ANY_SERVER: Json = {"prompts": {}, "resources": {"subscribe": True}, "logging": {}, "completions": {}}
_OLD_RESOURCE_NOT_FOUND = -32002
_MOST_TASKS = 10_000


class Forwarder:
    """One client's servers, for requests that no rule applies to."""

    def __init__(self, setup: GatewayConfig, side: ClientSide, offer: UpstreamGroup, runs: Runs):
        self._setup, self._side, self._offer, self._runs = setup, side, offer, runs

    @property
    def all(self) -> list[Upstream]:
        """Nothing is passed on from a server that the lock lacks."""
        if self._setup.settings.tools_only:
            return []
        return [each for each in self._offer.upstreams.values() if self._setup.guard.knows(each.id)]

    async def having(self, capability: str) -> list[Upstream]:
        await self._offer.settle()
        return [each for each in self.all if capability in each.capabilities]

    def not_found(self, what: str, data: Json | None = None) -> RpcError:
        """A server that has never connected may be the one that has it."""
        absent = ", ".join(one_line(each.id) for each in self.all if each.connection is None)
        return RpcError(types.INVALID_PARAMS, f"{what} (not connected: {absent})" if absent else what, data)

    def capabilities(self) -> Json:
        merged: Json = {}
        for upstream in self.all:
            merged = _merged(merged, self._usable(upstream) if upstream.connection else _ANY_SERVER)
        merged["tools"] = {}
        # Any list changes when a server connects late.
        for name in merged.keys() & {"tools", "prompts", "resources"}:
            merged[name] = as_object(merged[name]) | {"listChanged": True}
        return merged

    def _usable(self, upstream: Upstream) -> Json:
        capabilities = upstream.capabilities
        if self.can_run_tasks(upstream):
            return capabilities
        extensions = without(as_object(capabilities.get("extensions")), TASKS_EXTENSION)
        return without(capabilities, "tasks", "extensions") | ({"extensions": extensions} if extensions else {})

    def can_run_tasks(self, upstream: Upstream) -> bool:
        """Tasks differ between the eras. Their results come later, where no hook would see them."""
        return upstream.is_modern == is_modern(self._side.client) and not self._offer.hooks.see_results

    def instructions(self) -> str:
        if self._setup.plan:
            return PLAN_MODE
        parts = []
        for upstream in self.all:
            text = upstream.connection.session.instructions if upstream.connection else None
            if not text or not isinstance(text, str):
                continue
            prefix = upstream.server.source.selection.prefix
            if prefix:
                text = f"The names of its tools and prompts start with {prefix} here.\n\n{text}"
            parts.append(f"# The server {upstream.id}\n\n{text}" if prefix or len(self.all) > 1 else text)
        return "\n\n".join(parts)

    async def forward(self, upstream: Upstream, request: ClientRequest, params: Json) -> Json:
        """Raises `RpcError`: the server's own, or one that says why it gave none."""
        try:
            async with upstream.turn(request):
                await upstream.ready()
                return await self._send(upstream, request, params)
        except Failure as failure:
            error = failure.reply or RpcError(types.INTERNAL_ERROR, f"{upstream.id}: {failure.summary}.")
            if error.code == _OLD_RESOURCE_NOT_FOUND and is_modern(self._side.client):
                error = RpcError(types.INVALID_PARAMS, error.message, error.data)
            raise error from None

    async def _send(self, upstream: Upstream, request: ClientRequest, params: Json) -> Json:
        connection = upstream.connection
        if connection is None or upstream.state != "connected":
            raise RpcError(types.INTERNAL_ERROR, f"{outage(upstream).summary}. {next_attempt(upstream)}")
        attributes = {"crux.serverId": upstream.id}
        with (
            upstream.in_use(),
            self._runs.use(is_call=True) as run,
            run.request(one_line(request.method)[:128], attributes, connection.privacy) as step,
        ):
            return await upstream.relay.request(connection.session, request, params, trace_context(step))

    async def list_all(
        self, upstreams: Sequence[Upstream], request: ClientRequest, key: str
    ) -> list[tuple[Upstream, Json]]:
        """Every page of each server's list. One server's failure leaves the others' entries."""
        lists = await asyncio.gather(*(self._list(each, request, key) for each in upstreams))
        errors = [each for each in lists if isinstance(each, RpcError)]
        if errors and len(errors) == len(lists):
            raise errors[0]
        found = []
        for upstream, entries in zip(upstreams, lists, strict=True):
            if not isinstance(entries, RpcError):
                found += [(upstream, entry) for entry in entries]
            elif entries.code != types.METHOD_NOT_FOUND:
                logger.warning("%s is left out of %s: %s", one_line(upstream.id), request.method, entries)
        return found

    async def _list(self, upstream: Upstream, request: ClientRequest, key: str) -> list[Json] | RpcError:
        entries: list[Json] = []
        params = without(request.params, "cursor")
        cursors: list[object] = []
        while len(cursors) < limits.LISTING_PAGES:
            try:
                page = await self.forward(upstream, request, params)
            except RpcError as error:
                return error
            if isinstance(page.get(key), list):
                entries += [entry for entry in page[key] if isinstance(entry, dict)]
            cursor = page.get("nextCursor")
            if cursor is None:
                return entries
            if cursor in cursors:
                break
            cursors.append(cursor)
            params = params | {"cursor": cursor}
        summary = f"its list repeats a cursor, or runs past the limit of {limits.LISTING_PAGES} pages"
        return RpcError(types.INTERNAL_ERROR, f"{upstream.id}: {summary}.")

    async def set_log_level(self, request: ClientRequest) -> Json:
        level = request.text("level")
        if level not in LOG_LEVELS:
            raise RpcError(types.INVALID_PARAMS, f"level must be one of {', '.join(LOG_LEVELS)}")
        self._side.log_level = level
        await asyncio.gather(*(self.restore_log_level(each) for each in await self.having("logging")))
        return {}

    async def restore_log_level(self, upstream: Upstream) -> None:
        """A server of the newer era is told with each request."""
        if self._side.log_level and "logging" in upstream.capabilities and not upstream.is_modern:
            await upstream.tell("logging/setLevel", {"level": self._side.log_level})

    async def forward_unknown(self, request: ClientRequest) -> Json:
        """With several servers, nothing says which an unknown method is for."""
        could_pass_the_rules = self._setup.plan or request.method.casefold().startswith("tools/")
        if len(self._offer.upstreams) != 1 or not self.all or could_pass_the_rules:
            raise method_not_found(request.method)
        return await self.forward(self.all[0], request, request.params)


class PromptRouter:
    """They take their server's prefix, as tools do. A name that two servers use also takes the server's name."""

    def __init__(self, servers: Forwarder):
        self._servers = servers
        # The server and its own name for each prompt, from the latest listing.
        self._routes: dict[str, tuple[Upstream, str]] = {}

    async def listing(self, request: ClientRequest) -> Json:
        listed = await self._servers.list_all(await self._servers.having("prompts"), request, "prompts")
        names = [upstream.server.source.selection.prefix + str(prompt.get("name")) for upstream, prompt in listed]
        uses = Counter(name for name, _ in {(name, pair[0].id) for name, pair in zip(names, listed, strict=True)})
        prompts = []
        self._routes = {}
        for name, (upstream, prompt) in zip(names, listed, strict=True):
            exposed = with_server(upstream.id, name) if uses[name] > 1 else name
            self._routes[exposed] = upstream, str(prompt.get("name"))
            prompts.append(prompt | {"name": exposed})
        return {"prompts": prompts}

    async def get(self, request: ClientRequest) -> Json:
        upstream, name = await self.route(request.text("name"), request)
        return await self._servers.forward(upstream, request, request.params | {"name": name})

    async def route(self, name: str, request: ClientRequest) -> tuple[Upstream, str]:
        upstreams = await self._servers.having("prompts")
        # A server may answer for a prompt that it does not list.
        possible = [each for each in upstreams if name.startswith(each.server.source.selection.prefix)]
        if name not in self._routes and len(upstreams) > 1:
            await self.listing(ClientRequest("prompts/list", {}, request.channel))
        if name in self._routes and self._routes[name][0] in upstreams:
            return self._routes[name]
        if len(possible) == 1:
            return possible[0], name.removeprefix(possible[0].server.source.selection.prefix)
        raise self._servers.not_found(f"Unknown prompt {one_line(name[:128])}")


class TaskRouter:
    """A server may answer a call with a task, which the client then asks about by its id."""

    def __init__(self, servers: Forwarder):
        self._servers = servers
        self._owners: dict[str, Upstream] = {}

    def note(self, upstream: Upstream, result: Json) -> None:
        id = as_object(result.get("task", result)).get("taskId")
        if isinstance(id, str):
            self._owners[id] = upstream
            if len(self._owners) > _MOST_TASKS:
                del self._owners[next(iter(self._owners))]

    async def serve(self, request: ClientRequest) -> Json:
        upstreams = [each for each in self._servers.all if self._servers.can_run_tasks(each)]
        if not upstreams:
            raise method_not_found(request.method)
        if len(upstreams) == 1:
            return await self._servers.forward(upstreams[0], request, request.params)
        if request.method == "tasks/list":
            listed = await self._servers.list_all(upstreams, request, "tasks")
            for upstream, task in listed:
                self.note(upstream, task)
            return {"tasks": [task for _, task in listed]}
        owner = self._owners.get(request.text("taskId"))
        if owner is None:
            raise RpcError(types.INVALID_PARAMS, "no server has a task with this id")
        return await self._servers.forward(owner, request, request.params)


def _merged(first: Json, second: Json) -> Json:
    """Capabilities that either has."""
    merged = dict(first)
    for key, value in second.items():
        both_nest = isinstance(value, dict) and isinstance(first.get(key), dict)
        if both_nest:
            merged[key] = _merged(first[key], value)
        elif value is not None:
            merged[key] = first.get(key) or value
    return merged
