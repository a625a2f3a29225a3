"""Reads what the author wrote about a server, keeping only what is safe."""

from typing import Any

from crux_local.project.index.expressions import DYNAMIC, NOTHING, Call, Expression, Function, Items
from crux_local.project.index.values import Fields, Values
from crux_local.runs.vocabulary import AuthoredSettings
from crux_local.runtime.transports import Http, Stdio

_TRANSPORTS = {
    "stdio": "stdio",
    "streamableHttp": "streamable-http",
    "streamable_http": "streamable-http",
    "streamable-http": "streamable-http",
    "sse": "sse",
    "fixture": "fixture",
}


def read_authored(call: Call, values: Values) -> tuple[AuthoredSettings, list[str]]:
    """With the names of the fields that are not literals."""
    options = values.options(call)
    rules = options if call.file.endswith(".py") else values.fields(options["tools"])
    reader = _Reader(values)
    facts = reader.transport(values.of(options["transport"]))
    authored = AuthoredSettings(
        **{name: value for name, value in facts.items() if name not in reader.dynamic},
        prefix=reader.text("prefix", rules["prefix"]),
        allow=reader.texts("allow", rules["allow"]),
        deny=reader.texts("deny", rules["deny"]) or (),
    )
    return authored, reader.dynamic


class _Reader:
    def __init__(self, values: Values) -> None:
        self._values = values
        self.dynamic: list[str] = []

    def text(self, field: str, expression: Expression) -> str:
        value = self._values.of(expression)
        if not isinstance(value, str) and value is not NOTHING:
            self.dynamic.append(field)
        return value if isinstance(value, str) else ""

    def texts(self, field: str, expression: Expression) -> tuple[str, ...] | None:
        value = self._values.of(expression)
        items = [self._values.of(item) for item in value.items] if isinstance(value, Items) else [DYNAMIC]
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
        if isinstance(value, Function):
            return {"transport": "resolver"}
        settings: Fields
        if isinstance(value, Call):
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
