"""Reads a TypeScript or JavaScript file into expressions."""

import re
from collections.abc import Iterator
from functools import cache, lru_cache

import pyjson5
import tree_sitter_javascript
import tree_sitter_typescript
from tree_sitter import Language, Node, Parser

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
    is_always_dynamic,
)
from crux_local.project.index.javascript_scopes import (
    FUNCTION_TYPES,
    JavaScriptScopes,
    children,
    find_assignment,
    find_declared_names,
    required_field,
    text,
)

_DECLARING_FUNCTIONS = ("mcp", "prompt", "context")
# One pattern for each name is much quicker than one for all, since `re` searches for a literal prefix first.
_CALL_PATTERNS = [re.compile(name.encode() + rb"\s*(?:<|\(\s*[{/])") for name in _DECLARING_FUNCTIONS]
# What follows a function's name where it gets another, as in `import { mcp as m }` and `const { mcp: m } = crux`.
_ALIAS = rb"\s*(?:as\s|:(?=[^{}()]{0,1000}+\}\s*=))\s*([^\s,;(){}]+)"
_ALIAS_PATTERNS = [re.compile(name.encode() + _ALIAS) for name in _DECLARING_FUNCTIONS]
# What may follow a function's name where it is called: arguments, type arguments, a comment or `?.`.
_CALL_START = rb"(?=\s*[(</?])"
_COMMON_JS_EXPORT = re.compile(r"module\.exports|(?:module\.)?exports\.([\w$]+)")
# These have the value of the expression inside them.
_WRAPPER_TYPES = (
    "parenthesized_expression",
    "as_expression",
    "satisfies_expression",
    "non_null_expression",
    "await_expression",
)


def may_declare(source: bytes) -> bool:
    """A quick test, by which most files are never parsed."""
    return b"@use-crux/" in source or any(pattern.search(source) for pattern in _CALL_PATTERNS)


def read(file: str, source: bytes, *, with_exports: bool) -> SourceModule:
    language = _load_language(suffix=file.rpartition(".")[2])
    root = Parser(language).parse(source).root_node
    return _JavaScriptReader(file, source, root).read_module(with_exports=with_exports)


@cache
def _load_language(suffix: str) -> Language:
    if suffix == "tsx":
        return Language(tree_sitter_typescript.language_tsx())
    if suffix.endswith("ts"):
        return Language(tree_sitter_typescript.language_typescript())
    return Language(tree_sitter_javascript.language())


@lru_cache
def _compile_call_pattern(name: str) -> re.Pattern[bytes]:
    return re.compile(re.escape(name.encode()) + _CALL_START)


