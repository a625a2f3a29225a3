"""Reads TypeScript and JavaScript."""

import re
from collections.abc import Iterator
from functools import cache

import pyjson5
import tree_sitter_javascript
import tree_sitter_typescript
from tree_sitter import Language, Node, Parser, Query, QueryCursor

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
    is_unknown,
)
from crux_local.project.index.javascript_scopes import (
    FUNCTIONS,
    JavaScriptScopes,
    NameBinding,
    declared,
    field,
    parts,
    text,
)

_FACTORIES = ("mcp", "prompt", "context")
_CALLS = [re.compile(name.encode() + rb"\s*(?:<|\(\s*[{/])") for name in _FACTORIES]
_WRAPPERS = {
    "parenthesized_expression", "as_expression", "satisfies_expression", "non_null_expression",
    "await_expression",
}  # fmt: skip
_MUTATORS = {"push", "unshift", "splice", "pop", "shift"}
_QUERY = """
(call_expression function: [(identifier) (member_expression)] @callee)
(assignment_expression left: (_) @assigned)
(augmented_assignment_expression left: (_) @assigned)
"""


def may_declare(source: bytes) -> bool:
    return b"@use-crux/" in source or any(call.search(source) for call in _CALLS)


@cache
def _grammar(suffix: str) -> tuple[Language, Query]:
    if suffix == "tsx":
        language = Language(tree_sitter_typescript.language_tsx())
    elif suffix.endswith("ts"):
        language = Language(tree_sitter_typescript.language_typescript())
    else:
        language = Language(tree_sitter_javascript.language())
    return language, Query(language, _QUERY)


def read(file: str, source: bytes, *, exports: bool) -> SourceModule:
    language, query = _grammar(file.rpartition(".")[2])
    root = Parser(language).parse(source).root_node
    found = QueryCursor(query).captures(root)
    return _JavaScriptReader(file, root).module(found.get("callee", []), found.get("assigned", []), exports)


