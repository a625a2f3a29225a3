"""Works out the value of an expression, across files, as far as it is made of literals."""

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

# A longer string or array counts as dynamic. Constants that double one another would otherwise fill the memory.
_LONGEST_VALUE = 20_000
# A bundler may import these functions of Crux for a file, so they count even where no import is written.
_AUTO_IMPORTED = ("mcp", "prompt", "context", "stdio", "streamableHttp")
# Among a file's top-level names, this key holds the module of Crux that the file imports everything from.
_CRUX_STAR = "*"

_Reducible = MemberAccess | GlobalName | Concatenation | ArrayLiteral | CallExpression


@dataclass
class ObjectFields:
    known: dict[str, Expression]
    may_have_others: bool = False

    def __getitem__(self, name: str) -> Expression:
        return self.known.get(name, DYNAMIC if self.may_have_others else NOTHING)


class ExpressionEvaluator:
    def __init__(self, imports: ImportResolver, read_module: Callable[[str], SourceModule]) -> None:
        self._imports = imports
        self._read_module = read_module
        self._values: dict[Expression, Expression] = {}
        self._fields: dict[Expression, ObjectFields] = {}
        self._top_level_names: dict[str, dict[str, Expression]] = {}

    def evaluate(self, expression: Expression) -> Expression:
        """Works out the outermost names, joins and spreads. A `MemberAccess` that remains is a member of Crux."""
        if not isinstance(expression, _Reducible):
            return expression
        if expression not in self._values:
            # Files that import each other's values find this, and so end the recursion.
            self._values[expression] = DYNAMIC
            self._values[expression] = self._reduce(expression)
        return self._values[expression]

    def find_crux_function(self, call: CallExpression) -> str | None:
        """The name of the function that is called, if it is one of Crux's."""
        callee = self.evaluate(call.callee)
        if isinstance(callee, MemberAccess):
            return callee.name
        # The browser has a global `prompt` too, but that takes no object.
        takes_object = bool(call.arguments) and isinstance(call.arguments[0], ObjectLiteral)
        if isinstance(callee, GlobalName) and callee.name in _AUTO_IMPORTED and takes_object:
            return callee.name
        return None

    def evaluate_options(self, call: CallExpression) -> ObjectFields:
        """The object that a JavaScript call is given, or the keyword arguments of a Python call."""
        return self.evaluate_fields(call.arguments[-1] if call.arguments else NOTHING)

    def evaluate_fields(self, expression: Expression) -> ObjectFields:
        value = self.evaluate(expression)
        if value not in self._fields:
            self._fields[value] = ObjectFields({}, may_have_others=value is not NOTHING)
            if isinstance(value, ObjectLiteral):
                self._fields[value] = self._merge_entries(value)
            elif isinstance(value, ConditionalValue):
                self._fields[value] = self._merge_options(value)
        return self._fields[value]

    def _merge_entries(self, literal: ObjectLiteral) -> ObjectFields:
        merged = ObjectFields({})
        for key, value in literal.entries:
            added = self._evaluate_entry(key, value)
            if added.may_have_others:
                # The unknown fields may replace any that came before.
                merged.known = {name: ConditionalValue([old, DYNAMIC]) for name, old in merged.known.items()}
                merged.may_have_others = True
            for name, new in added.known.items():
                merged.known[name] = ConditionalValue([merged[name], new]) if isinstance(new, ConditionalValue) else new
        return merged

    def _evaluate_entry(self, key: Expression, value: Expression) -> ObjectFields:
        if isinstance(value, Spread):
            return self.evaluate_fields(value.inner)
        name = self.evaluate(key)
        return ObjectFields({name: value}) if isinstance(name, str) else ObjectFields({}, may_have_others=True)

    def _merge_options(self, conditional: ConditionalValue) -> ObjectFields:
        options = [self.evaluate_fields(option) for option in conditional.options]
        names = dict.fromkeys(name for option in options for name in option.known)
        return ObjectFields(
            {name: ConditionalValue([option[name] for option in options]) for name in names},
            may_have_others=any(option.may_have_others for option in options),
        )

    def _reduce(self, expression: _Reducible) -> Expression:
        match expression:
            case MemberAccess(owner, name):
                return self._find_member(self.evaluate(owner), name)
            case GlobalName(name, file):
                return self._find_top_level(name, file) if file.endswith(".py") else expression
            case ArrayLiteral(items):
                flat = [inner for item in items for inner in self._expand_spread(item)]
                return ArrayLiteral(flat) if len(flat) <= _LONGEST_VALUE else DYNAMIC
            case Concatenation(parts):
                return self._concatenate([self.evaluate(part) for part in parts])
            case CallExpression(callee):
                function = self.evaluate(callee)
                return self.evaluate(function.result) if isinstance(function, FunctionLiteral) else expression

    def _find_member(self, owner: Expression, name: str) -> Expression:
        if isinstance(owner, ImportedModule) and not _is_crux(owner):
            return self._find_export(owner, name)
        if isinstance(owner, ImportedModule | MemberAccess):
            return MemberAccess(owner, name)
        return self.evaluate(self.evaluate_fields(owner)[name])

    def _concatenate(self, values: list[Expression]) -> Expression:
        if any(isinstance(value, ArrayLiteral) for value in values):
            return self.evaluate(ArrayLiteral([Spread(value) for value in values]))
        texts = [value for value in values if isinstance(value, str)]
        if len(texts) < len(values) or sum(map(len, texts)) > _LONGEST_VALUE:
            return DYNAMIC
        return "".join(texts)

    def _expand_spread(self, item: Expression) -> list[Expression]:
        if not isinstance(item, Spread):
            return [item]
        inner = self.evaluate(item.inner)
        if isinstance(inner, ArrayLiteral):
            return inner.items
        return [inner if isinstance(inner, ConditionalValue) else DYNAMIC]

    def _find_export(self, module: ImportedModule, name: str) -> Expression:
        file = self._imports.find_file(module.specifier, module.importer)
        value = self.evaluate(self._find_top_level(name, file)) if file else DYNAMIC
        if value is DYNAMIC and module.importer.endswith(".py"):
            # The name may be a submodule, in a folder with or without `__init__.py`.
            dot = "" if module.specifier.endswith(".") else "."
            return ImportedModule(module.specifier + dot + name, module.importer)
        return value

    def _find_top_level(self, name: str, file: str) -> Expression:
        """The value of a name at the top level of a file, which the file defines or gets from a star import."""
        if file not in self._top_level_names:
            names = self._top_level_names[file] = {}
            for module in self._follow_star_imports(file):
                for exported, value in module.exports.items():
                    names.setdefault(exported, value)
                for star in filter(_is_crux, module.star_imports):
                    names[_CRUX_STAR] = star
        names = self._top_level_names[file]
        return self.evaluate(names[name] if name in names else MemberAccess(names.get(_CRUX_STAR, DYNAMIC), name))

    def _follow_star_imports(self, start: str) -> Iterator[SourceModule]:
        """The file's own module, and then each of the project's modules that star imports reach from it."""
        files = [start]
        seen = {start}
        for file in files:
            module = self._read_module(file)
            yield module
            for star in module.star_imports:
                imported = None if _is_crux(star) else self._imports.find_file(star.specifier, star.importer)
                if imported is not None and imported not in seen:
                    seen.add(imported)
                    files.append(imported)


def _is_crux(module: ImportedModule) -> bool:
    return module.specifier.startswith("@use-crux/") or module.specifier.partition(".")[0] == "crux_local"
