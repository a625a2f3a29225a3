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
class Imported:
    """A whole module, as the file at `importer` names it."""

    specifier: str
    importer: str


@dataclass(eq=False, slots=True)
class Global:
    """A name that the file does not bind."""

    name: str
    file: str


@dataclass(eq=False, slots=True)
class Member:
    owner: "Expression"
    name: str


@dataclass(eq=False, slots=True)
class Spread:
    inner: "Expression"


@dataclass(eq=False, slots=True)
class Items:
    items: list["Expression"]


@dataclass(eq=False, slots=True)
class Record:
    # A `Spread` has no key. A key that is computed is any expression.
    entries: list[tuple["Expression", "Expression"]]


@dataclass(eq=False, slots=True)
class Joined:
    """A template string, or `+` between strings or lists."""

    parts: list["Expression"]


@dataclass(eq=False, slots=True)
class Choice:
    options: list["Expression"]


@dataclass(eq=False, slots=True)
class Function:
    # Its parameters are dynamic.
    result: "Expression"


@dataclass(eq=False, slots=True)
class Call:
    callee: "Expression"
    # Python's keyword arguments are a last `Record`.
    arguments: list["Expression"]
    file: str
    line: int
    variable: str | None = None


Expression: TypeAlias = (
    str | Blank | Imported | Global | Member | Spread | Items | Record | Joined | Choice | Function | Call
)


def is_unknown(expression: Expression) -> bool:
    """Whether no import can give it a value, as with a parameter or a member of one."""
    while isinstance(expression, Member):
        expression = expression.owner
    return expression is DYNAMIC


@dataclass
class Module:
    exports: dict[str, Expression] = field(default_factory=dict)
    # Modules whose exports are its own too, as by `export *` or `import *`.
    stars: list[Imported] = field(default_factory=list)
    # Calls, at any depth, that by their name may declare something.
    calls: list[Call] = field(default_factory=list)
    problem: str | None = None
