"""Turns the messages of one connection into steps, by pairing each request with its answer."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from crux_local.privacy.names import safe_method_name, safe_reported_name, safe_unlisted_name
from crux_local.runs import advice, vocabulary
from crux_local.runs.diagnosis import Phase
from crux_local.runtime.failure import Failure, connection_lost
from crux_local.runtime.protocol import (
    CLIENT_CAPABILITIES_META_KEY,
    CLIENT_INFO_META_KEY,
    METHOD_NOT_FOUND,
    PROTOCOL_VERSION_META_KEY,
    SERVER_INFO_META_KEY,
    as_object,
    is_final,
)
from crux_local.runtime.session_runs import SessionRuns
from crux_local.runtime.tracing import StepPrivacy, TracedRun, TracedStep
from crux_local.tap import failures
from crux_local.tap.listings import KnownTool, OpenListing
from crux_local.tap.messages import UNREAD, Message

Side = Literal["client", "server"]
RequestKey = tuple[Side, str | int | float]

_HANDSHAKES = ("initialize", "server/discover")
# A ping would keep a session from ever being idle, and a subscription lasts for as long as the session does.
_NOT_RECORDED = ("ping", "subscriptions/listen")
_MOST_UNANSWERED = 2000
# A client that wants the next page of tools asks for it at once.
_NEXT_PAGE_NS = 5 * 10**9


@dataclass(slots=True)
class _OpenRequest:
    method: str
    run: TracedRun
    step: TracedStep
    started: int
    tool: KnownTool | None = None
    # The name of the tool that was called, if it was in no listing.
    unlisted_name: str | None = None
    listing: OpenListing | None = None


@dataclass
class Cleanup:
    """The client's ending of the connection."""

    started: int
    # The last thing that the client did to end it, such as `stdin` or `sigterm`.
    step: str | None
    failure: Failure | None = None


def _request_key(asker: Side, id: Any) -> RequestKey | None:
    """Each side numbers its own requests. Returns None for an id that JSON-RPC does not allow."""
    return (asker, id) if type(id) in (str, int, float) else None


