"""Passes on all but tool calls: prompts, completions, logging, tasks, and whatever else a server understands."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Sequence

from crux_local import limits
from crux_local.gateway.calls import PLAN_MODE
from crux_local.gateway.eras import is_modern
from crux_local.gateway.messages import ClientRequest, method_not_found, without
from crux_local.gateway.relay import LOG_LEVELS, ClientSide
from crux_local.gateway.upstream import RunProvider, Upstream
from crux_local.gateway.upstream_group import UpstreamGroup, qualify_name
from crux_local.privacy.escaping import one_line
from crux_local.privacy.names import safe_method_name
from crux_local.runtime import protocol
from crux_local.runtime.failure import Failure
from crux_local.runtime.protocol import Json, RpcError, as_object
from crux_local.runtime.tools import trace_context
from crux_local.runtime.tracing import StepPrivacy

logger = logging.getLogger(__name__)

TASKS_EXTENSION = "io.modelcontextprotocol/tasks"
# These are declared on behalf of a server that has not connected yet, since a client asks only once.
_ASSUMED_CAPABILITIES: Json = {"prompts": {}, "resources": {"subscribe": True}, "logging": {}, "completions": {}}
_OLD_RESOURCE_NOT_FOUND = -32002
_MOST_TASKS = 10_000
_MOST_LINKS = 10_000


class Forwarder:
    """Sends one client's requests to its servers, where no filter, hook or approval applies."""

    def __init__(self, group: UpstreamGroup, side: ClientSide, runs: RunProvider):
        self._group = group
        self._config = group.config
        self._side = side
        self._runs = runs
        # The server that last linked to each URI in a result.
        self.linked: dict[str, Upstream] = {}

    @property
    def upstreams(self) -> list[Upstream]:
        """The servers that requests may be forwarded to. A server that the lock lacks is not among them."""
        if self._config.settings.tools_only:
            return []
        return [each for each in self._group.upstreams.values() if self._config.drift_guard.allows_server(each.id)]

    async def find_with(self, capability: str) -> list[Upstream]:
        await self._group.wait_for_listings()
        return [each for each in self.upstreams if capability in each.capabilities]

    def not_found(self, what: str, data: Json | None = None) -> RpcError:
        """The error names the servers that have never connected, since one of them may have what was asked for."""
        absent = ", ".join(one_line(each.id) for each in self.upstreams if each.connection is None)
        return RpcError(protocol.INVALID_PARAMS, f"{what} (not connected: {absent})" if absent else what, data)

    def capabilities(self) -> Json:
        merged: Json = {}
        for upstream in self.upstreams:
            merged = _merge_capabilities(merged, self._usable_capabilities(upstream))
        merged["tools"] = {}
        # Any list changes when a server connects late.
        for name in merged.keys() & {"tools", "prompts", "resources"}:
            merged[name] = as_object(merged[name]) | {"listChanged": True}
        return merged

    def _usable_capabilities(self, upstream: Upstream) -> Json:
        if upstream.connection is None:
            return _ASSUMED_CAPABILITIES
        capabilities = upstream.capabilities
        if self.can_run_tasks(upstream):
            return capabilities
        extensions = without(as_object(capabilities.get("extensions")), TASKS_EXTENSION)
        return without(capabilities, "tasks", "extensions") | ({"extensions": extensions} if extensions else {})

    def can_run_tasks(self, upstream: Upstream) -> bool:
        """Tasks differ between the eras, and a task's result comes in a later request, where no hook would see it."""
        return upstream.is_modern == is_modern(self._side.client) and not self._config.has_result_hooks

    def instructions(self) -> str:
        if self._config.plan:
            return PLAN_MODE
        parts = []
        for upstream in self.upstreams:
            text = upstream.connection.session.instructions if upstream.connection else None
            if not text or not isinstance(text, str):
                continue
            prefix = upstream.prefix
            if prefix:
                text = f"The names of its tools and prompts start with {prefix} here.\n\n{text}"
            parts.append(f"# The server {upstream.id}\n\n{text}" if prefix or len(self.upstreams) > 1 else text)
        return "\n\n".join(parts)

    async def forward(self, upstream: Upstream, request: ClientRequest, params: Json) -> Json:
        """Raises the server's own `RpcError`, or an `RpcError` that says why the server gave no answer."""
        try:
            async with upstream.take_turn(request):
                await upstream.wait_until_ready()
                result = await self._send(upstream, request, params)
        except Failure as failure:
            error = failure.reply or RpcError(protocol.INTERNAL_ERROR, f"{upstream.id}: {failure.summary}.")
            if error.code == _OLD_RESOURCE_NOT_FOUND and is_modern(self._side.client):
                error = RpcError(protocol.INVALID_PARAMS, error.message, error.data)
            raise error from None
        self.remember_links(upstream, result)
        return result

    def remember_links(self, upstream: Upstream, result: Json) -> None:
        """The result of a call, a task or a prompt may link to a resource that is in no list."""
        match result:
            case {"content": list(content)}:
                pass
            case {"messages": list(messages)}:
                content = [as_object(message).get("content") for message in messages]
            case _:
                return
        for part in content:
            match part:
                case {"type": "resource_link", "uri": str(uri)} | {"resource": {"uri": str(uri)}}:
                    self.linked.pop(uri, None)
                    self.linked[uri] = upstream
                    if len(self.linked) > _MOST_LINKS:
                        del self.linked[next(iter(self.linked))]

    async def _send(self, upstream: Upstream, request: ClientRequest, params: Json) -> Json:
        connection = upstream.connection
        if connection is None or upstream.state != "connected":
            raise RpcError(protocol.INTERNAL_ERROR, f"{upstream.outage().summary}. {upstream.describe_next_attempt()}")
        attributes = {"crux.serverId": upstream.id}
        with (
            upstream.in_use(),
            self._runs.use(is_call=True) as run,
            run.request(safe_method_name(request.method), attributes, connection.privacy) as step,
        ):
            return await upstream.relay.request(connection.session, request, params, trace_context(step))

    async def list_all(
        self, upstreams: Sequence[Upstream], request: ClientRequest, key: str
    ) -> list[tuple[Upstream, Json]]:
        """Returns the entries on every page of each server's list. It raises only if every server fails."""
        lists = await asyncio.gather(*(self._list_pages(each, request, key) for each in upstreams))
        errors = [each for each in lists if isinstance(each, RpcError)]
        if errors and len(errors) == len(lists):
            raise errors[0]
        found = []
        for upstream, entries in zip(upstreams, lists, strict=True):
            if not isinstance(entries, RpcError):
                found += [(upstream, entry) for entry in entries]
            elif entries.code != protocol.METHOD_NOT_FOUND:
                privacy = upstream.connection.privacy if upstream.connection else StepPrivacy()
                reason = one_line(privacy.scrubbed(entries.message))
                logger.warning("%s is left out of %s: %s", one_line(upstream.id), request.method, reason)
        return found

    async def _list_pages(self, upstream: Upstream, request: ClientRequest, key: str) -> list[Json] | RpcError:
        entries: list[Json] = []
        params = without(request.params, "cursor")
        cursors: list[object] = []
        while len(cursors) < limits.LISTING_PAGES:
            try:
                page = await self.forward(upstream, request, params)
            except RpcError as error:
                return error
            on_page = page[key] if isinstance(page.get(key), list) else []
            if protocol.is_past_last_page(params.get("cursor"), on_page, entries):
                return entries
            entries += [entry for entry in on_page if isinstance(entry, dict)]
            cursor = page.get("nextCursor")
            if cursor is None:
                return entries
            if cursor in cursors:
                break
            cursors.append(cursor)
            params = params | {"cursor": cursor}
        summary = f"its list repeats a cursor, or runs past the limit of {limits.LISTING_PAGES} pages"
        return RpcError(protocol.INTERNAL_ERROR, f"{upstream.id}: {summary}.")

    async def set_log_level(self, request: ClientRequest) -> Json:
        level = request.string_param("level")
        if level not in LOG_LEVELS:
            raise RpcError(protocol.INVALID_PARAMS, f"level must be one of {', '.join(LOG_LEVELS)}")
        self._side.log_level = level
        await asyncio.gather(*(self.restore_log_level(each) for each in await self.find_with("logging")))
        return {}

    async def restore_log_level(self, upstream: Upstream) -> None:
        """Only a server of the older era keeps a log level. A server of the newer era is told with each request."""
        if self._side.log_level and "logging" in upstream.capabilities and not upstream.is_modern:
            await upstream.request_quietly("logging/setLevel", {"level": self._side.log_level})

    async def forward_unknown(self, request: ClientRequest) -> Json:
        """Forwards a method that the gateway does not know, if there is only one server that it can be meant for."""
        could_bypass_rules = self._config.plan or request.method.casefold().startswith("tools/")
        if len(self._group.upstreams) != 1 or not self.upstreams or could_bypass_rules:
            raise method_not_found(request.method)
        return await self.forward(self.upstreams[0], request, request.params)


