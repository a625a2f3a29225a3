"""Turns the calls that declare servers, prompts and contexts into a snapshot's entries."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, Literal

from crux_local.project.index.evaluator import ExpressionEvaluator, ObjectFields
from crux_local.project.index.expressions import (
    DYNAMIC,
    NOTHING,
    ArrayLiteral,
    CallExpression,
    ConditionalValue,
    Expression,
    FunctionLiteral,
    ObjectLiteral,
)
from crux_local.project.index.snapshot import IndexedPrompt, IndexedServer, IndexedUse, SkippedFile
from crux_local.runs.vocabulary import AuthoredSettings
from crux_local.runtime.transports import Http, Stdio

# Reads what the author wrote about a server, keeping only what is safe.

_TRANSPORTS = {
    "stdio": "stdio",
    "streamableHttp": "streamable-http",
    "streamable_http": "streamable-http",
    "streamable-http": "streamable-http",
    "sse": "sse",
    "fixture": "fixture",
}


def read_authored(call: CallExpression, values: ExpressionEvaluator) -> tuple[AuthoredSettings, list[str]]:
    """With the names of the fields that are not literals."""
    options = values.options(call)
    rules = options if call.file.endswith(".py") else values.fields(options["tools"])
    reader = _ServerReader(values)
    facts = reader.transport(values.of(options["transport"]))
    authored = AuthoredSettings(
        **{name: value for name, value in facts.items() if name not in reader.dynamic},
        prefix=reader.text("prefix", rules["prefix"]),
        allow=reader.texts("allow", rules["allow"]),
        deny=reader.texts("deny", rules["deny"]) or (),
    )
    return authored, reader.dynamic


class _ServerReader:
    def __init__(self, values: ExpressionEvaluator) -> None:
        self._values = values
        self.dynamic: list[str] = []

    def text(self, field: str, expression: Expression) -> str:
        value = self._values.of(expression)
        if not isinstance(value, str) and value is not NOTHING:
            self.dynamic.append(field)
        return value if isinstance(value, str) else ""

    def texts(self, field: str, expression: Expression) -> tuple[str, ...] | None:
        value = self._values.of(expression)
        items = [self._values.of(item) for item in value.items] if isinstance(value, ArrayLiteral) else [DYNAMIC]
        texts = tuple(item for item in items if isinstance(item, str))
        if len(texts) == len(items):
            return texts
        if value is not NOTHING:
            self.dynamic.append(field)
        return None

    def _names(self, field: str, expression: Expression) -> dict[str, str]:
        """The keys of a table whose values are never looked at."""
        fields = self._values.fields(expression)
        if fields.open:
            self.dynamic.append(field)
        return dict.fromkeys(fields.known, "")

    def transport(self, value: Expression) -> dict[str, Any]:
        if isinstance(value, FunctionLiteral):
            return {"transport": "resolver"}
        settings: ObjectFields
        if isinstance(value, CallExpression):
            name, settings = self._values.crux_function(value), self._values.options(value)
        else:
            settings = self._values.fields(value)
            name = written if isinstance(written := self._values.of(settings["type"]), str) else None
        # The runtime's own transports decide what is safe to keep, so both tell the same story.
        match kind := _TRANSPORTS.get(name or ""):
            case "stdio":
                command = self.text("executable", settings["command"])
                arguments = self.texts("arguments_digest", settings["args"]) or ()
                facts = Stdio(command, arguments, self._names("variable_names", settings["env"])).facts()
            case "streamable-http" | "sse":
                url = self.text("endpoint", settings["url"])
                facts = Http("streamable-http", url, self._names("header_names", settings["headers"])).facts()
            case _:
                facts = {}
        if kind is None:
            self.dynamic.append("transport")
        return {"transport": kind, **facts}


Kind = Literal["server", "prompt", "context"]
_KINDS: dict[str | None, Kind] = {"mcp": "server", "mcp_source": "server", "prompt": "prompt", "context": "context"}
TOO_DEEP = "is nested too deeply to follow"


class DeclarationFinder:
    def __init__(self, values: ExpressionEvaluator, calls: Iterable[CallExpression]) -> None:
        self._values = values
        self._listed: dict[CallExpression, list[tuple[CallExpression | None, bool]]] = {}
        self.sources: list[IndexedServer] = []
        self.prompts: list[IndexedPrompt] = []
        self.skipped: list[SkippedFile] = []
        # Following a `use` can turn up a declaration under a name that no search would have tried.
        self._pending = deque(calls)
        done = set()
        while self._pending:
            if (call := self._pending.popleft()) not in done:
                done.add(call)
                try:
                    self._declare(call)
                except RecursionError:
                    self.skipped.append(SkippedFile(call.file, TOO_DEEP))
        self.sources.sort(key=lambda each: (each.file, each.line, each.label))
        self.prompts.sort(key=lambda each: (each.file, each.line, each.label))

    def _kind(self, call: CallExpression) -> Kind | None:
        return _KINDS.get(self._values.crux_function(call))

    def _declared(self, call: CallExpression) -> dict[str, Any]:
        id = written if isinstance(written := self._id(call), str) else None
        label = id or call.variable or f"{call.file}:{call.line}"
        return {"id": id, "label": label, "file": call.file, "line": call.line}

    def _id(self, call: CallExpression) -> Expression:
        return self._values.of(self._values.options(call)["id"])

    def _declare(self, call: CallExpression) -> None:
        if (kind := self._kind(call)) is None:
            return
        dynamic = [] if isinstance(self._id(call), str) or self._id(call) is NOTHING else ["id"]
        if kind == "server":
            authored, fields = read_authored(call, self._values)
            self.sources.append(IndexedServer(**self._declared(call), authored=authored, dynamic=(*dynamic, *fields)))
        else:
            uses, complete = self._uses(call)
            dynamic += [] if complete else ["use"]
            self.prompts.append(IndexedPrompt(**self._declared(call), kind=kind, uses=uses, dynamic=tuple(dynamic)))

    def _uses(self, start: CallExpression) -> tuple[tuple[IndexedUse, ...], bool]:
        """All that is reached from a prompt or context, and whether that is surely everything."""
        uses: dict[CallExpression, IndexedUse] = {}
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
                    uses[call] = IndexedUse(**self._declared(call), kind=kind, via=via, conditional=conditional)
                    if kind == "context":
                        owners.append((call, conditional))
        return tuple(uses.values()), complete

    def _entries(self, owner: CallExpression) -> list[tuple[CallExpression | None, bool]]:
        if owner not in self._listed:
            self._listed[owner] = list(self._flatten(self._values.options(owner)["use"], False, set()))
            self._pending.extend(call for call, _ in self._listed[owner] if call)
        return self._listed[owner]

    def _flatten(
        self, expression: Expression, conditional: bool, seen: set[tuple[Expression, bool]]
    ) -> Iterator[tuple[CallExpression | None, bool]]:
        """Each server or context in a `use`, and whether it is conditional. None is one that is unknown."""
        value = self._values.of(expression)
        if value is NOTHING or (value, conditional) in seen:
            return
        seen.add((value, conditional))
        function = self._values.crux_function(value) if isinstance(value, CallExpression) else None
        inner: list[Expression] = []
        if isinstance(value, ArrayLiteral):
            inner = value.items
        elif isinstance(value, ConditionalValue):
            inner, conditional = value.options, True
        elif isinstance(value, ObjectLiteral) and conditional:
            inner = [getattr(each, "inner", each) for _, each in value.entries]
        elif not isinstance(value, CallExpression) or function is None:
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
