"""Finds the declaration that a name in TypeScript or JavaScript refers to, and whether its value is ever changed."""

import re
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass

from tree_sitter import Node

from crux_local.project.index.name_search import NameSearch

FUNCTION_TYPES = (
    "arrow_function",
    "function_expression",
    "function_declaration",
    "method_definition",
    "generator_function",
    "generator_function_declaration",
)
_BLOCK_TYPES = {"statement_block", "for_statement", "switch_case", "switch_default"}
# The other kinds of scope, each with the fields in which it binds names whose values are dynamic.
_PARAMETER_FIELDS = {
    **dict.fromkeys(FUNCTION_TYPES, ("parameters", "parameter")),
    "catch_clause": ("parameter",),
    "for_in_statement": ("left",),
}
_ASSIGNMENT_TYPES = ("assignment_expression", "augmented_assignment_expression")
_MUTATING_METHODS = {"push", "unshift", "splice", "pop", "shift"}
# A name that is followed by one of these is not being changed, which saves looking at the tree.
_AFTER_UNCHANGED_NAME = re.compile(rb"\s*[,;:()\]}]")


@dataclass(eq=False, slots=True)
class NameBinding:
    """What a name stands for: a value or an imported module, or with `key` one member of that.

    With neither a value nor a specifier, the name is dynamic.
    """

    value: Node | None = None
    specifier: str | None = None
    key: str | None = None


class JavaScriptScopes:
    """The scopes of one file. Each is worked out only as far as the names that are asked for need."""

    def __init__(self, source: bytes, root: Node) -> None:
        self._source = source
        self._root = root
        self._search = NameSearch(source)
        self._statements = root.named_children
        self._top_level: dict[str, NameBinding | None] = {}
        # What each top-level statement and each inner scope declares, by the id of its node.
        self._bindings_by_statement: dict[int, dict[str, NameBinding]] = {}
        self._bindings_by_scope: dict[int, dict[str, NameBinding]] = {}
        self._changed_by_name: dict[str, set[NameBinding | None]] = {}

    def find_binding(self, name: str, place: Node) -> NameBinding | None:
        """What the name stands for at this place. None if the file does not declare it."""
        found = None
        # This goes down from the root, because tree-sitter finds each parent by descending from the root again.
        scope = self._root.child_with_descendant(place)
        while scope is not None and scope.id != place.id:
            if scope.type in _BLOCK_TYPES or scope.type in _PARAMETER_FIELDS:
                found = self._find_in_scope(scope).get(name, found)
            scope = scope.child_with_descendant(place)
        return found or self.find_at_top_level(name)

    def find_at_top_level(self, name: str) -> NameBinding | None:
        if name not in self._top_level:
            found = None
            for offset in self._search.find(name):
                index = bisect_right(self._statements, offset, key=lambda statement: statement.end_byte)
                if index < len(self._statements):
                    found = self._find_in_statement(self._statements[index]).get(name, found)
            self._top_level[name] = found
        return self._top_level[name]

    def is_changed(self, name: str, binding: NameBinding) -> bool:
        """Whether the variable is assigned to again, or its array or object is changed in place."""
        if name not in self._changed_by_name:
            places = self.find_possible_targets(name)
            self._changed_by_name[name] = {self.find_binding(name, place) for place in places if _is_changed_at(place)}
        return binding in self._changed_by_name[name]

    def find_possible_targets(self, name: str) -> Iterator[Node]:
        """The places where the name, or a member of it, may be assigned to or changed."""
        for start in self._search.find(name):
            if not _AFTER_UNCHANGED_NAME.match(self._source, start + len(name.encode())):
                node = self.find_name_node(start, name)
                if node is not None:
                    yield node

    def find_name_node(self, start: int, name: str) -> Node | None:
        """The node of the name that is written at this offset. None if that is part of a string, comment or word."""
        end = start + len(name.encode())
        node = self._root.descendant_for_byte_range(start, end)
        if node is not None and node.byte_range == (start, end) and node.type.endswith("identifier"):
            return node
        return None

    def _find_in_statement(self, statement: Node) -> dict[str, NameBinding]:
        if statement.id not in self._bindings_by_statement:
            self._bindings_by_statement[statement.id] = dict(find_declared_names(statement))
        return self._bindings_by_statement[statement.id]

    def _find_in_scope(self, scope: Node) -> dict[str, NameBinding]:
        if scope.id in self._bindings_by_scope:
            return self._bindings_by_scope[scope.id]
        bindings = self._bindings_by_scope[scope.id] = {}
        if scope.type in _BLOCK_TYPES:
            for statement in children(scope):
                bindings.update(find_declared_names(statement))
        for field in _PARAMETER_FIELDS.get(scope.type, ()):
            pattern = scope.child_by_field_name(field)
            if pattern is not None:
                bindings.update(_bind_dynamically(pattern))
        return bindings


