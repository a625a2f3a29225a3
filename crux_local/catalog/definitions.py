"""A tool's definition, and a listing of definitions, both as a server sends it and as it is stored.

These structs are part of the database format and of exports, so their fields keep their names and their order.
"""

import math
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Final, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from crux_local.catalog.fingerprints import canonical_json, fingerprint, utf16_order
from crux_local.privacy.definitions import mask_schema, mask_text
from crux_local.privacy.digests import keyed_digest
from crux_local.runs.diagnosis import Diagnosis

# A listing is the server's whole list, one consumer's selection from it, or partial. A partial listing, such as the
# tools that a model was shown, proves that its tools exist but is no basis for removal or drift.
Scope = Literal["whole", "selection", "glimpse"]
# Databases and exports have a partial listing's scope under this word.
PARTIAL: Final = "glimpse"
_Fingerprint = Annotated[str, Meta(pattern=r"^sha256:[0-9a-f]{64}\Z")]

# The key for the digest of `_meta` in the lock. It is public, so that every machine computes the same digest.
LOCK_KEY = b"crux.lock"
_BYTES_A_TOKEN = 4


class Definition(Struct, frozen=True, omit_defaults=True):
    """Everything about a tool that a model or a policy sees. Schemas are as sent, valid or not."""

    name: str
    title: str | None = None
    description: str | None = None
    input_schema: Any = None
    output_schema: Any = None
    annotations: Any = None
    meta_digest: str | None = None
    # Set where a credential in a schema was masked: the fingerprints of the input and output schemas as they were sent.
    original_fingerprints: tuple[_Fingerprint | None, _Fingerprint | None] | None = None
    # A keyed digest of the lock's digest of `_meta`, by which a page can tell whether `_meta` matches the lock.
    meta_in_lock: str | None = None

    @classmethod
    def from_json(cls, tool: Mapping[str, Any], key: bytes) -> "Definition":
        """Reads one tool of a `tools/list` result. `key` is the key for the digest that replaces `_meta`."""
        meta = canonical_json(tool["_meta"]) if tool.get("_meta") else None
        return cls(
            name=_as_text(tool.get("name")) or "",
            title=_as_text(tool.get("title")),
            description=_as_text(tool.get("description")),
            input_schema=tool.get("inputSchema"),
            output_schema=tool.get("outputSchema"),
            annotations=tool.get("annotations"),
            meta_digest=keyed_digest(key, meta) if meta else None,
            meta_in_lock=keyed_digest(key, keyed_digest(LOCK_KEY, meta).encode()) if meta else None,
        )

    def fingerprints(self) -> tuple[str | None, str | None]:
        """The fingerprints of the input and output schemas, as a call reports them."""
        if self.original_fingerprints is not None:
            return self.original_fingerprints
        return schema_fingerprint(self.input_schema), schema_fingerprint(self.output_schema)

    def without_credentials(self) -> "Definition":
        """The definition as it may be stored or committed."""
        masked = replace(
            self,
            title=None if self.title is None else mask_text(self.title),
            description=None if self.description is None else mask_text(self.description),
            input_schema=mask_schema(self.input_schema),
            output_schema=mask_schema(self.output_schema),
            annotations=mask_schema(self.annotations),
        )
        if masked.input_schema == self.input_schema and masked.output_schema == self.output_schema:
            return masked
        return replace(masked, original_fingerprints=self.fingerprints())

    def token_cost(self, exposed_name: str) -> int:
        """An estimate of how much of a model's context it takes to offer this tool."""
        parts = [
            exposed_name.encode(errors="replace"),
            (self.description or "").encode(errors="replace"),
            canonical_json(self.input_schema),
        ]
        return sum(math.ceil(len(part) / _BYTES_A_TOKEN) for part in parts)


class ListedTool(Struct, frozen=True, omit_defaults=True):
    definition: Definition
    # The prefix and the remote name, whether or not the tool is exposed.
    exposed_name: str
    # The rule that keeps the tool from the model, in words: `blocked_tools "*_secret*"`, `not in allow`.
    hidden_by: str | None = None
    # Why a selected tool cannot be used.
    problem: Diagnosis | None = None

    @property
    def exposed(self) -> bool:
        return self.hidden_by is None and self.problem is None


class Listing(Struct, frozen=True, omit_defaults=True):
    tools: tuple[ListedTool, ...]
    scope: Scope = "whole"
    # False when paging broke off. Such a listing removes no tool.
    complete: bool = True

    def without_credentials(self) -> "Listing":
        tools = (replace(tool, definition=tool.definition.without_credentials()) for tool in self.tools)
        return replace(self, tools=tuple(tools))


class ListingEntry(Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """A `ListedTool` as it is stored."""

    remote: str
    name: str
    # The id under which the definition is stored.
    definition: str
    # Equal for definitions that differ only in noise.
    digest: str
    token_cost: int
    has_schema: bool
    hidden_by: str | None = None
    problem: Diagnosis | None = None

    @property
    def exposed(self) -> bool:
        return self.hidden_by is None and self.problem is None

    @property
    def has_definition(self) -> bool:
        """False where a sender scrubbed the schema or left it out."""
        return self.has_schema or self.problem is not None


class StoredListing(Struct, frozen=True):
    """A listing without its definitions, which are stored apart. History and availability need no more than this."""

    scope: Scope
    complete: bool
    entries: list[ListingEntry]


def schema_fingerprint(schema: Any) -> str | None:
    return None if schema is None else fingerprint(schema)


def list_fingerprint(tools: Iterable[ListedTool]) -> str:
    """Crux's fingerprint of the exposed tools."""
    exposed = [tool for tool in tools if tool.exposed]
    entries = []
    for tool in sorted(exposed, key=lambda tool: utf16_order(tool.exposed_name)):
        definition = tool.definition
        entry = {
            "remoteName": definition.name,
            "exposedName": tool.exposed_name,
            "description": definition.description or "",
            "annotations": definition.annotations,
            "inputSchemaFingerprint": fingerprint(definition.input_schema),
        }
        if definition.output_schema is not None:
            entry["outputSchemaFingerprint"] = fingerprint(definition.output_schema)
        entries.append(entry)
    return fingerprint(entries)


def _as_text(value: Any) -> str | None:
    """A server can send any JSON where a string belongs."""
    return value if value is None or isinstance(value, str) else canonical_json(value).decode()