class _JavaScriptReader:
    def __init__(self, file: str, root: Node) -> None:
        self._file, self._root = file, root
        self._scopes = JavaScriptScopes(root)
        self._changed: set[NameBinding | None] = set()
        self._lowered: dict[int, Expression] = {}

    def module(self, callees: list[Node], assigned: list[Node], exports: bool) -> SourceModule:
        module = SourceModule(problem="has a syntax error, and was read in part" if self._root.has_error else None)
        names = {*_FACTORIES}
        names |= {name for name, binding in self._scopes.of(self._root).items() if binding.key in _FACTORIES}
        last_names = [(callee, text(callee.child_by_field_name("property") or callee)) for callee in callees]
        for target in assigned + [callee for callee, name in last_names if name in _MUTATORS]:
            while owner := target.child_by_field_name("object"):
                target = owner
            self._changed.add(self._scopes.binding(target))

        if exports:
            for statement in parts(self._root):
                if statement.type == "export_statement":
                    self._export(statement, module)
            for target in assigned:
                self._common_js_export(target, module)
        for callee, name in last_names:
            if name in names and isinstance(call := self._lower(callee.parent), CallExpression):
                module.calls.append(call)
        return module

    def _export(self, statement: Node, module: SourceModule) -> None:
        source = statement.child_by_field_name("source")
        origin = source and ImportedModule(text(source)[1:-1], self._file)
        declaration = statement.child_by_field_name("declaration")
        if any(child.type == "default" for child in statement.children):
            module.exports["default"] = self._lower(declaration or statement.child_by_field_name("value"))
        elif declaration:
            module.exports |= {name: self._name(name, statement) for name, _ in declared(declaration)}
        elif origin and not any(part.type in ("export_clause", "namespace_export") for part in parts(statement)):
            module.stars.append(origin)
        for part in parts(statement):
            if part.type == "namespace_export" and origin and parts(part):
                module.exports[text(parts(part)[0])] = origin
            for specifier in parts(part) if part.type == "export_clause" else ():
                name = text(field(specifier, "name"))
                alias = text(specifier.child_by_field_name("alias") or specifier)
                module.exports[alias] = MemberAccess(origin, name) if origin else self._name(name, statement)

    def _common_js_export(self, target: Node, module: SourceModule) -> None:
        exported = re.fullmatch(r"module\.exports|(?:module\.)?exports\.([\w$]+)", text(target))
        if not exported or not target.parent:
            return
        value = module.exports[exported[1] or "default"] = self._lower(field(target.parent, "right"))
        if not exported[1] and isinstance(value, ObjectLiteral):
            module.exports |= {key: each for key, each in value.entries if isinstance(key, str)}

    def _name(self, name: str, place: Node) -> Expression:
        binding = self._scopes.binding(place, name)
        if binding is None:
            return NOTHING if name == "undefined" else GlobalName(name, self._file)
        value = ImportedModule(binding.specifier, self._file) if binding.specifier else self._lower(binding.value)
        if binding.key:
            value = MemberAccess(value, binding.key)
        return ConditionalValue([value, DYNAMIC]) if binding in self._changed else value

    def _lower(self, node: Node | None) -> Expression:
        if node is None:
            return DYNAMIC
        if node.id not in self._lowered:
            self._lowered[node.id] = DYNAMIC  # for a name that is defined through itself
            self._lowered[node.id] = self._expression(node)
        return self._lowered[node.id]

    def _expression(self, node: Node) -> Expression:
        def lower(name: str) -> Expression:
            return self._lower(node.child_by_field_name(name))

        match node.type:
            case "string" | "template_string":
                return DYNAMIC if node.has_error else Concatenation([self._piece(each) for each in parts(node)])
            case "identifier" | "shorthand_property_identifier":
                return self._name(text(node), node)
            case "null" | "undefined" | "false":
                return NOTHING
            case "array":
                return ArrayLiteral([self._lower(each) for each in parts(node)])
            case "object":
                return ObjectLiteral(list(self._entries(node)))
            case "spread_element" | "type_assertion":
                inner = self._lower(parts(node)[-1])
                return Spread(inner) if node.type == "spread_element" else inner
            case "member_expression":
                return MemberAccess(lower("object"), text(field(node, "property")))
            case "call_expression" | "new_expression":
                return self._call(node)
            case "ternary_expression":
                return ConditionalValue([lower("consequence"), lower("alternative")])
            case "binary_expression":
                operator = text(field(node, "operator"))
                if operator in ("&&", "||", "??"):
                    return ConditionalValue([NOTHING if operator == "&&" else lower("left"), lower("right")])
                return Concatenation([lower("left"), lower("right")]) if operator == "+" else DYNAMIC
        if node.type in FUNCTIONS:
            return FunctionLiteral(self._result(field(node, "body")))
        return self._lower(parts(node)[0]) if node.type in _WRAPPERS and parts(node) else DYNAMIC

    def _piece(self, node: Node) -> Expression:
        if node.type == "string_fragment":
            return text(node)
        if node.type == "template_substitution":
            return self._lower(next(iter(parts(node)), None))
        try:
            return str(pyjson5.decode(f'"{text(node)}"'))
        except pyjson5.Json5Exception:
            return DYNAMIC

    def _entries(self, node: Node) -> Iterator[tuple[Expression, Expression]]:
        for entry in parts(node):
            key = entry.child_by_field_name("key") or entry.child_by_field_name("name") or entry
            value = self._lower(entry.child_by_field_name("value") or entry)
            if key.type == "computed_property_name":
                yield self._lower(next(iter(parts(key)), None)), value
            elif key.type in ("property_identifier", "shorthand_property_identifier", "number"):
                yield text(key), value
            else:
                yield self._lower(key) if key.type == "string" else DYNAMIC, value

    def _call(self, node: Node) -> Expression:
        callee = node.child_by_field_name("function") or field(node, "constructor")
        listed = node.child_by_field_name("arguments")
        arguments = parts(listed) if listed and listed.type == "arguments" else []
        if arguments:
            if text(callee) in ("require", "import") and arguments[0].type == "string":
                return ImportedModule(text(arguments[0])[1:-1], self._file)
            if text(callee) in ("URL", "Object.freeze") and len(arguments) == 1:
                return self._lower(arguments[0])
            if text(callee).endswith(".filter") and text(arguments[0]) == "Boolean":
                return self._lower(callee.child_by_field_name("object"))
        if is_unknown(function := self._lower(callee)):  # most calls, and their arguments need no reading
            return DYNAMIC
        holder = node.parent
        name = field(holder, "name") if holder and holder.type == "variable_declarator" else node
        variable = text(name) if name.type == "identifier" else None
        lowered = [self._lower(each) for each in arguments]
        return CallExpression(function, lowered, self._file, node.start_point.row + 1, variable)

    def _result(self, body: Node) -> Expression:
        """What a function returns, if it has one way to return."""
        if body.type != "statement_block":
            return self._lower(body)
        statements = parts(body)
        if not statements or statements[-1].type != "return_statement":
            return DYNAMIC
        if any(each.type != "lexical_declaration" and "return" in text(each) for each in statements[:-1]):
            return DYNAMIC
        return self._lower(next(iter(parts(statements[-1])), None))
