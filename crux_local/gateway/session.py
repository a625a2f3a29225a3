"""One client's session: its own connections to the servers, its runs, and the answer to each of its requests."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import anyio

from crux_local.gateway import deferral, eras
from crux_local.gateway.calls import CallHandler, CallOrigin, can_elicit, elicit_approval
from crux_local.gateway.config import GatewayConfig
from crux_local.gateway.forwarding import Forwarder, PromptRouter, TaskRouter
from crux_local.gateway.input_requests import OpenQuestions
from crux_local.gateway.messages import (
    CAN_NEED_INPUT,
    ClientRequest,
    RequestId,
    method_not_found,
    without,
)
from crux_local.gateway.relay import ClientSide
from crux_local.gateway.resources import ResourceRouter
from crux_local.gateway.upstream_group import UpstreamGroup
from crux_local.runtime import protocol
from crux_local.runtime.cancellation import run_to_completion
from crux_local.runtime.connection import Connection
from crux_local.runtime.failure import Failure
from crux_local.runtime.protocol import MODERN_PROTOCOL_VERSIONS, Json, RpcError, as_object
from crux_local.runtime.session_runs import SessionRuns

_LISTS = ("tools", "prompts", "resources")
_OLDER_ERA_ONLY = ("initialize", "ping", "logging/setLevel", "resources/subscribe", "resources/unsubscribe")
_NEWER_ERA_ONLY = ("server/discover", "subscriptions/listen")
# A question is kept for this long past its time limit, so that a late answer is told that it is late.
_LATE_ANSWER_SECS = 60


class GatewaySession:
    """A session's servers can be closed while the client is away. The next request connects them again."""

    def __init__(self, config: GatewayConfig, side: ClientSide, runs: SessionRuns, on_change: Callable[[], None]):
        self.side = side
        self.runs = runs
        self.group = UpstreamGroup(config, side, runs, self._take_server_notification)
        self.last_used = time.monotonic()
        self.is_closed = False
        self._settings = config.settings
        self._on_change = on_change
        self._is_modern = eras.is_modern(side.client)
        self._calls = CallHandler(self.group, runs)
        self._forwarder = Forwarder(self.group, side, runs)
        self._prompts = PromptRouter(self._forwarder)
        self._resources = ResourceRouter(self._forwarder)
        self._tasks = TaskRouter(self._forwarder)
        self._questions = OpenQuestions(config.settings.approval_timeout_secs + _LATE_ANSWER_SECS)
        # The open `subscriptions/listen` requests of the newer era, each with its id and what it was granted.
        self._listeners: dict[ClientRequest, tuple[RequestId, Json]] = {}
        # The capabilities that the gateway declared to the client, and those that the client has used.
        self._declared: Json = {}
        self._used: set[str] = set()
        self._open_uses = 0
        # The task that runs `_follow_servers` for as long as the session is connected.
        self._follow_task: asyncio.Task[None] | None = None
        self._background: set[asyncio.Task[None]] = set()
        self._connecting_lock = asyncio.Lock()

    @property
    def is_connected(self) -> bool:
        return self._follow_task is not None

    @property
    def is_in_use(self) -> bool:
        return self._open_uses > 0 or len(self._questions) > 0

    def is_idle_for(self, seconds: float) -> bool:
        return not self.is_in_use and time.monotonic() - self.last_used > seconds

    @contextmanager
    def in_use(self) -> Iterator[None]:
        self._open_uses += 1
        try:
            yield
        finally:
            self._open_uses -= 1
            self.last_used = time.monotonic()

    async def connect(self) -> None:
        async with self._connecting_lock:
            # A request may have been waiting to connect when the session was closed.
            if self._follow_task is None and not self.is_closed:
                self.group.connect()
                self._follow_task = asyncio.create_task(self._follow_servers())

    async def disconnect(self) -> None:
        async with self._connecting_lock:
            if self._follow_task is None:
                return
            for task in (self._follow_task, *self._background):
                task.cancel()
            self._follow_task = None
            self._resources.stop_listening()
            try:
                await self._questions.close()
            finally:
                await self.group.disconnect()

    async def close(self) -> None:
        """Disconnects for good, even if the caller is cancelled."""
        self.is_closed = True
        try:
            await run_to_completion(self.disconnect())
        finally:
            self.runs.close()

    async def serve(self, id: RequestId, request: ClientRequest) -> Json:
        """Returns the result of a request, or raises `RpcError`."""
        if request.method in (_OLDER_ERA_ONLY if self._is_modern else _NEWER_ERA_ONLY):
            raise method_not_found(request.method)
        if request.method == "subscriptions/listen":
            result = await self._listen(id, request)
        elif self._is_modern and request.method in CAN_NEED_INPUT:
            result = await self._questions.serve(request, self._dispatch)
        else:
            result = await self._dispatch(request)
        return eras.add_envelope(result, request.method, self._is_modern)

    async def _dispatch(self, request: ClientRequest) -> Json:
        method = request.method
        if method == "tools/call":
            return await self._call(request)
        if method == "tools/list":
            return {"tools": [eras.convert_tool(tool, self._is_modern) for tool in await self.group.list_tools()]}
        if method in ("initialize", "server/discover"):
            return await self._describe_gateway()
        kind = method.partition("/")[0]
        if kind in ("prompts", "resources", "logging"):
            await self.group.wait_for_listings()
            if kind not in self._forwarder.capabilities():
                return self._answer_without_capability(request)
            self._used.add(kind)
        match method:
            case "prompts/list":
                return await self._prompts.list_prompts(request)
            case "prompts/get":
                return await self._prompts.get(request)
            case "resources/list" | "resources/templates/list":
                return await self._resources.list_resources(request)
            case "resources/read":
                return await self._resources.read(request)
            case "resources/subscribe" | "resources/unsubscribe":
                return await self._resources.change_subscription(request)
            case "completion/complete":
                return await self._complete(request)
            case "logging/setLevel":
                return await self._forwarder.set_log_level(request)
        if kind == "tasks":
            return await self._tasks.serve(request)
        return await self._forwarder.forward_unknown(request)

    def _answer_without_capability(self, request: ClientRequest) -> Json:
        """A capability may have been declared for a late server, which has turned out not to have it."""
        kind = request.method.partition("/")[0]
        empty: dict[str, Json] = {
            "prompts/list": {"prompts": []},
            "resources/list": {"resources": []},
            "resources/templates/list": {"resourceTemplates": []},
            "logging/setLevel": {},
        }
        if kind in self._declared and request.method in empty:
            return empty[request.method]
        raise method_not_found(request.method)

    async def _describe_gateway(self) -> Json:
        """A client asks only once, so this waits briefly for what the servers say of themselves."""
        upstreams = self._forwarder.upstreams
        # It does not wait for their tools, which a server may list only once the client has given its roots.
        await self.group.wait_for_listings(or_until=lambda: all(each.connection or each.error for each in upstreams))
        self._declared = self._forwarder.capabilities()
        result: Json = {"capabilities": self._declared}
        instructions = self._forwarder.instructions()
        if instructions:
            result["instructions"] = instructions
        if self._is_modern:
            return {"supportedVersions": list(MODERN_PROTOCOL_VERSIONS), **result}
        return {"protocolVersion": self.side.client.protocol_version, "serverInfo": eras.SERVER_INFO, **result}

    async def _call(self, request: ClientRequest) -> Json:
        arguments = request.params.get("arguments")
        if not isinstance(arguments, dict | None):
            raise RpcError(protocol.INVALID_PARAMS, "the arguments of tools/call must be an object")
        name, arguments = _unwrap_invoke_tool(request.string_param("name"), arguments or {})
        if name in deferral.INPUT_SCHEMAS:
            return dict((await self._calls.call_deferral_tool(name, arguments)).raw)
        if "task" in request.params and "tasks" not in self._declared:
            request.params = without(request.params, "task")
        ask = partial(elicit_approval, request.channel, seconds=self._settings.approval_timeout_secs)
        origin = CallOrigin(request, ask if can_elicit(self.side.client) else None)
        result = await self._calls.call(name, arguments, origin)
        # To the client, a wrong name inside `invoke_tool` is only a wrong argument of a tool that does exist.
        if result.rpc_error and not (origin.used_invoke_tool and name not in self.group.tools):
            raise RpcError(**result.rpc_error)
        answer = eras.convert_tool_result(result.raw, self._is_modern)
        server = self.group.last_server_of.get(name)
        if server:
            self._forwarder.remember_links(self.group.upstreams[server], answer)
            self._tasks.remember_owner(self.group.upstreams[server], answer)
        return answer

    async def _complete(self, request: ClientRequest) -> Json:
        await self.group.wait_for_listings()
        reference = as_object(request.params.get("ref"))
        match reference:
            case {"type": "ref/prompt", "name": str(name)} if self._forwarder.upstreams:
                upstream, name = await self._prompts.route(name, request)
                reference = reference | {"name": name}
            case {"type": "ref/resource", "uri": str(uri)} if self._forwarder.upstreams:
                upstream, uri = await self._resources.route(uri, request)
                reference = reference | {"uri": uri}
            case _:
                return await self._forwarder.forward_unknown(request)
        try:
            return await self._forwarder.forward(upstream, request, request.params | {"ref": reference})
        except RpcError as error:
            # The client was told of completions because another server has them.
            if error.code == protocol.METHOD_NOT_FOUND and "completions" in self._declared:
                return {"completion": {"values": []}}
            raise

    async def _listen(self, id: RequestId, request: ClientRequest) -> Json:
        """Serves `subscriptions/listen`, which stays open until the client cancels it."""
        asked = request.params.get("notifications")
        uris = as_object(asked).get("resourceSubscriptions") or []
        if not isinstance(asked, dict) or not isinstance(uris, list):
            raise RpcError(protocol.INVALID_PARAMS, "subscriptions/listen needs `notifications`, saying which to send")
        granted: Json = {f"{kind}ListChanged": True for kind in _LISTS if asked.get(f"{kind}ListChanged")}
        try:
            for uri in dict.fromkeys(map(str, uris)):
                with suppress(RpcError):
                    await self._resources.subscribe(uri, request)
                    granted.setdefault("resourceSubscriptions", []).append(uri)
            acknowledgement = {"notifications": granted, "_meta": {protocol.SUBSCRIPTION_ID_META_KEY: id}}
            request.channel.notify("notifications/subscriptions/acknowledged", acknowledgement)
            self._listeners[request] = id, granted
            await anyio.sleep_forever()
        finally:
            self._listeners.pop(request, None)
            for uri in granted.get("resourceSubscriptions", ()):
                self._in_background(self._resources.unsubscribe(uri))
        return {}

    def take_notification(self, method: str, params: Json) -> None:
        """Passes on a notification from a client of the older era: new roots, or news of a server's question."""
        if not method.startswith("notifications/"):  # A server might run a call that has no id, past every rule.
            return
        for upstream in self.group.upstreams.values():
            is_concerned = method == "notifications/roots/list_changed" or upstream.relay.open_questions
            if is_concerned and upstream.connection and not upstream.is_modern:
                self._in_background(upstream.connection.session.notify(method, params))

    def _take_server_notification(self, server: str, method: str, params: Json) -> None:
        """Passes on a server's notification about its prompts or resources."""
        if self.group.upstreams[server] not in self._forwarder.upstreams:
            return
        if method == "notifications/resources/updated":
            for uri in self._resources.client_uris(server, params.get("uri")):
                self._announce(method, params | {"uri": uri})
        else:
            self._announce(method, params)

    def _announce(self, method: str, params: Json) -> None:
        if self.side.channel:
            self.side.channel.notify(method, params)
        for request, (id, granted) in self._listeners.items():
            if method == "notifications/resources/updated":
                # A change may be to a part of the resource that was subscribed to.
                is_wanted = str(params["uri"]).startswith(tuple(granted.get("resourceSubscriptions", ())))
            else:
                is_wanted = f"{method.split('/')[1]}ListChanged" in granted
            if is_wanted:
                meta = as_object(params.get("_meta")) | {protocol.SUBSCRIPTION_ID_META_KEY: id}
                request.channel.notify(method, params | {"_meta": meta})

    async def _follow_servers(self) -> None:
        """Tells the client when lists change, and restores its log level and subscriptions on each new connection."""
        announced = self.group.revision
        known: dict[str, Connection | None] = {}
        while True:
            if announced != self.group.revision:
                announced = self.group.revision
                self._announce("notifications/tools/list_changed", {})
            for upstream in self._forwarder.upstreams:
                if upstream.state == "connected" and known.get(upstream.id) is not upstream.connection:
                    known[upstream.id] = upstream.connection
                    self._in_background(self._forwarder.restore_log_level(upstream))
                    self._in_background(self._resources.restore(upstream))
                    for kind in ("prompts", "resources"):
                        if kind in self._used and kind in upstream.capabilities:
                            self._announce(f"notifications/{kind}/list_changed", {})
            self._on_change()
            await self.group.changes.wait()

    def _in_background(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._background.add(task)
        task.add_done_callback(self._background.discard)


def _unwrap_invoke_tool(name: str, arguments: Json) -> tuple[str, Json]:
    """Returns the call inside a valid `invoke_tool`, so that everything after this sees the real name."""
    if name == deferral.INVOKE:
        with suppress(Failure):
            inner = deferral.check_arguments(name, arguments)
            return inner["name"], inner.get("args", {})
    return name, arguments