class PromptRouter:
    """Prompts take their server's prefix, as tools do. A name that two servers use also takes the server's id."""

    def __init__(self, forwarder: Forwarder):
        self._forwarder = forwarder
        # The server and its own name for each prompt, from the latest listing.
        self._routes: dict[str, tuple[Upstream, str]] = {}

    async def list_prompts(self, request: ClientRequest) -> Json:
        listed = await self._forwarder.list_all(await self._forwarder.find_with("prompts"), request, "prompts")
        owners: dict[str, set[str]] = defaultdict(set)
        for upstream, prompt in listed:
            owners[upstream.prefix + str(prompt.get("name"))].add(upstream.id)
        prompts = []
        self._routes = {}
        for upstream, prompt in listed:
            remote_name = str(prompt.get("name"))
            name = upstream.prefix + remote_name
            if len(owners[name]) > 1:
                name = qualify_name(upstream.id, name)
            self._routes[name] = upstream, remote_name
            prompts.append(prompt | {"name": name})
        return {"prompts": prompts}

    async def get(self, request: ClientRequest) -> Json:
        upstream, name = await self.route(request.string_param("name"), request)
        return await self._forwarder.forward(upstream, request, request.params | {"name": name})

    async def route(self, name: str, request: ClientRequest) -> tuple[Upstream, str]:
        upstreams = await self._forwarder.find_with("prompts")
        # A server may answer for a prompt that it does not list.
        possible = [each for each in upstreams if name.startswith(each.prefix)]
        if name not in self._routes and len(upstreams) > 1:
            await self.list_prompts(ClientRequest("prompts/list", {}, request.channel))
        if name in self._routes and self._routes[name][0] in upstreams:
            return self._routes[name]
        if len(possible) == 1:
            return possible[0], name.removeprefix(possible[0].prefix)
        raise self._forwarder.not_found(f"Unknown prompt {one_line(name[:128])}")


