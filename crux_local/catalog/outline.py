"""A listing without its definitions, which is all that availability needs. Part of the database format."""

from msgspec import Struct

from crux_local.catalog.definitions import Scope
from crux_local.runs.diagnosis import Diagnosis


class Entry(Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    remote: str
    name: str
    # Where the definition is stored, and a digest that is equal for definitions that differ only in noise.
    definition: str
    digest: str
    token_cost: int
    has_schema: bool
    hidden_by: str | None = None
    problem: Diagnosis | None = None

    @property
    def exposed(self) -> bool:
        return self.hidden_by is None and self.problem is None


class Outline(Struct, frozen=True):
    scope: Scope
    complete: bool
    entries: list[Entry]
