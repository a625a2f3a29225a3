"""Finds the server that a resource belongs to, and keeps a client's subscriptions.

A URI stays as its server wrote it, since results and prompts link to it. Only a URI that two servers list changes.
"""

import asyncio
from collections import defaultdict
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import quote
from weakref import WeakValueDictionary

import anyio

from crux_local.gateway.forwarding import Forwarder
from crux_local.gateway.messages import ClientRequest
from crux_local.gateway.upstream import Upstream
from crux_local.runtime import protocol
from crux_local.runtime.failure import Failure
from crux_local.runtime.protocol import Json, RpcError, as_object

# For each method, the key of the entries in its result, and the field that identifies an entry.
_LISTS = {"resources/list": ("resources", "uri"), "resources/templates/list": ("resourceTemplates", "uriTemplate")}
_LISTEN_AGAIN_SECS = 5


def _uri_prefix(upstream: Upstream) -> str:
    """Returns what goes in front of a URI to say which server it belongs to."""
    return f"crux://{quote(upstream.id, safe='')}/"


class _Subscription(NamedTuple):
    # The resource's URI as the client knows it, and as its server does.
    uri: str
    own_uri: str
    upstream: Upstream


class ResourceRouter:
    def __init__(self, forwarder: Forwarder):
        self._forwarder = forwarder
        # For each method in `_LISTS`, the servers that last listed each URI or template.
        self._listed: dict[str, dict[str, list[Upstream]]] = {method: {} for method in _LISTS}
        # A client of the newer era may have several subscriptions to one URI.
        self._subscriptions: list[_Subscription] = []
        self._locks_by_uri: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._listening: dict[str, asyncio.Task[None]] = {}

    async def list_resources(self, request: ClientRequest) -> Json:
        key, field = _LISTS[request.method]
        listed = await self._forwarder.list_all(await self._forwarder.find_with("resources"), request, key)
        owners: dict[str, list[Upstream]] = defaultdict(list)
        for upstream, entry in listed:
            if upstream not in owners[str(entry.get(field))]:
                owners[str(entry.get(field))].append(upstream)
        self._listed[request.method] = dict(owners)
        entries = []
        for upstream, entry in listed:
            uri = str(entry.get(field))
            entries.append(entry | {field: _uri_prefix(upstream) + uri} if len(owners[uri]) > 1 else entry)
        return {key: entries}

    async def read(self, request: ClientRequest) -> Json:
        asked = request.string_param("uri")
        upstream, uri = await self.route(asked, request)
        result = await self._forwarder.forward(upstream, request, request.params | {"uri": uri})
        if uri != asked and isinstance(result.get("contents"), list):
            contents = [
                part | {"uri": asked} if as_object(part).get("uri") == uri else part for part in result["contents"]
            ]
            return result | {"contents": contents}
        return result

    async def route(self, uri: str, request: ClientRequest) -> tuple[Upstream, str]:
        """Returns the server for a URI or a template, and that server's form of it. No other server sees the URI."""
        upstreams = await self._forwarder.find_with("resources")
        for upstream in upstreams:
            if uri.startswith(_uri_prefix(upstream)):
                return upstream, uri.removeprefix(_uri_prefix(upstream))
        owners = upstreams
        if len(upstreams) > 1:
            if uri not in self._forwarder.linked and not any(uri in listed for listed in self._listed.values()):
                for method in _LISTS:
                    with suppress(RpcError):
                        await self.list_resources(ClientRequest(method, {}, request.channel))
            owners = [each for each in self._find_owners(uri) if each in upstreams]
        if len(owners) == 1:
            return owners[0], uri
        if owners:
            choices = " or ".join(_uri_prefix(each) + uri for each in owners)
            raise RpcError(
                protocol.INVALID_PARAMS, f"Several servers may have this resource. Use {choices}", {"uri": uri}
            )
        raise self._forwarder.not_found("Resource not found", {"uri": uri})

    def _find_owners(self, uri: str) -> list[Upstream]:
        if uri in self._forwarder.linked:
            return [self._forwarder.linked[uri]]
        uris = self._listed["resources/list"]
        templates = self._listed["resources/templates/list"]
        if uri in uris or uri in templates:
            return uris.get(uri) or templates[uri]
        # The template with the longest fixed start that fits wins. Failing that, the servers that use the scheme do.
        starts = [(template.partition("{")[0], owners) for template, owners in templates.items()]
        starts += [(known.partition(":")[0] + ":", owners) for known, owners in (uris | templates).items()]
        fitting = [(len(start), owners) for start, owners in starts if uri.startswith(start)]
        longest = max((length for length, _ in fitting), default=0)
        return [*dict.fromkeys(owner for length, owners in fitting if length == longest for owner in owners)]

    async def change_subscription(self, request: ClientRequest) -> Json:
        """Serves the older era's `resources/subscribe` and `resources/unsubscribe`."""
        uri = request.string_param("uri")
        # A client may unsubscribe before its subscription has been answered.
        async with self._locks_by_uri.setdefault(uri, asyncio.Lock()):
            is_subscribed = any(each.uri == uri for each in self._subscriptions)
            if request.method == "resources/subscribe" and not is_subscribed:
                await self.subscribe(uri, request)
            elif request.method == "resources/unsubscribe" and is_subscribed:
                await self.unsubscribe(uri)
        return {}

    async def subscribe(self, uri: str, request: ClientRequest) -> None:
        upstream, own_uri = await self.route(uri, request)
        if not upstream.is_modern:
            subscribing = ClientRequest("resources/subscribe", {"uri": own_uri}, request.channel)
            await self._forwarder.forward(upstream, subscribing, subscribing.params)
        self._subscriptions.append(_Subscription(uri, own_uri, upstream))
        self._listen(upstream)

    async def unsubscribe(self, uri: str) -> None:
        ended = next(each for each in self._subscriptions if each.uri == uri)
        self._subscriptions.remove(ended)
        upstream = ended.upstream
        if ended.own_uri not in self._subscribed_uris(upstream):
            self._listen(upstream)
            if not upstream.is_modern:
                await upstream.request_quietly("resources/unsubscribe", {"uri": ended.own_uri})

    def _subscribed_uris(self, upstream: Upstream) -> list[str]:
        return list(dict.fromkeys(each.own_uri for each in self._subscriptions if each.upstream is upstream))

    def client_uris(self, server: str, own_uri: object) -> list[object]:
        """Returns the URIs by which the client knows a resource that a server says has changed."""
        uris = [each.uri for each in self._subscriptions if each.upstream.id == server and each.own_uri == own_uri]
        return [*dict.fromkeys(uris)] or [own_uri]

    async def restore(self, upstream: Upstream) -> None:
        """Asks a new connection for the notifications that the client wants."""
        self._listen(upstream)
        if not upstream.is_modern:
            for uri in self._subscribed_uris(upstream):
                await upstream.request_quietly("resources/subscribe", {"uri": uri})

    def stop_listening(self) -> None:
        while self._listening:
            self._listening.popitem()[1].cancel()

    def _listen(self, upstream: Upstream) -> None:
        """A server of the newer era sends notifications only while a request for them is open."""
        if upstream.id in self._listening:
            self._listening.pop(upstream.id).cancel()
        wanted: Json = {
            f"{kind}ListChanged": True
            for kind in ("prompts", "resources")
            if as_object(upstream.capabilities.get(kind)).get("listChanged")
        }
        uris = self._subscribed_uris(upstream)
        if uris:
            wanted["resourceSubscriptions"] = uris
        if upstream.is_modern and wanted:
            self._listening[upstream.id] = asyncio.create_task(_keep_listening(upstream, wanted))


async def _keep_listening(upstream: Upstream, wanted: Json) -> None:
    connection = upstream.connection
    while connection and not connection.has_ended:
        with suppress(Failure):
            await connection.session.request("subscriptions/listen", {"notifications": wanted})
        await anyio.sleep(_LISTEN_AGAIN_SECS)