class Observer:
    """Every `at` is the time at which the relay passed the message on, in Unix nanoseconds. It may be a while ago."""

    def __init__(self, runs: SessionRuns, attributes: dict[str, Any], privacy: StepPrivacy, started: int) -> None:
        """`attributes` name the server and its transport, and are put on each step."""
        self.privacy = privacy
        self.is_connected = False
        self._runs = runs
        self._attributes = attributes
        self._started = started
        self._unanswered: dict[RequestKey, _OpenRequest] = {}
        self._connecting: _OpenRequest | None = None
        self._was_probe_refused = False
        # What the client declared in `initialize`.
        self._capabilities: dict[str, Any] = {}
        # Why the connection failed, unless it has worked since.
        self._connect_failure: Failure | None = None
        self._listing: OpenListing | None = None
        self._tools: dict[str, KnownTool] = {}
        # Warnings wait here, by cause, for the next step to end, since only a step can carry a warning.
        self._warnings: dict[str, Failure] = {}

    def warn(self, warning: Failure) -> None:
        self._warnings.setdefault(warning.cause, warning)

    def see(self, sender: Side, message: Message, at: int) -> None:
        method = message.get("method")
        params = as_object(message.get("params"))
        if UNREAD in message:
            self.warn(failures.too_large_to_read())
        if method == "notifications/cancelled":
            self._cancel(_request_key(sender, params.get("requestId")), params.get("reason"), at)
        elif isinstance(method, str):
            key = _request_key(sender, message.get("id"))
            if key is not None and method not in _NOT_RECORDED:
                self._see_request(key, method, params, at, is_read=UNREAD not in message)
        else:
            key = _request_key("client" if sender == "server" else "server", message.get("id"))
            if key in self._unanswered:
                self._see_answer(self._unanswered.pop(key), message, at)

    def fail(self, id: Any, failure: Failure, at: int) -> None:
        """Ends a request of the client's that will get no answer from the server."""
        key = _request_key("client", id)
        if key in self._unanswered:
            request = self._unanswered.pop(key)
            if self._connecting is not None and request is not self._connecting:
                self._end(self._connecting, failure, at)
            self._end(request, failure, at)

    def note_gap(self, at: int) -> None:
        """Ends every open request as unknown, since its answer may be among the copies that were dropped."""
        self.warn(failures.fell_behind())
        while self._unanswered:
            self._end_unknown(self._unanswered.popitem()[1], at)

    def pass_time(self, now: int) -> None:
        if self._listing is not None and now - self._listing.last_at > _NEXT_PAGE_NS:
            self._end_unfinished_listing()
        self._runs.end_if_idle(now)

    # Requests

    def _see_request(self, key: RequestKey, method: str, params: dict[str, Any], at: int, *, is_read: bool) -> None:
        if key in self._unanswered:
            self._end_unknown(self._unanswered.pop(key), at)
        elif len(self._unanswered) >= _MOST_UNANSWERED:
            self._end_unknown(self._unanswered.pop(next(iter(self._unanswered))), at)

        is_from_client = key[0] == "client"
        if is_from_client and (not self.is_connected or method == "initialize"):
            # Since 2026-07-28 a client need not send a handshake. Its first request then counts as the connect.
            connecting = self._begin_connecting(method, params, at)
            if method in _HANDSHAKES:
                self._unanswered[key] = connecting
                return
        if is_from_client and method == "tools/call":
            self._unanswered[key] = self._begin_call(params, at, is_read=is_read)
        elif is_from_client and method == "tools/list":
            self._unanswered[key] = self._begin_page(params, at)
        else:
            name = safe_method_name(method)
            run = self._runs.hold(at=at)
            attributes = {"crux.serverId": self._attributes["crux.serverId"], "crux.askedBy": key[0]}
            self._unanswered[key] = _OpenRequest(name, run, run.request(name, attributes, self.privacy, at), at)

    def _begin(self, phase: Phase, method: str, at: int) -> _OpenRequest:
        run = self._runs.hold(at=at)
        return _OpenRequest(method, run, run.step(phase, self._attributes, self.privacy, started=at), at)

    def _begin_connecting(self, method: str, params: dict[str, Any], at: int) -> _OpenRequest:
        meta = as_object(params.get("_meta"))
        client = as_object(params.get("clientInfo") or meta.get(CLIENT_INFO_META_KEY)).get("name")
        if isinstance(client, str):
            self._runs.name_client(client)
        if method == "initialize":
            self._capabilities = as_object(params.get("capabilities"))
        if self._connecting is None:
            is_first = "crux.connectSpanId" not in self._attributes
            self._attributes.pop("crux.connectSpanId", None)
            self._connecting = self._begin("connect", method, self._started if is_first else at)
            self._attributes["crux.connectSpanId"] = self._connecting.step.id
            self._attributes["crux.sourceSessionId"] = f"mcp:{self._connecting.step.id}"
        self._connecting.method = safe_method_name(method)
        self._was_probe_refused = False
        self._connecting.step.set({"crux.protocolVersion": self._safe_name(meta.get(PROTOCOL_VERSION_META_KEY))})
        return self._connecting

    def _begin_call(self, params: dict[str, Any], at: int, *, is_read: bool) -> _OpenRequest:
        name = params.get("name")
        name = name if isinstance(name, str) else ""
        tool = self._tools.get(name)
        shown = name if tool else safe_unlisted_name(name)
        run = self._runs.hold(is_call=True, at=at)
        attributes = self._attributes | {"gen_ai.operation.name": "execute_tool", "crux.tool.name": shown}
        if tool:
            attributes |= tool.attributes
            attributes["crux.remoteName"] = name
            if tool.run_id != run.id:
                attributes[vocabulary.DISCOVERY_RUN] = tool.run_id
        step = run.step("call", attributes, self.privacy, f"execute_tool {shown}", started=at)
        if is_read:
            schema = tool.definition.input_schema if tool else None
            _record_payload(step, vocabulary.ARGUMENTS, vocabulary.ARGUMENTS_SHAPE, params.get("arguments", {}), schema)
        return _OpenRequest("tools/call", run, step, at, tool=tool, unlisted_name=None if tool else shown)

    def _begin_page(self, params: dict[str, Any], at: int) -> _OpenRequest:
        cursor = params.get("cursor")
        if self._listing is not None and cursor == self._listing.next_cursor:
            listing = self._listing
            self._listing = None
            return _OpenRequest("tools/list", listing.run, listing.step, at, listing=listing)
        request = self._begin("discover", "tools/list", at)
        # Since 2026-07-28 each request declares the client's capabilities.
        declared = as_object(params.get("_meta")).get(CLIENT_CAPABILITIES_META_KEY, self._capabilities)
        request.step.set(vocabulary.capabilities_attribute(as_object(declared)))
        request.step.set({vocabulary.CLIENT: self._runs.client})
        request.listing = OpenListing(request.run, request.step, is_from_first_page=not cursor, last_at=at)
        return request

    # Answers

    def _see_answer(self, request: _OpenRequest, message: Message, at: int) -> None:
        result = as_object(message.get("result"))
        failure = None
        if message.get("error") is not None:
            failure = failures.answered_with_error(request.method, message["error"])

        if request is self._connecting:
            if failure is None:
                self._finish_connecting(result, at)
            elif request.method == "server/discover":
                # This is how a client finds out that a server is of the earlier era. It goes on with `initialize`.
                self._was_probe_refused = True
            else:
                self._end(request, failure, at)
            return
        if self._connecting is not None:
            if failure is not None and failure.cause == "protocol_mismatch":
                self._end(self._connecting, failure, at)
            else:
                self._finish_connecting(result, at)

        if UNREAD in message:
            self._end_unknown(request, at)
        elif failure is not None:
            is_unsupported = failure.evidence.get("rpc_code") == METHOD_NOT_FOUND
            if is_unsupported and request.method != "tools/call":
                # Clients ask for tools, resources and prompts whether or not a server has any.
                request.step.set({"rpc.response.status_code": METHOD_NOT_FOUND})
                failure = None
            self._end(request, failure, at)
        elif request.listing is not None:
            self._take_page(request, request.listing, result, at)
        elif request.step.phase == "call":
            self._take_result(request, result, at)
        else:
            self._end(request, None, at)

    def _safe_name(self, value: Any) -> str | None:
        return safe_reported_name(value, self.privacy.private_values)

    def _finish_connecting(self, result: dict[str, Any], at: int) -> None:
        assert self._connecting is not None
        server = as_object(result.get("serverInfo") or as_object(result.get("_meta")).get(SERVER_INFO_META_KEY))
        reported = {
            "crux.protocolVersion": result.get("protocolVersion"),
            "crux.serverName": server.get("name"),
            "crux.serverVersion": server.get("version"),
        }
        self._connecting.step.set({key: self._safe_name(value) for key, value in reported.items()})
        self._end(self._connecting, None, at)
        self.is_connected = True

    def _take_page(self, request: _OpenRequest, listing: OpenListing, result: dict[str, Any], at: int) -> None:
        if not isinstance(result.get("tools"), list):
            self._end(request, Failure.from_advice(advice.not_valid_mcp("the reply to tools/list")), at)
            return
        listing.add_page(result["tools"], at)
        listing.next_cursor = result.get("nextCursor")
        if listing.next_cursor:
            self._end_unfinished_listing()
            self._listing = listing
        else:
            self._end(request, None, at, is_whole_list=True)

    def _end_unfinished_listing(self) -> None:
        """Ends the listing whose next page the client did not ask for, if there is one."""
        listing = self._listing
        self._listing = None
        if listing is not None:
            request = _OpenRequest("tools/list", listing.run, listing.step, listing.last_at, listing=listing)
            self._end(request, None, listing.last_at)

    def _take_result(self, request: _OpenRequest, result: dict[str, Any], at: int) -> None:
        is_error = result.get("isError") is True
        request.step.set({"crux.isError": is_error, "crux.mcpErrorState": "none"})
        if not is_error:
            # A client may list tools in one connection and call them in another. Success shows that this one exists.
            request.step.set({"crux.remoteName": request.unlisted_name})
        if not is_final(result):
            # The server has a question, or has begun a task. The tool's result is in a later request.
            request.step.set({"crux.resultKind": "task" if "task" in result else "input_required"})
        else:
            shown = {key: result[key] for key in ("content", "structuredContent") if key in result}
            schema = request.tool.definition.output_schema if request.tool else None
            _record_payload(request.step, vocabulary.RESULT, vocabulary.RESULT_SHAPE, shown, schema)
        self._end(request, failures.tool_reported_error(result) if is_error else None, at)

    def _cancel(self, key: RequestKey | None, reason: Any, at: int) -> None:
        if key in self._unanswered:
            request = self._unanswered.pop(key)
            if request.method == "server/discover":
                self._was_probe_refused = True
            else:
                self._end(request, failures.cancelled(reason, (at - request.started) / 1e9), at)

    # Endings

    def _end_unknown(self, request: _OpenRequest, at: int) -> None:
        request.step.set({"crux.expired": True})
        self._end(request, None, at)

    def _end(self, request: _OpenRequest, failure: Failure | None, at: int, *, is_whole_list: bool = False) -> None:
        step = request.step
        if request is self._connecting:
            self._connecting = None
            self._connect_failure = failure
            # A client may have both kinds of handshake unanswered.
            self._unanswered = {key: each for key, each in self._unanswered.items() if each is not request}
            step.set({"crux.failurePhase": "connect" if failure else None})

        warnings = []
        if request.listing is not None and (request.listing.page_count or failure):
            listed = request.listing.record(is_complete=is_whole_list)
            if is_whole_list and request.listing.is_from_first_page:
                self._tools.clear()
            self._tools |= listed
            warnings += request.listing.warnings
        if self._warnings and step.phase is not None:
            warnings += [warning.diagnosis(step.phase) for warning in self._warnings.values()]
            self._warnings.clear()
        step.warn(warnings)
        step.end(failure, at)
        self._runs.release(request.run, at)

    @property
    def is_waiting(self) -> bool:
        return bool(self._unanswered)

    def close(self, ending: Failure | Cleanup, at: int) -> None:
        """The ending is a `Failure` if the server ended the connection, and a `Cleanup` if the client did."""
        failure = ending if isinstance(ending, Failure) else None
        cleanup_started = ending.started if isinstance(ending, Cleanup) else at
        self._end_unfinished_listing()
        self._end_connecting(failure, left_at=cleanup_started, at=at)
        self._end_unanswered(failure, left_at=cleanup_started, at=at)
        if self.is_connected and isinstance(ending, Failure):
            self._record_loss(ending, at)
        elif self.is_connected and isinstance(ending, Cleanup):
            self._record_cleanup(ending, at)
        server = self._attributes["crux.serverId"]
        self._runs.close(f"{server}: {self._connect_failure.summary}" if self._connect_failure else None, at)

    def _end_connecting(self, failure: Failure | None, *, left_at: int, at: int) -> None:
        if self._connecting is not None and self._was_probe_refused and failure is None:
            # Some clients probe in a process of its own, and then start the server again.
            self._end_unknown(self._connecting, at)
        elif self._connecting is not None:
            waited = (left_at - self._connecting.started) / 1e9
            self._end(self._connecting, failure or failures.left_unanswered(self._connecting.method, waited), at)
        elif failure is not None and self._connect_failure is None and not self.is_connected:
            # The server failed before the client had sent anything.
            self._end(self._begin_connecting("initialize", {}, at), failure, at)

    def _end_unanswered(self, failure: Failure | None, *, left_at: int, at: int) -> None:
        while self._unanswered:
            (asker, _), request = self._unanswered.popitem()
            if asker == "server":
                self._end_unknown(request, at)
            else:
                waited = max(0, left_at - request.started) / 1e9
                self._end(request, failure or failures.left_unanswered(request.method, waited), at)

    def _record_loss(self, failure: Failure, at: int) -> None:
        """A lost connection is recorded as a failed connect, because that is what makes a server's tools stale."""
        self._attributes.pop("crux.connectSpanId")
        self._connect_failure = connection_lost(failure)
        loss = self._begin("connect", "", at)
        loss.step.set({"crux.failurePhase": vocabulary.CONNECTION_LOST_STAGE})
        self._end(loss, self._connect_failure, at)

    def _record_cleanup(self, cleanup: Cleanup, at: int) -> None:
        closing = self._begin("cleanup", "", cleanup.started)
        outcome = "error" if cleanup.failure else "ok"
        closing.step.set({"crux.outcome": outcome, vocabulary.CLEANUP_STEP: cleanup.step})
        self._end(closing, cleanup.failure, at)


def _record_payload(step: TracedStep, key: str, shape_key: str, value: Any, schema: Any) -> None:
    # If a value is nested too deeply to capture, its shape has been recorded by the time that this is raised.
    with suppress(RecursionError):
        step.payload(key, shape_key, value, schema)