def text(node: Node) -> str:
    return (node.text or b"").decode(errors="replace")


def children(node: Node) -> list[Node]:
    """The node's children, without punctuation and comments."""
    return [child for child in node.named_children if child.type != "comment"]


def required_field(node: Node, name: str) -> Node:
    """A field that the grammar requires. After a syntax error it may be missing, and then the node stands in."""
    return node.child_by_field_name(name) or node


def find_assignment(target: Node) -> Node | None:
    """The assignment whose left side is this node."""
    parent = target.parent
    if parent is not None and parent.type in _ASSIGNMENT_TYPES and parent.child_by_field_name("left") == target:
        return parent
    return None


def _is_changed_at(name: Node) -> bool:
    """Whether the name is written here as in `name = 1`, `name.a[0] += 1` or `name.a.push(1)`."""
    target = name
    owner = target.parent
    while owner is not None and owner.child_by_field_name("object") == target:
        if owner.type == "member_expression" and text(required_field(owner, "property")) in _MUTATING_METHODS:
            return True
        target = owner
        owner = target.parent
    return find_assignment(target) is not None


def find_declared_names(statement: Node) -> Iterator[tuple[str, NameBinding]]:
    match statement.type:
        case "export_statement" | "ERROR":
            for child in children(statement):
                yield from find_declared_names(child)
        case "lexical_declaration" | "variable_declaration":
            for declarator in children(statement):
                yield from _bind_variables(required_field(declarator, "name"), declarator.child_by_field_name("value"))
        case "function_declaration" | "class_declaration" | "enum_declaration":
            yield text(required_field(statement, "name")), NameBinding(statement)
        case "import_statement":
            yield from _bind_imports(statement)


def _bind_variables(pattern: Node, value: Node | None) -> Iterator[tuple[str, NameBinding]]:
    if pattern.type == "identifier":
        yield text(pattern), NameBinding(value)
        return
    for part in children(pattern):
        target = required_field(part, "value")
        is_renamed_property = part.type == "pair_pattern" and target.type == "identifier"
        if is_renamed_property or part.type == "shorthand_property_identifier_pattern":
            yield text(target), NameBinding(value, key=text(required_field(part, "key")))
        else:
            yield from _bind_dynamically(part)


def _bind_dynamically(pattern: Node) -> Iterator[tuple[str, NameBinding]]:
    if pattern.type in ("identifier", "shorthand_property_identifier_pattern"):
        yield text(pattern), NameBinding()
        return
    # A type or a default value binds nothing.
    inner = pattern.child_by_field_name("pattern") or pattern.child_by_field_name("left")
    for part in [inner] if inner else children(pattern):
        yield from _bind_dynamically(part)


def _bind_imports(statement: Node) -> Iterator[tuple[str, NameBinding]]:
    for clause in children(statement):
        source = statement.child_by_field_name("source") or required_field(clause, "source")
        specifier = text(source)[1:-1]
        for part in children(clause):
            if part.type == "identifier":
                key = "default" if clause.type == "import_clause" else None
                yield text(part), NameBinding(specifier=specifier, key=key)
            elif part.type == "namespace_import":
                for name in children(part):
                    yield text(name), NameBinding(specifier=specifier)
            elif part.type == "named_imports":
                for imported in children(part):
                    name = required_field(imported, "name")
                    alias = imported.child_by_field_name("alias") or name
                    yield text(alias), NameBinding(specifier=specifier, key=text(name))
