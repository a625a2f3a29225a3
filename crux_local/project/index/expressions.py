"""The few kinds of expression that the index understands, in a form that Python and JavaScript share.

A name that its own file binds is already replaced by its value. Names from other files are left to the evaluator.
"""

from dataclasses import dataclass, field
from enum import Enum
from typing import TypeAlias


class NonLiteral(Enum):
    # The value is known only when the code runs.
    DYNAMIC = "dynamic"
    # The value is `null`, `undefined`, `None` or `false`, or it is a field that is not there.
    NOTHING = "nothing"


DYNAMIC = NonLiteral.DYNAMIC
NOTHING = NonLiteral.NOTHING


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
    # Each entry is a key and its value. The key of a `Spread` is dynamic.
    entries: list[tuple["Expression", "Expression"]]


@dataclass(eq=False, slots=True)
class Concatenation:
    """A template string, or `+` between strings or lists."""

    parts: list["Expression"]


@dataclass(eq=False, slots=True)
class ConditionalValue:
    """One of several values. Which of them is known only when the code runs."""

    options: list["Expression"]


@dataclass(eq=False, slots=True)
class FunctionLiteral:
    # What the function returns, with its parameters taken to be dynamic.
    result: "Expression"


@dataclass(eq=False, slots=True)
class CallExpression:
    callee: "Expression"
    # Python's keyword arguments come last, as one `ObjectLiteral`.
    arguments: list["Expression"]
    file: str
    line: int
    # The line and column at which the call ends.
    end: tuple[int, int]
    # The variable that the result is assigned to.
    variable: str | None = None

    @property
    def key(self) -> "CallKey":
        """Identifies the call, even across two readings of its file."""
        return self.file, self.end


CallKey: TypeAlias = tuple[str, tuple[int, int]]

Expression: TypeAlias = (
    str
    | NonLiteral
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


def is_always_dynamic(expression: Expression) -> bool:
    """Whether no import can give the expression a value, as with a parameter or a member of a parameter."""
    while isinstance(expression, MemberAccess):
        expression = expression.owner
    return expression is DYNAMIC


@dataclass
class SourceModule:
    """What was read from one source file."""

    exports: dict[str, Expression] = field(default_factory=dict)
    # The modules whose exports this one exports too, by `export *` or `import *`.
    star_imports: list[ImportedModule] = field(default_factory=list)
    # The calls, at any depth, whose names suggest that they declare something.
    calls: list[CallExpression] = field(default_factory=list)
    # Why the file could not be read whole, as a clause that follows its name.
    problem: str | None = None
