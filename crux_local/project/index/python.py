"""Reads a Python file into expressions."""

import ast
import re
import warnings
from bisect import bisect_left, bisect_right
from collections import ChainMap
from collections.abc import Iterator
from itertools import accumulate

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
from crux_local.project.index.name_search import NameSearch
from crux_local.surrogates import has_surrogate

_DECLARING_FUNCTIONS = ("mcp_source", "prompt")
_USE_ARGUMENT = re.compile(rb"""use["']?\s*[=:]""")
_MUTATING_METHODS = {"append", "extend", "insert", "remove", "pop", "clear", "update", "add", "discard", "setdefault"}
_NODES_WITH_A_SCOPE = (
    ast.FunctionDef,
    ast.AsyncFunctionDef,
    ast.Lambda,
    ast.ClassDef,
    ast.ListComp,
    ast.SetComp,
    ast.DictComp,
    ast.GeneratorExp,
)
_FILENAME = "<indexed source>"
# Python's warnings about the project's own code, such as about a bad escape, are not ours to print.
warnings.filterwarnings("ignore", module=_FILENAME)

# Each name, with everything that is assigned to it.
_PythonScope = ChainMap[str, list[ast.AST | Expression]]


def may_declare(source: bytes) -> bool:
    """A quick test, by which most files are never parsed."""
    if b"mcp_source" in source:
        return True
    if b"crux_local" in source:
        return b"prompt" in source
    # The project may have a module of its own that passes Crux's `prompt` on.
    return b"prompt(" in source and _USE_ARGUMENT.search(source) is not None


def read(file: str, source: bytes, *, with_exports: bool) -> SourceModule:
    try:
        tree = ast.parse(source, _FILENAME)
    except (SyntaxError, ValueError) as error:
        line = getattr(error, "lineno", None)
        return SourceModule(problem=f"has a syntax error on line {line}" if line else "has a syntax error")
    return _PythonReader(file, source, tree).read_module(with_exports=with_exports)