class _JavaScriptReader:
    def __init__(self, file: str, source: bytes, root: Node) -> None:
        self._file = file
        self._source = source
        self._root = root
        self._scopes = JavaScriptScopes(source, root)
        self._module = SourceModule(problem="has a syntax error, and was read in part" if root.has_error else None)
        self._expressions: dict[int, Expression] = {}

    def read_module(self, *, with_exports: bool) -> SourceModule:
        if with_exports:
            for statement in children(self._root):
                if statement.type == "export_statement":
                    self._read_export(statement)
            self._read_common_js_exports()
        for node in self._find_declaring_calls():
            call = self._read(node)
            if isinstance(call, CallExpression):
                self._module.calls.append(call)
        return self._module

    def _find_declaring_calls(self) -> Iterator[Node]:
        """The calls of `mcp`, `prompt` and `context`, also under other names. The evaluator checks whose they are."""
        for name in _DECLARING_FUNCTIONS:
            yield from self._find_calls(name)
        aliases = {alias for pattern in _ALIAS_PATTERNS for alias in pattern.findall(self._source)}
        for alias in sorted(aliases):
            name = alias.decode(errors="replace")
            for call in self._find_calls(name):
                binding = self._scopes.find_at_top_level(name)
                if binding is not None and binding.key in _DECLARING_FUNCTIONS:
                    yield call

    def _find_calls(self, name: str) -> Iterator[Node]:
        """The calls that are written as `name(...)` or `owner.name(...)`."""
        for match in _compile_call_pattern(name).finditer(self._source):
            node = self._scopes.find_name_node(match.start(), name)
            if node is None:
                continue
            callee = node.parent if node.type == "property_identifier" else node
            call = callee.parent if callee else None
            if call is not None and call.type == "call_expression" and call.child_by_field_name("function") == callee:
                yield call

    def _read_export(self, statement: Node) -> None:
        exports = self._module.exports
        source = statement.child_by_field_name("source")
        origin = ImportedModule(text(source)[1:-1], self._file) if source else None
        declaration = statement.child_by_field_name("declaration")
        clauses = [child for child in children(statement) if child.type in ("export_clause", "namespace_export")]
        if any(child.type == "default" for child in statement.children):
            exports["default"] = self._read(declaration or statement.child_by_field_name("value"))
        elif declaration:
            for name, _ in find_declared_names(declaration):
                exports[name] = self._look_up(name, statement)
        elif origin and not clauses:
            self._module.star_imports.append(origin)

        for clause in clauses:
            for specifier in children(clause):
                if clause.type == "export_clause":
                    name = text(required_field(specifier, "name"))
                    alias = text(specifier.child_by_field_name("alias") or specifier)
                    exports[alias] = MemberAccess(origin, name) if origin else self._look_up(name, statement)
                elif origin:
                    exports[text(specifier)] = origin

    def _read_common_js_exports(self) -> None:
        for node in self._scopes.find_possible_targets("exports"):
            target = node
            while target.parent is not None and target.parent.type == "member_expression":
                target = target.parent
            assignment = find_assignment(target)
            exported = _COMMON_JS_EXPORT.fullmatch(text(target)) if assignment else None
            if assignment is None or exported is None:
                continue
            name = exported[1]
            value = self._read(required_field(assignment, "right"))
            self._module.exports[name or "default"] = value
            if name is None and isinstance(value, ObjectLiteral):
                self._module.exports |= {key: member for key, member in value.entries if isinstance(key, str)}

    def _look_up(self, name: str, place: Node) -> Expression:
        binding = self._scopes.find_binding(name, place)
        if binding is None:
            return NOTHING if name == "undefined" else GlobalName(name, self._file)
        value = ImportedModule(binding.specifier, self._file) if binding.specifier else self._read(binding.value)
        if binding.key:
            value = MemberAccess(value, binding.key)
        return ConditionalValue([value, DYNAMIC]) if self._scopes.is_changed(name, binding) else value

    def _read(self, node: Node | None) -> Expression:
        if node is None:
            return DYNAMIC
        if node.id not in self._expressions:
            # A name that is defined through itself finds this, and so ends the recursion.
            self._expressions[node.id] = DYNAMIC
            self._expressions[node.id] = self._convert(node)
        return self._expressions[node.id]

    def _read_field(self, node: Node, name: str) -> Expression:
        return self._read(node.child_by_field_name(name))

    def _read_first_child(self, node: Node) -> Expression:
        inner = children(node)
        return self._read(inner[0]) if inner else DYNAMIC

    def _convert(self, node: Node) -> Expression:
        match node.type:
            case "string" | "template_string" if not node.has_error:
                return Concatenation([self._convert_string_part(part) for part in children(node)])
            case "identifier" | "shorthand_property_identifier":
                return self._look_up(text(node), node)
            case "null" | "undefined" | "false":
                return NOTHING
            case "array":
                return ArrayLiteral([self._read(item) for item in children(node)])
            case "object":
                return ObjectLiteral([self._convert_entry(entry) for entry in children(node)])
            case "spread_element":
                return Spread(self._read(children(node)[-1]))
            case "type_assertion":
                return self._read(children(node)[-1])
            case "member_expression":
                return MemberAccess(self._read_field(node, "object"), text(required_field(node, "property")))
            case "call_expression" | "new_expression":
                return self._convert_call(node)
            case "ternary_expression":
                return ConditionalValue([self._read_field(node, "consequence"), self._read_field(node, "alternative")])
            case "binary_expression":
                return self._convert_binary(node)
        if node.type in FUNCTION_TYPES:
            return FunctionLiteral(self._read_result(required_field(node, "body")))
        return self._read_first_child(node) if node.type in _WRAPPER_TYPES else DYNAMIC

    def _convert_binary(self, node: Node) -> Expression:
        match text(required_field(node, "operator")):
            case "&&":
                return ConditionalValue([NOTHING, self._read_field(node, "right")])
            case "||" | "??":
                return ConditionalValue([self._read_field(node, "left"), self._read_field(node, "right")])
            case "+":
                return Concatenation([self._read_field(node, "left"), self._read_field(node, "right")])
        return DYNAMIC

    def _convert_string_part(self, node: Node) -> Expression:
        if node.type == "string_fragment":
            return text(node)
        if node.type == "template_substitution":
            return self._read_first_child(node)
        # What is left is an escape sequence, and JSON5 has the same ones as JavaScript.
        try:
            return str(pyjson5.decode(f'"{text(node)}"'))
        except pyjson5.Json5Exception:
            return DYNAMIC

    def _convert_entry(self, entry: Node) -> tuple[Expression, Expression]:
        key = entry.child_by_field_name("key") or entry.child_by_field_name("name") or entry
        value = self._read(entry.child_by_field_name("value") or entry)
        match key.type:
            case "computed_property_name":
                return self._read_first_child(key), value
            case "property_identifier" | "shorthand_property_identifier" | "number":
                return text(key), value
            case "string":
                return self._read(key), value
        return DYNAMIC, value

    def _convert_call(self, node: Node) -> Expression:
        callee = node.child_by_field_name("function") or required_field(node, "constructor")
        argument_list = node.child_by_field_name("arguments")
        arguments = children(argument_list) if argument_list and argument_list.type == "arguments" else []
        if arguments:
            written = text(callee)
            if written in ("require", "import") and arguments[0].type == "string":
                return ImportedModule(text(arguments[0])[1:-1], self._file)
            if written in ("URL", "Object.freeze") and len(arguments) == 1:
                return self._read(arguments[0])
            if written.endswith(".filter") and text(arguments[0]) == "Boolean":
                return self._read_field(callee, "object")
        function = self._read(callee)
        if is_always_dynamic(function):
            return DYNAMIC
        return CallExpression(
            function,
            [self._read(argument) for argument in arguments],
            file=self._file,
            line=node.start_point.row + 1,
            end=(node.end_point.row + 1, node.end_point.column),
            variable=_find_variable(node),
        )

    def _read_result(self, body: Node) -> Expression:
        """What a function returns, if it has only one way to return."""
        if body.type != "statement_block":
            return self._read(body)
        statements = children(body)
        if not statements or statements[-1].type != "return_statement":
            return DYNAMIC
        if any(earlier.type != "lexical_declaration" and "return" in text(earlier) for earlier in statements[:-1]):
            return DYNAMIC
        return self._read_first_child(statements[-1])


def _find_variable(value: Node) -> str | None:
    """The name of the variable that is declared with this value."""
    declarator = value.parent
    if declarator is None or declarator.type != "variable_declarator":
        return None
    name = required_field(declarator, "name")
    return text(name) if name.type == "identifier" else None
