"""Turns the calls that declare servers, prompts and contexts into a snapshot's entries."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, Literal

from crux_local.project.index.expressions import NOTHING, Call, Choice, Expression, Items, Record
from crux_local.project.index.snapshot import IndexedPrompt, IndexedSource, Skipped, Use
from crux_local.project.index.sources import read_authored
from crux_local.project.index.values import Values

Kind = Literal["server", "prompt", "context"]
_KINDS: dict[str | None, Kind] = {"mcp": "server", "mcp_source": "server", "prompt": "prompt", "context": "context"}
TOO_DEEP = "is nested too deeply to follow"


class Declarations:
    def __init__(self, values: Values, calls: Iterable[Call]) -> None:
        self._values = values
        self._listed: dict[Call, list[tuple[Call | None, bool]]] = {}
        self.sources: list[IndexedSource] = []
        self.prompts: list[IndexedPrompt] = []
        self.skipped: list[Skipped] = []
        # Following a `use` can turn up a declaration under a name that no search would have tried.
        self._pending = deque(calls)
        done = set()
        while self._pending:
            if (call := self._pending.popleft()) not in done:
                done.add(call)
                try:
                    self._declare(call)
                except RecursionError:
                    self.skipped.append(Skipped(call.file, TOO_DEEP))
        self.sources.sort(key=lambda each: (each.file, each.line, each.label))
        self.prompts.sort(key=lambda each: (each.file, each.line, each.label))

    def _kind(self, call: Call) -> Kind | None:
        return _KINDS.get(self._values.crux_function(call))

    def _declared(self, call: Call) -> dict[str, Any]:
        id = written if isinstance(written := self._id(call), str) else None
        label = id or call.variable or f"{call.file}:{call.line}"
        return {"id": id, "label": label, "file": call.file, "line": call.line}

    def _id(self, call: Call) -> Expression:
        return self._values.of(self._values.options(call)["id"])

    def _declare(self, call: Call) -> None:
        if (kind := self._kind(call)) is None:
            return
        dynamic = [] if isinstance(self._id(call), str) or self._id(call) is NOTHING else ["id"]
        if kind == "server":
            authored, fields = read_authored(call, self._values)
            self.sources.append(IndexedSource(**self._declared(call), authored=authored, dynamic=(*dynamic, *fields)))
        else:
            uses, complete = self._uses(call)
            dynamic += [] if complete else ["use"]
            self.prompts.append(IndexedPrompt(**self._declared(call), kind=kind, uses=uses, dynamic=tuple(dynamic)))

    def _uses(self, start: Call) -> tuple[tuple[Use, ...], bool]:
        """All that is reached from a prompt or context, and whether that is surely everything."""
        uses: dict[Call, Use] = {}
        complete = True
        owners = deque([(start, False)])
        while owners:
            owner, behind_condition = owners.popleft()
            via = None if owner is start else uses[owner].label
            for call, conditional in self._entries(owner):
                conditional |= behind_condition
                if call is None:
                    complete = False
                elif call is not start and (call not in uses or uses[call].conditional > conditional):
                    kind: Literal["server", "context"] = "server" if self._kind(call) == "server" else "context"
                    uses[call] = Use(**self._declared(call), kind=kind, via=via, conditional=conditional)
                    if kind == "context":
                        owners.append((call, conditional))
        return tuple(uses.values()), complete

    def _entries(self, owner: Call) -> list[tuple[Call | None, bool]]:
        if owner not in self._listed:
            self._listed[owner] = list(self._flatten(self._values.options(owner)["use"], False, set()))
            self._pending.extend(call for call, _ in self._listed[owner] if call)
        return self._listed[owner]

    def _flatten(
        self, expression: Expression, conditional: bool, seen: set[tuple[Expression, bool]]
    ) -> Iterator[tuple[Call | None, bool]]:
        """Each server or context in a `use`, and whether it is conditional. None is one that is unknown."""
        value = self._values.of(expression)
        if value is NOTHING or (value, conditional) in seen:
            return
        seen.add((value, conditional))
        function = self._values.crux_function(value) if isinstance(value, Call) else None
        inner: list[Expression] = []
        if isinstance(value, Items):
            inner = value.items
        elif isinstance(value, Choice):
            inner, conditional = value.options, True
        elif isinstance(value, Record) and conditional:
            inner = [getattr(each, "inner", each) for _, each in value.entries]
        elif not isinstance(value, Call) or function is None:
            yield None, conditional
        elif function == "when":
            inner, conditional = value.arguments[1:], True
        elif function == "match":
            options = self._values.options(value)
            inner, conditional = [options["cases"], options["default"]], True
        elif function in _KINDS and function != "prompt":
            yield value, conditional
        for each in inner:
            yield from self._flatten(each, conditional, seen)
