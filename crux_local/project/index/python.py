"""Reads Python."""

import ast
import warnings
from collections import ChainMap
from collections.abc import Iterator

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

_FACTORIES = ("mcp_source", "prompt")
_MUTATORS = {"append", "extend", "insert", "remove", "pop", "clear", "update", "add", "discard", "setdefault"}
_SCOPES = (
    ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef, ast.ListComp, ast.SetComp, ast.DictComp,
    ast.GeneratorExp,
)  # fmt: skip
_FILENAME = "<indexed source>"
# Remarks on the project's own code, such as on a bad escape, are not ours to print.
warnings.filterwarnings("ignore", module=_FILENAME)

# Each name with everything that is assigned to it.
Scope = ChainMap[str, list[ast.AST | Expression]]


def may_declare(source: bytes) -> bool:
    return b"crux_local" in source or b"mcp_source" in source or (b"prompt(" in source and b"use" in source)


def read(file: str, source: bytes, *, exports: bool) -> SourceModule:
    try:
        tree = ast.parse(source, _FILENAME)
    except (SyntaxError, ValueError) as error:
        line = getattr(error, "lineno", None)
        return SourceModule(problem=f"has a syntax error{f' on line {line}' if line else ''}")
    return _PythonReader(file).module(tree, exports)


class _PythonReader:
    def __init__(self, file: str) -> None:
        self._file = file
        self._module = SourceModule()
        self._factories = set(_FACTORIES)
        self._calls: list[ast.Call] = []
        self._scope_of: dict[ast.AST, Scope] = {}
        self._variable_of: dict[ast.AST, str] = {}
        self._changed: list[ast.Name] = []
        self._lowered: dict[ast.AST, Expression] = {}

    def module(self, tree: ast.Module, exports: bool) -> SourceModule:
        top: Scope = ChainMap()
        self._bind(tree, top)
        for name in self._changed:
            self._scope_of[name].get(name.id, []).append(DYNAMIC)
        if exports:
            self._module.exports = {name: self._value(name, top) for name in top}
        for node in self._calls:
            last_name = getattr(node.func, "id", None) or getattr(node.func, "attr", None)
            if last_name in self._factories and isinstance(call := self._lower(node), CallExpression):
                self._module.calls.append(call)
        return self._module

    def _bind(self, parent: ast.AST, scope: Scope) -> None:
        """Note what each scope binds, which scope each name is read in, and every call."""
        assigned = getattr(parent, "value", None) if isinstance(parent, ast.Assign | ast.AnnAssign) else None
        for node in ast.iter_child_nodes(parent):
            if isinstance(node, ast.Name):
                self._scope_of[node] = scope
                if isinstance(node.ctx, ast.Store) and (assigned or not isinstance(parent, ast.AnnAssign)):
                    scope.maps[0].setdefault(node.id, []).append(assigned or DYNAMIC)
                    self._variable_of[assigned or node] = node.id
            elif node._fields and not isinstance(node, ast.Constant):
                for name, value in self._bindings(node):
                    scope.maps[0].setdefault(name, []).append(value)
                self._note(node, scope)
                # What a class body binds is not visible in its methods.
                outer = scope.parents if isinstance(parent, ast.ClassDef) else scope
                self._bind(node, outer.new_child() if isinstance(node, _SCOPES) else scope)

    def _bindings(self, node: ast.AST) -> Iterator[tuple[str, ast.AST | Expression]]:
        if isinstance(node, ast.arg):
            yield node.arg, DYNAMIC
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name, node
        elif isinstance(node, ast.Import):
            for alias in node.names:
                specifier = alias.name if alias.asname else alias.name.partition(".")[0]
                yield alias.asname or specifier, ImportedModule(specifier, self._file)
        elif isinstance(node, ast.ImportFrom):
            origin = ImportedModule("." * node.level + (node.module or ""), self._file)
            for alias in node.names:
                if alias.name == "*":
                    self._module.stars.append(origin)
                    continue
                if alias.name in _FACTORIES:
                    self._factories.add(alias.asname or alias.name)
                yield alias.asname or alias.name, MemberAccess(origin, alias.name)

    def _note(self, node: ast.AST, scope: Scope) -> None:
        if isinstance(node, ast.Call):
            self._calls.append(node)
        elif isinstance(node, ast.Global | ast.Nonlocal):
            for name in map(ast.Name, node.names):
                self._scope_of[name] = scope.parents
                self._changed.append(name)
        elif isinstance(node, ast.Attribute | ast.Subscript) and (
            getattr(node, "attr", None) in _MUTATORS or not isinstance(node.ctx, ast.Load)
        ):
            owner = node.value
            while isinstance(owner, ast.Subscript):
                owner = owner.value
            if isinstance(owner, ast.Name):
                self._changed.append(owner)

    def _value(self, name: str, scope: Scope) -> Expression:
        if name not in scope:
            return GlobalName(name, self._file)
        values = [self._lower(each) if isinstance(each, ast.AST) else each for each in scope[name]]
        # `import a.b` and `import a.c` both bind `a`, to the same module.
        if all(isinstance(each, ImportedModule) and each.specifier == name for each in values):
            return values[0]
        return values[0] if len(values) == 1 else ConditionalValue(values)

    def _lower(self, node: ast.AST) -> Expression:
        if node not in self._lowered:
            self._lowered[node] = DYNAMIC  # for a name that is defined through itself
            self._lowered[node] = self._expression(node)
        return self._lowered[node]

    def _expression(self, node: ast.AST) -> Expression:
        lower = self._lower
        match node:
            case ast.Constant(value=str() as text):
                return text
            case ast.Constant(value=None | False):
                return NOTHING
            case ast.Name(id=name):
                return self._value(name, self._scope_of[node])
            case ast.Attribute(value=owner, attr=name) | ast.Subscript(owner, ast.Constant(str() as name)):
                return MemberAccess(lower(owner), name)
            case ast.List(elts=items) | ast.Tuple(elts=items) | ast.Set(elts=items):
                return ArrayLiteral([lower(each) for each in items])
            case ast.Starred(value=inner):
                return Spread(lower(inner))
            case ast.Dict(keys=keys, values=values):
                pairs = zip(keys, map(lower, values), strict=True)
                return ObjectLiteral([(lower(key), each) if key else (DYNAMIC, Spread(each)) for key, each in pairs])
            case ast.JoinedStr(values=pieces):
                return Concatenation([lower(each) for each in pieces])
            case ast.FormattedValue(value=inner, conversion=-1, format_spec=None) | ast.Await(value=inner):
                return lower(inner)
            case ast.BinOp(left=left, op=ast.Add(), right=right):
                return Concatenation([lower(left), lower(right)])
            case ast.IfExp(body=one, orelse=other):
                return ConditionalValue([lower(one), lower(other)])
            case ast.BoolOp(op=operator, values=options):
                considered = options if isinstance(operator, ast.Or) else options[-1:]
                return ConditionalValue([NOTHING, *map(lower, considered)])
            case ast.Lambda(body=result):
                return FunctionLiteral(lower(result))
            case ast.FunctionDef(body=body) | ast.AsyncFunctionDef(body=body):
                plain = all(isinstance(each, ast.Assign | ast.AnnAssign | ast.Expr) for each in body[:-1])
                returned = body[-1].value if plain and isinstance(body[-1], ast.Return) else None
                return FunctionLiteral(lower(returned) if returned else DYNAMIC)
            case ast.Call():
                return self._call(node)
        return DYNAMIC

    def _call(self, node: ast.Call) -> Expression:
        if is_unknown(callee := self._lower(node.func)):
            return DYNAMIC
        arguments = [self._lower(each) for each in node.args]
        named = [(each.arg, self._lower(each.value)) for each in node.keywords]
        named.sort(key=lambda each: each[0] is not None)  # `**` cannot replace a keyword
        keywords = ObjectLiteral([(key, value) if key else (DYNAMIC, Spread(value)) for key, value in named])
        if isinstance(callee, GlobalName):
            if callee.name == "dict" and not arguments:
                return keywords
            if callee.name in ("list", "tuple", "set", "frozenset") and len(arguments) == 1:
                return ArrayLiteral([Spread(arguments[0])])
        return CallExpression(callee, [*arguments, keywords], self._file, node.lineno, self._variable_of.get(node))
