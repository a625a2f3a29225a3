"""Turns the calls that declare servers, prompts and contexts into the entries of a snapshot."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from crux_local.project.index.evaluator import ExpressionEvaluator, ObjectFields
from crux_local.project.index.expressions import (
    DYNAMIC,
    NOTHING,
    ArrayLiteral,
    CallExpression,
    CallKey,
    ConditionalValue,
    Expression,
    FunctionLiteral,
    ObjectLiteral,
    Spread,
)
from crux_local.project.index.snapshot import IndexedPrompt, IndexedServer, IndexedUse, SkippedFile
from crux_local.runs.vocabulary import AuthoredSettings
from crux_local.runtime.transports import Http, Stdio

TOO_DEEP = "is nested too deeply to follow"

_KIND_BY_FUNCTION: dict[str | None, Literal["server", "prompt", "context"]] = {
    "mcp": "server",
    "mcp_source": "server",
    "prompt": "prompt",
    "context": "context",
}
# A transport is named by the function that makes it, or by its `type`.
_TRANSPORT_BY_NAME: dict[object, str] = {
    "stdio": "stdio",
    "streamableHttp": "streamable-http",
    "streamable_http": "streamable-http",
    "streamable-http": "streamable-http",
    "sse": "sse",
    "fixture": "fixture",
}


@dataclass(slots=True)
class _UseItem:
    """A server or context that the `use` of a prompt or context lists."""

    # The call that declares it, or None when that is known only when the code runs.
    call: CallExpression | None
    conditional: bool


class DeclarationFinder:
    def __init__(self, evaluator: ExpressionEvaluator) -> None:
        self.servers: list[IndexedServer] = []
        self.prompts: list[IndexedPrompt] = []
        self.skipped: list[SkippedFile] = []
        self._evaluator = evaluator
        self._pending: deque[CallExpression] = deque()
        self._use_items: dict[CallKey, list[_UseItem]] = {}

    def read_calls(self, calls: Iterable[CallExpression]) -> None:
        """Adds what these calls declare, and what their `use` lists lead to."""
        self._pending.extend(calls)
        done = set()
        while self._pending:
            call = self._pending.popleft()
            if call.key in done:
                continue
            done.add(call.key)
            try:
                self._add_declaration(call)
            except RecursionError:
                self.skipped.append(SkippedFile(call.file, TOO_DEEP))
        self.servers.sort(key=lambda server: (server.file, server.line, server.label))
        self.prompts.sort(key=lambda prompt: (prompt.file, prompt.line, prompt.label))

    def _add_declaration(self, call: CallExpression) -> None:
        kind = self._find_kind(call)
        if kind is None:
            return
        id = self._evaluate_id(call)
        dynamic = [] if isinstance(id, str) or id is NOTHING else ["id"]
        if kind == "server":
            reader = _ServerReader(self._evaluator)
            authored = reader.read(call)
            dynamic += reader.dynamic_fields
            self.servers.append(IndexedServer(**self._identify(call), authored=authored, dynamic=tuple(dynamic)))
            return
        uses, is_complete = self._collect_uses(call)
        if not is_complete:
            dynamic.append("use")
        self.prompts.append(IndexedPrompt(**self._identify(call), kind=kind, uses=uses, dynamic=tuple(dynamic)))

    def _find_kind(self, call: CallExpression) -> Literal["server", "prompt", "context"] | None:
        return _KIND_BY_FUNCTION.get(self._evaluator.find_crux_function(call))

    def _evaluate_id(self, call: CallExpression) -> Expression:
        return self._evaluator.evaluate(self._evaluator.evaluate_options(call)["id"])

    def _identify(self, call: CallExpression) -> dict[str, Any]:
        """The fields of `IndexedDeclaration`."""
        value = self._evaluate_id(call)
        id = value if isinstance(value, str) else None
        label = id or call.variable or f"{call.file}:{call.line}"
        return {"id": id, "label": label, "file": call.file, "line": call.line}

    def _collect_uses(self, start: CallExpression) -> tuple[tuple[IndexedUse, ...], bool]:
        """Everything that a prompt or context uses, also through contexts, and whether that is surely all."""
        uses: dict[CallKey, IndexedUse] = {}
        is_complete = True
        owners = deque([(start, False)])
        while owners:
            owner, is_owner_conditional = owners.popleft()
            via = None if owner is start else uses[owner.key].label
            for item in self._list_use_items(owner):
                call = item.call
                if call is None:
                    is_complete = False
                    continue
                conditional = item.conditional or is_owner_conditional
                known = uses.get(call.key)
                # What was first reached behind a condition may turn out to be used without one.
                is_new = known is None or (known.conditional and not conditional)
                if call.key == start.key or not is_new:
                    continue
                kind: Literal["server", "context"] = "server" if self._find_kind(call) == "server" else "context"
                uses[call.key] = IndexedUse(**self._identify(call), kind=kind, via=via, conditional=conditional)
                if kind == "context":
                    owners.append((call, conditional))
        return tuple(uses.values()), is_complete

    def _list_use_items(self, owner: CallExpression) -> list[_UseItem]:
        if owner.key not in self._use_items:
            use = self._evaluator.evaluate_options(owner)["use"]
            items = self._use_items[owner.key] = list(self._flatten(use, conditional=False, seen=set()))
            # An item may be declared through another name for Crux's function, which the readers did not look for.
            self._pending.extend(item.call for item in items if item.call)
        return self._use_items[owner.key]

    def _flatten(
        self, expression: Expression, *, conditional: bool, seen: set[tuple[Expression, bool]]
    ) -> Iterator[_UseItem]:
        value = self._evaluator.evaluate(expression)
        if value is NOTHING or (value, conditional) in seen:
            return
        seen.add((value, conditional))
        function = self._evaluator.find_crux_function(value) if isinstance(value, CallExpression) else None
        parts: list[Expression] = []
        if isinstance(value, ArrayLiteral):
            parts = value.items
        elif isinstance(value, ConditionalValue):
            parts = value.options
        elif isinstance(value, ObjectLiteral) and conditional:
            # These are the cases of a `match`.
            parts = [case.inner if isinstance(case, Spread) else case for _, case in value.entries]
        elif not isinstance(value, CallExpression) or function is None:
            yield _UseItem(None, conditional)
        elif function == "when":
            parts = value.arguments[1:]
        elif function == "match":
            options = self._evaluator.evaluate_options(value)
            parts = [options["cases"], options["default"]]
        elif _KIND_BY_FUNCTION.get(function) in ("server", "context"):
            yield _UseItem(value, conditional)
        are_parts_conditional = conditional or not isinstance(value, ArrayLiteral)
        for part in parts:
            yield from self._flatten(part, conditional=are_parts_conditional, seen=seen)


class _ServerReader:
    """Reads what the author wrote about one server, and keeps only what is safe to show."""

    def __init__(self, evaluator: ExpressionEvaluator) -> None:
        self._evaluator = evaluator
        # The fields of `AuthoredSettings` that turned out not to be literals.
        self.dynamic_fields: list[str] = []

    def read(self, call: CallExpression) -> AuthoredSettings:
        options = self._evaluator.evaluate_options(call)
        rules = options if call.file.endswith(".py") else self._evaluator.evaluate_fields(options["tools"])
        transport = self._read_transport(self._evaluator.evaluate(options["transport"]))
        return AuthoredSettings(
            **{field: value for field, value in transport.items() if field not in self.dynamic_fields},
            prefix=self._read_string("prefix", rules["prefix"]),
            allow=self._read_strings("allow", rules["allow"]),
            deny=self._read_strings("deny", rules["deny"]) or (),
        )

    def _read_transport(self, value: Expression) -> dict[str, Any]:
        if isinstance(value, FunctionLiteral):
            return {"transport": "resolver"}
        if isinstance(value, CallExpression):
            settings = self._evaluator.evaluate_options(value)
            kind = _TRANSPORT_BY_NAME.get(self._evaluator.find_crux_function(value))
        else:
            settings = self._evaluator.evaluate_fields(value)
            kind = _TRANSPORT_BY_NAME.get(self._evaluator.evaluate(settings["type"]))
        if kind is None:
            self.dynamic_fields.append("transport")
        return {"transport": kind, **self._read_transport_settings(kind, settings)}

    def _read_transport_settings(self, kind: str | None, settings: ObjectFields) -> dict[str, Any]:
        """The runtime's own transports decide what is safe to keep, so that the index and the runs agree."""
        if kind == "stdio":
            command = self._read_string("executable", settings["command"])
            arguments = self._read_strings("arguments_digest", settings["args"]) or ()
            return Stdio(command, arguments, self._read_keys("variable_names", settings["env"])).facts()
        if kind in ("streamable-http", "sse"):
            url = self._read_string("endpoint", settings["url"])
            return Http("streamable-http", url, self._read_keys("header_names", settings["headers"])).facts()
        return {}

    def _read_string(self, field: str, expression: Expression) -> str:
        value = self._evaluator.evaluate(expression)
        if isinstance(value, str):
            return value
        if value is not NOTHING:
            self.dynamic_fields.append(field)
        return ""

    def _read_strings(self, field: str, expression: Expression) -> tuple[str, ...] | None:
        value = self._evaluator.evaluate(expression)
        if value is NOTHING:
            return None
        items = value.items if isinstance(value, ArrayLiteral) else [DYNAMIC]
        strings = tuple(item for item in map(self._evaluator.evaluate, items) if isinstance(item, str))
        if len(strings) < len(items):
            self.dynamic_fields.append(field)
            return None
        return strings

    def _read_keys(self, field: str, expression: Expression) -> dict[str, str]:
        """The keys of an object, with empty values. The real values may be secrets, and are never looked at."""
        fields = self._evaluator.evaluate_fields(expression)
        if fields.may_have_others:
            self.dynamic_fields.append(field)
        return dict.fromkeys(fields.known, "")