class TaskRouter:
    """A server may answer a call with a task, which the client then asks about by its id."""

    def __init__(self, forwarder: Forwarder):
        self._forwarder = forwarder
        self._owners: dict[str, Upstream] = {}

    def remember_owner(self, upstream: Upstream, result: Json) -> None:
        id = as_object(result.get("task", result)).get("taskId")
        if isinstance(id, str):
            self._owners[id] = upstream
            if len(self._owners) > _MOST_TASKS:
                del self._owners[next(iter(self._owners))]

    async def serve(self, request: ClientRequest) -> Json:
        upstreams = [each for each in self._forwarder.upstreams if self._forwarder.can_run_tasks(each)]
        if not upstreams:
            raise method_not_found(request.method)
        if len(upstreams) == 1:
            return await self._forwarder.forward(upstreams[0], request, request.params)
        if request.method == "tasks/list":
            listed = await self._forwarder.list_all(upstreams, request, "tasks")
            for upstream, task in listed:
                self.remember_owner(upstream, task)
            return {"tasks": [task for _, task in listed]}
        owner = self._owners.get(request.string_param("taskId"))
        if owner is None:
            raise RpcError(protocol.INVALID_PARAMS, "no server has a task with this id")
        return await self._forwarder.forward(owner, request, request.params)


def _merge_capabilities(first: Json, second: Json) -> Json:
    """Returns the capabilities that either of the two has."""
    merged = dict(first)
    for key, value in second.items():
        if isinstance(value, dict) and isinstance(first.get(key), dict):
            merged[key] = _merge_capabilities(first[key], value)
        elif value is not None:
            merged[key] = first.get(key) or value
    return merged
