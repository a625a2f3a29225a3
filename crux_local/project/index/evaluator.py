"""Works out what an expression is, across files, as far as literals go."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from crux_local.project.index.expressions import (
    DYNAMIC,
    NOTHING,
    ArrayLiteral,
    CallExpression,
    Concatenation,
    ConditionalValue,
    Expression,
    FunctionLiteral,
    GlobalName,
    ImportedModule,
    MemberAccess,
    ObjectLiteral,
    SourceModule,
    Spread,
)
from crux_local.project.index.imports import ImportResolver

# Constants that double one another would otherwise fill the memory.
_LONGEST = 20_000
_GLOBALS = ("mcp", "prompt", "context", "stdio", "streamableHttp")


@dataclass
class ObjectFields:
    """The fields of an object. It is `open` when it may have others."""

    known: dict[str, Expression]
    open: bool = False

    def __getitem__(self, name: str) -> Expression:
        return self.known.get(name, DYNAMIC if self.open else NOTHING)


def _is_crux(module: ImportedModule) -> bool:
    return module.specifier.startswith("@use-crux/") or module.specifier.partition(".")[0] == "crux_local"


class ExpressionEvaluator:
    def __init__(self, imports: ImportResolver, module: Callable[[str], SourceModule]) -> None:
        self._imports, self._module = imports, module
        self._known: dict[Expression, Expression] = {}
        self._fields: dict[Expression, ObjectFields] = {}
        self._files: dict[tuple[str, str], str | None] = {}
        self._tables: dict[str, dict[str, Expression]] = {}

    def of(self, expression: Expression) -> Expression:
        """With its outermost names, joins and spreads worked out. A `Member` that remains is Crux's own."""
        if not isinstance(expression, MemberAccess | GlobalName | Concatenation | ArrayLiteral | CallExpression):
            return expression
        if expression not in self._known:
            self._known[expression] = DYNAMIC  # for files that import each other's values
            self._known[expression] = self._work_out(expression)
        return self._known[expression]

    def crux_function(self, call: CallExpression) -> str | None:
        """The name of what is called, if that is Crux's."""
        callee = self.of(call.callee)
        if isinstance(callee, MemberAccess):
            return callee.name
        # A name may be imported for the file by a bundler. The browser's `prompt` takes no object.
        takes_object = bool(call.arguments) and isinstance(call.arguments[0], ObjectLiteral)
        return callee.name if isinstance(callee, GlobalName) and callee.name in _GLOBALS and takes_object else None

    def options(self, call: CallExpression) -> ObjectFields:
        """The object that a JavaScript call is given, or the keyword arguments of a Python one."""
        return self.fields(call.arguments[-1] if call.arguments else NOTHING)

    def fields(self, expression: Expression) -> ObjectFields:
        value = self.of(expression)
        if value not in self._fields:
            self._fields[value] = ObjectFields({}, open=value is not NOTHING)
            if isinstance(value, ObjectLiteral):
                self._fields[value] = self._record(value)
            elif isinstance(value, ConditionalValue):
                options = [self.fields(each) for each in value.options]
                known: dict[str, Expression] = {
                    name: ConditionalValue([each[name] for each in options])
                    for option in options
                    for name in option.known
                }
                self._fields[value] = ObjectFields(known, any(each.open for each in options))
        return self._fields[value]

    def _record(self, record: ObjectLiteral) -> ObjectFields:
        result = ObjectFields({})
        for key, value in record.entries:
            if isinstance(value, Spread):
                more = self.fields(value.inner)
            else:
                more = (
                    ObjectFields({name: value})
                    if isinstance(name := self.of(key), str)
                    else ObjectFields({}, open=True)
                )
            if more.open:
                # What comes later may replace anything that came before.
                result = ObjectFields(
                    {name: ConditionalValue([old, DYNAMIC]) for name, old in result.known.items()}, open=True
                )
            for name, new in more.known.items():
                result.known[name] = ConditionalValue([result[name], new]) if isinstance(new, ConditionalValue) else new
        return result

    def _work_out(
        self, expression: MemberAccess | GlobalName | Concatenation | ArrayLiteral | CallExpression
    ) -> Expression:
        match expression:
            case MemberAccess(owner, name):
                value = self.of(owner)
                if isinstance(value, ImportedModule):
                    return MemberAccess(value, name) if _is_crux(value) else self._export(value, name)
                if isinstance(value, MemberAccess):
                    return MemberAccess(value, name)
                return self.of(self.fields(value)[name])
            case GlobalName(name, file):
                return self._starred(name, file) if file.endswith(".py") else expression
            case ArrayLiteral(items):
                flat = [each for item in items for each in self._spread(item)]
                return ArrayLiteral(flat) if len(flat) <= _LONGEST else DYNAMIC
            case Concatenation(parts):
                values = [self.of(part) for part in parts]
                if any(isinstance(value, ArrayLiteral) for value in values):
                    return self.of(ArrayLiteral([Spread(value) for value in values]))
                texts = [value for value in values if isinstance(value, str)]
                return "".join(texts) if len(texts) == len(values) and sum(map(len, texts)) <= _LONGEST else DYNAMIC
            case CallExpression(callee):
                function = self.of(callee)
                return self.of(function.result) if isinstance(function, FunctionLiteral) else expression

    def _spread(self, item: Expression) -> list[Expression]:
        if not isinstance(item, Spread):
            return [item]
        inner = self.of(item.inner)
        return (
            inner.items
            if isinstance(inner, ArrayLiteral)
            else [inner if isinstance(inner, ConditionalValue) else DYNAMIC]
        )

    def _file(self, module: ImportedModule) -> str | None:
        key = (module.specifier, module.importer.rpartition("/")[0] + module.importer[-3:])
        if key not in self._files:
            self._files[key] = self._imports.file(module.specifier, module.importer)
        return self._files[key]

    def _export(self, module: ImportedModule, name: str) -> Expression:
        file = self._file(module)
        value = self.of(self._starred(name, file)) if file else DYNAMIC
        if value is DYNAMIC and module.importer.endswith(".py"):
            # The name may be a submodule, in a folder with or without `__init__.py`.
            dot = "" if module.specifier.endswith(".") else "."
            return ImportedModule(module.specifier + dot + name, module.importer)
        return value

    def _starred(self, name: str, file: str) -> Expression:
        """A name at the top level of a file, its own or brought in by a star."""
        if file not in self._tables:
            table = self._tables[file] = {}
            for module in self._reached_by_stars(file):
                table.update({key: value for key, value in module.exports.items() if key not in table})
                table.update(("*", star) for star in module.stars if _is_crux(star))
        table = self._tables[file]
        return self.of(table[name] if name in table else MemberAccess(table.get("*", DYNAMIC), name))

    def _reached_by_stars(self, file: str) -> Iterator[SourceModule]:
        files, seen = [file], {file}
        for each in files:
            yield (module := self._module(each))
            for star in module.stars:
                if not _is_crux(star) and (found := self._file(star)) and found not in seen:
                    seen.add(found)
                    files.append(found)
