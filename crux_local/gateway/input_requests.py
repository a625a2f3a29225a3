"""Puts questions to a client of the newer era, which takes no requests from a server.

A question goes back in place of the result, and the client repeats its request with the answer. The handler of the
first request waits meanwhile, so hooks run once, and an approval never leaves this process.
"""

import asyncio
from collections.abc import Callable, Coroutine
from secrets import token_urlsafe
from typing import Any

from crux_local.gateway.messages import ClientRequest, without
from crux_local.runtime import protocol
from crux_local.runtime.protocol import Json, RpcError, as_object

RequestHandler = Callable[[ClientRequest], Coroutine[Any, Any, Json]]


class _RequestRounds:
    """A request and its repeats. The handler sees them as one request, with this object as its channel."""

    def __init__(self, request: ClientRequest, handler: RequestHandler):
        self.fixed_parts = _fixed_parts(request)
        # The round that the client is waiting on. There is none between a question and its answer.
        self._current: ClientRequest | None = request
        self._questions: list[tuple[dict[str, Json], asyncio.Future[Json]]] = []
        self._has_changed = asyncio.Event()
        self.task = asyncio.create_task(handler(ClientRequest(request.method, request.params, self)))
        self.task.add_done_callback(lambda _: self._has_changed.set())

    def notify(self, method: str, params: Json) -> None:
        if self._current is None:
            return
        if method == "notifications/progress":  # Each round has a token of its own.
            params = params | {"progressToken": self._current.meta.get("progressToken")}
            if params["progressToken"] is None:
                return
        self._current.channel.notify(method, params)

    async def ask(self, questions: dict[str, Json]) -> Json:
        answers: asyncio.Future[Json] = asyncio.get_running_loop().create_future()
        self._questions.append((questions, answers))
        self._has_changed.set()
        return await answers

    def resume(self, request: ClientRequest) -> None:
        self._current = request
        _, answers = self._questions.pop(0)
        if not answers.done():  # Otherwise whoever asked has given up.
            answers.set_result(as_object(request.params.get("inputResponses")))

    async def next_questions(self) -> dict[str, Json] | None:
        """Waits for the handler's next questions. Returns None once the handler is done."""
        try:
            while not self.task.done():
                self._questions = [(asked, answers) for asked, answers in self._questions if not answers.done()]
                if self._questions:
                    questions, _ = self._questions[0]
                    return questions
                self._has_changed.clear()
                await self._has_changed.wait()
            return None
        except asyncio.CancelledError:
            self.task.cancel()
            await asyncio.wait([self.task])
            raise
        finally:
            self._current = None


class OpenQuestions:
    """The requests of one client that wait for an answer. A request that has waited for `seconds` is cancelled."""

    def __init__(self, seconds: float):
        self._seconds = seconds
        self._waiting: dict[str, tuple[_RequestRounds, asyncio.TimerHandle]] = {}

    def __len__(self) -> int:
        return len(self._waiting)

    async def serve(self, request: ClientRequest, handler: RequestHandler) -> Json:
        answers = request.params.get("inputResponses", {})
        if not isinstance(answers, dict) or not all(isinstance(answer, dict) for answer in answers.values()):
            raise RpcError(protocol.INVALID_PARAMS, "inputResponses must be an object, and so must each answer in it")
        is_repeat = request.params.get("requestState") is not None
        rounds = self._resume(request) if is_repeat else _RequestRounds(request, handler)
        questions = await rounds.next_questions()
        if questions is None:
            return rounds.task.result()
        state = token_urlsafe(24)
        self._waiting[state] = rounds, asyncio.get_running_loop().call_later(self._seconds, self._give_up, state)
        result: Json = {"resultType": "input_required", "requestState": state}
        return result | {"inputRequests": questions} if questions else result

    async def close(self) -> None:
        tasks = [self._give_up(state) for state in list(self._waiting)]
        await asyncio.gather(*tasks, return_exceptions=True)

    def _resume(self, request: ClientRequest) -> _RequestRounds:
        state = request.string_param("requestState")
        if state not in self._waiting:
            message = "requestState is not one that this gateway gave out, or it has expired or been used"
            raise RpcError(protocol.INVALID_PARAMS, message)
        rounds, expiry = self._waiting[state]
        if _fixed_parts(request) != rounds.fixed_parts:
            raise RpcError(protocol.INVALID_PARAMS, "requestState was given out for another name or other arguments")
        del self._waiting[state]
        expiry.cancel()
        rounds.resume(request)
        return rounds

    def _give_up(self, state: str) -> asyncio.Task[Json]:
        rounds, expiry = self._waiting.pop(state)
        expiry.cancel()
        rounds.task.cancel()
        return rounds.task


def _fixed_parts(request: ClientRequest) -> Json:
    """Returns the parts of a request that must be the same when the client repeats it."""
    params = without(request.params, "_meta", "inputResponses", "requestState")
    return params | {"method": request.method, "arguments": params.get("arguments") or {}}
