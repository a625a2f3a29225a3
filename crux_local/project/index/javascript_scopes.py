"""Which declaration a name in TypeScript or JavaScript refers to."""

from collections.abc import Iterator
from dataclasses import dataclass

from tree_sitter import Node

FUNCTIONS = frozenset({
    "arrow_function", "function_expression", "function_declaration", "method_definition",
    "generator_function", "generator_function_declaration",
})  # fmt: skip
_BLOCKS = frozenset({"program", "statement_block", "for_statement", "switch_case", "switch_default"})
# The fields in which other scopes bind names whose values are unknown.
_PARAMETERS = dict.fromkeys(FUNCTIONS, ("parameters", "parameter")) | {
    "catch_clause": ("parameter",),
    "for_in_statement": ("left",),
}


def text(node: Node) -> str:
    return (node.text or b"").decode(errors="replace")


def parts(node: Node) -> list[Node]:
    return [child for child in node.named_children if child.type != "comment"]


def field(node: Node, name: str) -> Node:
    """A field that the grammar requires. After a syntax error it may be missing, and the node stands in."""
    return node.child_by_field_name(name) or node


@dataclass(eq=False, slots=True)
class NameBinding:
    """A value or an imported module, or with `key` one member of it. With neither, it is dynamic."""

    value: Node | None = None
    specifier: str | None = None
    key: str | None = None


class JavaScriptScopes:
    def __init__(self, root: Node) -> None:
        self._root = root
        self._tables: dict[int, dict[str, NameBinding]] = {}

    def binding(self, place: Node, name: str | None = None) -> NameBinding | None:
        """For a name as seen from a place; by default, the name that is written there."""
        name = name or text(place)
        # Downwards, since tree-sitter finds each parent by descending from the root again.
        found = None
        scope: Node | None = self._root
        while scope is not None and scope.id != place.id:
            if scope.type in _BLOCKS or scope.type in _PARAMETERS or scope is self._root:
                found = self.of(scope).get(name, found)
            scope = scope.child_with_descendant(place)
        return found

    def of(self, scope: Node) -> dict[str, NameBinding]:
        if scope.id not in self._tables:
            if scope.type in _PARAMETERS:
                patterns = filter(None, map(scope.child_by_field_name, _PARAMETERS[scope.type]))
                table = {name: NameBinding() for pattern in patterns for name in _bound(pattern)}
            else:
                table = dict(each for statement in parts(scope) for each in declared(statement))
            self._tables[scope.id] = table
        return self._tables[scope.id]


def declared(statement: Node) -> Iterator[tuple[str, NameBinding]]:
    match statement.type:
        case "export_statement" | "ERROR":
            for part in parts(statement):
                yield from declared(part)
        case "lexical_declaration" | "variable_declaration":
            for declarator in parts(statement):
                yield from _variables(field(declarator, "name"), declarator.child_by_field_name("value"))
        case "function_declaration" | "class_declaration" | "enum_declaration":
            yield text(field(statement, "name")), NameBinding(statement)
        case "import_statement":
            yield from _imports(statement)


def _variables(pattern: Node, value: Node | None) -> Iterator[tuple[str, NameBinding]]:
    if pattern.type == "identifier":
        yield text(pattern), NameBinding(value)
        return
    for part in parts(pattern):
        target = field(part, "value")
        if part.type == "shorthand_property_identifier_pattern" or (
            part.type == "pair_pattern" and target.type == "identifier"
        ):
            yield text(target), NameBinding(value, key=text(field(part, "key")))
        else:
            yield from ((name, NameBinding()) for name in _bound(part))


def _bound(pattern: Node) -> Iterator[str]:
    if pattern.type in ("identifier", "shorthand_property_identifier_pattern"):
        yield text(pattern)
    elif inner := pattern.child_by_field_name("pattern") or pattern.child_by_field_name("left"):
        yield from _bound(inner)
    else:
        for part in parts(pattern):
            yield from _bound(part)


def _imports(statement: Node) -> Iterator[tuple[str, NameBinding]]:
    for clause in parts(statement):
        source = statement.child_by_field_name("source") or field(clause, "source")
        specifier = text(source)[1:-1]
        for part in parts(clause):
            if part.type == "identifier":
                key = "default" if clause.type == "import_clause" else None
                yield text(part), NameBinding(specifier=specifier, key=key)
            elif part.type == "namespace_import":
                yield from ((text(name), NameBinding(specifier=specifier)) for name in parts(part))
            elif part.type == "named_imports":
                for each in parts(part):
                    name = field(each, "name")
                    alias = each.child_by_field_name("alias") or name
                    yield text(alias), NameBinding(specifier=specifier, key=text(name))
