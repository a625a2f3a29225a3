"""The little of either language that the index understands. Names within a file are already resolved."""

from dataclasses import dataclass, field
from enum import Enum
from typing import TypeAlias


class Blank(Enum):
    # Known only when the code runs.
    DYNAMIC = "dynamic"
    # `null`, `undefined`, `None` or `false`; or a field that is not there.
    NOTHING = "nothing"


DYNAMIC, NOTHING = Blank.DYNAMIC, Blank.NOTHING


@dataclass(eq=False, slots=True)
class ImportedModule:
    """A whole module, as the file at `importer` names it."""

    specifier: str
    importer: str


@dataclass(eq=False, slots=True)
class GlobalName:
    """A name that the file does not bind."""

    name: str
    file: str


@dataclass(eq=False, slots=True)
class MemberAccess:
    owner: "Expression"
    name: str


@dataclass(eq=False, slots=True)
class Spread:
    inner: "Expression"


@dataclass(eq=False, slots=True)
class ArrayLiteral:
    items: list["Expression"]


@dataclass(eq=False, slots=True)
class ObjectLiteral:
    # A `Spread` has no key. A key that is computed is any expression.
    entries: list[tuple["Expression", "Expression"]]


@dataclass(eq=False, slots=True)
class Concatenation:
    """A template string, or `+` between strings or lists."""

    parts: list["Expression"]


@dataclass(eq=False, slots=True)
class ConditionalValue:
    options: list["Expression"]


@dataclass(eq=False, slots=True)
class FunctionLiteral:
    # Its parameters are dynamic.
    result: "Expression"


@dataclass(eq=False, slots=True)
class CallExpression:
    callee: "Expression"
    # Python's keyword arguments are a last `ObjectLiteral`.
    arguments: list["Expression"]
    file: str
    line: int
    variable: str | None = None


Expression: TypeAlias = (
    str
    | Blank
    | ImportedModule
    | GlobalName
    | MemberAccess
    | Spread
    | ArrayLiteral
    | ObjectLiteral
    | Concatenation
    | ConditionalValue
    | FunctionLiteral
    | CallExpression
)


def is_unknown(expression: Expression) -> bool:
    """Whether no import can give it a value, as with a parameter or a member of one."""
    while isinstance(expression, MemberAccess):
        expression = expression.owner
    return expression is DYNAMIC


@dataclass
class SourceModule:
    exports: dict[str, Expression] = field(default_factory=dict)
    # Modules whose exports are its own too, as by `export *` or `import *`.
    stars: list[ImportedModule] = field(default_factory=list)
    # Calls, at any depth, that by their name may declare something.
    calls: list[CallExpression] = field(default_factory=list)
    problem: str | None = None