class _PythonReader:
    """Visits a top-level statement only once it is known to mention a name that matters."""

    def __init__(self, file: str, source: bytes, tree: ast.Module) -> None:
        self._file = file
        self._tree = tree
        self._search = NameSearch(source)
        self._line_ends = list(accumulate(map(len, source.splitlines(keepends=True))))
        self._searched_names: set[str] = set()
        self._visited_statements: set[ast.stmt] = set()

        self._module = SourceModule()
        self._top_scope: _PythonScope = ChainMap()
        self._declaring_names = set(_DECLARING_FUNCTIONS)
        self._calls: list[ast.Call] = []
        self._scope_by_name_node: dict[ast.AST, _PythonScope] = {}
        self._variable_by_value: dict[ast.AST, str] = {}
        # For each name, the places that may change its value other than by assigning to it.
        self._changes: dict[str, list[ast.Name]] = {}
        self._expressions: dict[ast.AST, Expression] = {}

    def read_module(self, *, with_exports: bool) -> SourceModule:
        if with_exports:
            self._visit_statements(self._tree.body)
            self._module.exports = {name: self._look_up(name, self._top_scope) for name in self._top_scope}
        for name in _DECLARING_FUNCTIONS:
            self._visit_statements_with(name)
        # The imports that were just visited may have given those functions other names.
        for name in list(self._declaring_names):
            self._visit_statements_with(name)

        for node in list(self._calls):
            last_name = getattr(node.func, "id", None) or getattr(node.func, "attr", None)
            if last_name in self._declaring_names:
                call = self._read(node)
                if isinstance(call, CallExpression):
                    self._module.calls.append(call)
        return self._module

    def _visit_statements_with(self, name: str) -> None:
        statements = self._tree.body
        if name in self._searched_names or len(self._visited_statements) == len(statements):
            return
        self._searched_names.add(name)
        if not name.isascii():
            # Its bytes depend on the file's encoding, so it cannot be searched for.
            self._visit_statements(statements)
            return
        for line in sorted({bisect_right(self._line_ends, offset) + 1 for offset in self._search.find(name)}):
            first = bisect_left(statements, line, key=lambda statement: statement.end_lineno or 0)
            after_last = bisect_right(statements, line, key=lambda statement: statement.lineno)
            # A decorator is written above the line on which its statement starts.
            self._visit_statements(statements[first : max(after_last, first + 1)])

    def _visit_statements(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            if statement not in self._visited_statements:
                self._visited_statements.add(statement)
                self._visit(statement, self._tree, self._top_scope)

    def _visit(self, node: ast.AST, parent: ast.AST, scope: _PythonScope) -> None:
        """Notes what each scope binds, the scope in which each name is read, and every call."""
        if isinstance(node, ast.Name):
            self._visit_name(node, parent, scope)
            return
        if not node._fields or isinstance(node, ast.Constant):
            return
        for name, value in self._find_bindings(node):
            scope.maps[0].setdefault(name, []).append(value)
        if isinstance(node, ast.Call):
            self._calls.append(node)
        else:
            self._note_changes(node, scope)
        if isinstance(node, _NODES_WITH_A_SCOPE):
            # What a class body binds is not visible in its methods.
            outer = scope.parents if isinstance(parent, ast.ClassDef) else scope
            scope = outer.new_child()
        for child in ast.iter_child_nodes(node):
            self._visit(child, node, scope)

    def _visit_name(self, node: ast.Name, parent: ast.AST, scope: _PythonScope) -> None:
        self._scope_by_name_node[node] = scope
        if not isinstance(node.ctx, ast.Store):
            return
        values = scope.maps[0]
        if not isinstance(parent, ast.Assign | ast.AnnAssign):
            values.setdefault(node.id, []).append(DYNAMIC)
        elif parent.value is not None:
            values.setdefault(node.id, []).append(parent.value)
            self._variable_by_value[parent.value] = node.id

    def _find_bindings(self, node: ast.AST) -> Iterator[tuple[str, ast.AST | Expression]]:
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
                    self._module.star_imports.append(origin)
                    continue
                if alias.name in _DECLARING_FUNCTIONS:
                    self._declaring_names.add(alias.asname or alias.name)
                yield alias.asname or alias.name, MemberAccess(origin, alias.name)

    def _note_changes(self, node: ast.AST, scope: _PythonScope) -> None:
        if isinstance(node, ast.Global | ast.Nonlocal):
            for name in map(ast.Name, node.names):
                self._scope_by_name_node[name] = scope.parents
                self._changes.setdefault(name.id, []).append(name)
        elif isinstance(node, ast.Attribute | ast.Subscript):
            is_mutating_method = isinstance(node, ast.Attribute) and node.attr in _MUTATING_METHODS
            if isinstance(node.ctx, ast.Load) and not is_mutating_method:
                return
            owner = node.value
            while isinstance(owner, ast.Subscript):
                owner = owner.value
            if isinstance(owner, ast.Name):
                self._changes.setdefault(owner.id, []).append(owner)

    def _look_up(self, name: str, scope: _PythonScope) -> Expression:
        self._visit_statements_with(name)
        for place in self._changes.pop(name, ()):
            self._scope_by_name_node[place].get(name, []).append(DYNAMIC)
        if name not in scope:
            return GlobalName(name, self._file)
        values = [self._read(value) if isinstance(value, ast.AST) else value for value in scope[name]]
        # `import a.b` and `import a.c` both bind `a`, to the same module.
        is_one_module = all(isinstance(value, ImportedModule) and value.specifier == name for value in values)
        return values[0] if is_one_module or len(values) == 1 else ConditionalValue(values)

    def _read(self, node: ast.AST) -> Expression:
        if node not in self._expressions:
            # A name that is defined through itself finds this, and so ends the recursion.
            self._expressions[node] = DYNAMIC
            self._expressions[node] = self._convert(node)
        return self._expressions[node]

    def _convert(self, node: ast.AST) -> Expression:
        read = self._read
        match node:
            case ast.Constant(value=str() as text):
                # Half of a surrogate pair can be written in a string, but neither stored nor shown.
                return DYNAMIC if has_surrogate(text) else text
            case ast.Constant(value=None | False):
                return NOTHING
            case ast.Name(id=name):
                return self._look_up(name, self._scope_by_name_node[node])
            case ast.Attribute(value=owner, attr=name) | ast.Subscript(owner, ast.Constant(str() as name)):
                return MemberAccess(read(owner), name)
            case ast.List(elts=items) | ast.Tuple(elts=items) | ast.Set(elts=items):
                return ArrayLiteral([read(item) for item in items])
            case ast.Starred(value=inner):
                return Spread(read(inner))
            case ast.Dict(keys=keys, values=values):
                pairs = zip(keys, map(read, values), strict=True)
                return ObjectLiteral([(read(key), value) if key else (DYNAMIC, Spread(value)) for key, value in pairs])
            case ast.JoinedStr(values=pieces):
                return Concatenation([read(piece) for piece in pieces])
            case ast.FormattedValue(value=inner, conversion=-1, format_spec=None) | ast.Await(value=inner):
                return read(inner)
            case ast.BinOp(left=left, op=ast.Add(), right=right):
                return Concatenation([read(left), read(right)])
            case ast.IfExp(body=if_true, orelse=if_false):
                return ConditionalValue([read(if_true), read(if_false)])
            case ast.BoolOp(op=operator, values=operands):
                results = operands if isinstance(operator, ast.Or) else operands[-1:]
                return ConditionalValue([NOTHING, *map(read, results)])
            case ast.Lambda(body=result):
                return FunctionLiteral(read(result))
            case ast.FunctionDef(body=body) | ast.AsyncFunctionDef(body=body):
                return FunctionLiteral(self._read_result(body))
            case ast.Call():
                return self._convert_call(node)
        return DYNAMIC

    def _read_result(self, body: list[ast.stmt]) -> Expression:
        """What a function returns, if it has only one way to return."""
        *earlier, last = body
        has_no_branches = all(isinstance(statement, ast.Assign | ast.AnnAssign | ast.Expr) for statement in earlier)
        if has_no_branches and isinstance(last, ast.Return) and last.value is not None:
            return self._read(last.value)
        return DYNAMIC

    def _convert_call(self, node: ast.Call) -> Expression:
        callee = self._read(node.func)
        if is_always_dynamic(callee):
            return DYNAMIC
        arguments = [self._read(argument) for argument in node.args]
        # `**` cannot replace a keyword that is written out, so it goes first wherever it stands.
        keywords = ObjectLiteral([(DYNAMIC, Spread(self._read(each.value))) for each in node.keywords if not each.arg])
        keywords.entries += [(each.arg, self._read(each.value)) for each in node.keywords if each.arg]
        if isinstance(callee, GlobalName):
            if callee.name == "dict" and not arguments:
                return keywords
            if callee.name in ("list", "tuple", "set", "frozenset") and len(arguments) == 1:
                return ArrayLiteral([Spread(arguments[0])])
        return CallExpression(
            callee,
            [*arguments, keywords],
            file=self._file,
            line=node.lineno,
            end=(node.end_lineno or 0, node.end_col_offset or 0),
            variable=self._variable_by_value.get(node),
        )
