"""A tool as a server defines it, and a list of them as one discovery saw it."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Final, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from crux_local.catalog.fingerprints import canonical_json, fingerprint, utf16_order
from crux_local.privacy.definitions import mask_schema, mask_text
from crux_local.privacy.digests import keyed_digest
from crux_local.runs.diagnosis import Diagnosis

# The server's whole list; one consumer's selection from it; or a partial one, such as the tools shown to a
# model, which proves that they exist but is no basis for removal or drift.
Scope = Literal["whole", "selection", "glimpse"]
# Databases and exports have it under this word.
PARTIAL: Final = "glimpse"
_Fingerprint = Annotated[str, Meta(pattern=r"^sha256:[0-9a-f]{64}\Z")]

# It keys the digest of `_meta` in the lock. It is public, so that every machine computes the same one.
LOCK_KEY = b"crux.lock"


class Definition(Struct, frozen=True, omit_defaults=True):
    """Everything about a tool that a model or a policy sees. Schemas are as sent, valid or not."""

    name: str
    title: str | None = None
    description: str | None = None
    input_schema: Any = None
    output_schema: Any = None
    annotations: Any = None
    meta_digest: str | None = None
    # Those of the input and the output schema as the server sent them, where a credential in either was masked.
    original_fingerprints: tuple[_Fingerprint | None, _Fingerprint | None] | None = None
    # A keyed digest of the lock's digest of `_meta`. By it a page can tell whether `_meta` is the one that is locked.
    meta_in_lock: str | None = None

    @classmethod
    def from_wire(cls, tool: Mapping[str, Any], key: bytes) -> "Definition":
        """From one entry of a `tools/list` result. `key` keys the digest that replaces `_meta`."""
        meta = tool.get("_meta")
        return cls(
            name=_text(tool.get("name")) or "",
            title=_text(tool.get("title")),
            description=_text(tool.get("description")),
            input_schema=tool.get("inputSchema"),
            output_schema=tool.get("outputSchema"),
            annotations=tool.get("annotations"),
            meta_digest=keyed_digest(key, canonical_json(meta)) if meta else None,
            meta_in_lock=keyed_digest(key, keyed_digest(LOCK_KEY, canonical_json(meta)).encode()) if meta else None,
        )

    def fingerprints(self) -> tuple[str | None, str | None]:
        """Those of the input and the output schema, as a call reports them."""
        if self.original_fingerprints is not None:
            return self.original_fingerprints
        return schema_fingerprint(self.input_schema), schema_fingerprint(self.output_schema)

    def without_credentials(self) -> "Definition":
        """The definition as it may be stored or committed."""
        masked = replace(
            self,
            title=self.title and mask_text(self.title),
            description=self.description and mask_text(self.description),
            input_schema=mask_schema(self.input_schema),
            output_schema=mask_schema(self.output_schema),
            annotations=mask_schema(self.annotations),
        )
        if masked.input_schema == self.input_schema and masked.output_schema == self.output_schema:
            return masked
        return replace(masked, original_fingerprints=self.fingerprints())

    def token_cost(self, exposed_name: str) -> int:
        """An estimate of the context that offering this tool takes: a token for every four bytes."""
        texts = (exposed_name.encode(errors="replace"), (self.description or "").encode(errors="replace"))
        return sum(-(-len(part) // 4) for part in (*texts, canonical_json(self.input_schema)))


class ListedTool(Struct, frozen=True, omit_defaults=True):
    definition: Definition
    # Prefix and remote name, whether or not the tool is exposed.
    exposed_name: str
    # The rule that keeps it from the model, in words: `blocked_tools "*_secret*"`, `not in allow`.
    hidden_by: str | None = None
    # Why a selected tool cannot be used.
    problem: Diagnosis | None = None

    @property
    def exposed(self) -> bool:
        return self.hidden_by is None and self.problem is None


class Listing(Struct, frozen=True, omit_defaults=True):
    tools: tuple[ListedTool, ...]
    scope: Scope = "whole"
    # False when paging broke off. Such a listing removes nothing.
    complete: bool = True

    def without_credentials(self) -> "Listing":
        tools = (replace(tool, definition=tool.definition.without_credentials()) for tool in self.tools)
        return replace(self, tools=tuple(tools))


def _text(value: Any) -> str | None:
    return value if value is None or isinstance(value, str) else canonical_json(value).decode()


def schema_fingerprint(schema: Any) -> str | None:
    return None if schema is None else fingerprint(schema)


def list_fingerprint(tools: Iterable[ListedTool]) -> str:
    """Crux's fingerprint of the exposed tools."""
    entries = []
    for tool in sorted((each for each in tools if each.exposed), key=lambda t: utf16_order(t.exposed_name)):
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


# A listing without its definitions, which is all that availability needs. Part of the database format.


class ListingEntry(Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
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


class StoredListing(Struct, frozen=True):
    scope: Scope
    complete: bool
    entries: list[ListingEntry]
