"""Crux's Project Index updates: the only place where its tool schemas travel."""

from datetime import datetime
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from crux_local.catalog.definitions import Definition, ListedTool, Listing, list_fingerprint
from crux_local.catalog.discoveries import INDEX_UPDATE_PREFIX, Discovery, DiscoveryOutcome
from crux_local.ingest.formats import validation
from crux_local.ingest.formats.validation import BadRequest, checked_time, decode_json, refusing
from crux_local.ingest.instrumentations.crux import STAGE_CAUSES
from crux_local.limits import LISTING_TOOLS, UPDATE_VALUES, check_nesting
from crux_local.runs.causes import diagnose
from crux_local.runs.spans import ErrorInfo

_OWNER = "mcp.server:"


class _Message(Struct, rename="camel"):
    pass


class _Owner(_Message):
    definition_id: Annotated[str, Meta(pattern=f"^{_OWNER}.")]


class _Identity(_Message):
    name: str | None = None
    version: str | None = None


class _OwnerFacts(_Message):
    implementation: str | None = None
    protocol_version: str | None = None
    server: _Identity | None = None


class _Names(_Message):
    server_id: str | None = None
    remote_name: str | None = None


class _Facts(_Message):
    mcp: _Names | None = None


class _Untrusted(_Message):
    value: Any = None


class _Discovered(_Message):
    annotations: _Untrusted | None = None


class _Metadata(_Message):
    input_schema: Any = None
    output_schema: Any = None
    facts: _Facts | None = None
    mcp_discovery: _Discovered | None = None


class _Tool(_Message):
    name: str
    metadata: _Metadata
    description: str | None = None

    @property
    def names(self) -> _Names:
        return (self.metadata.facts and self.metadata.facts.mcp) or _Names()


class _Failure(_Message):
    phase: str = "discover"


class Update(_Message):
    operation: Literal["replace", "failure"]
    update_id: str
    owner: _Owner
    observed_at: Annotated[datetime, Meta(tz=True)]
    revision: str | None = None
    owner_facts: _OwnerFacts | None = None
    definitions: list[_Tool] | None = None
    error: _Failure | None = None

    @property
    def safe_id(self) -> str:
        return self.owner.definition_id.removeprefix(_OWNER)

    @property
    def authored_id(self) -> str | None:
        return next((tool.names.server_id for tool in self.definitions or ()), None)


def decode_update(body: bytes) -> Update:
    with refusing("the update"):
        validation.check_json(body, UPDATE_VALUES)
    update = decode_json(body, Update, "a Project Index update")
    if update.operation == "replace" and update.definitions is None:
        raise BadRequest("a replace update needs definitions")
    if len(update.definitions or ()) > LISTING_TOOLS:
        raise BadRequest(f"the update lists more than the limit of {LISTING_TOOLS:,} tools")
    return update


def listing_of(update: Update) -> Listing | None:
    if update.operation == "failure":
        return None
    tools = []
    for tool in update.definitions or ():
        metadata = tool.metadata
        annotations = metadata.mcp_discovery and metadata.mcp_discovery.annotations
        definition = Definition(
            tool.names.remote_name or tool.name, None, tool.description, metadata.input_schema,
            metadata.output_schema, annotations.value if annotations else None,
        )  # fmt: skip
        for part in (definition.input_schema, definition.output_schema, definition.annotations):
            check_nesting(part)
        tools.append(ListedTool(definition, tool.name))
    return Listing(tuple(tools), "selection")


def discovery_of(update: Update, server: str, listing: Listing | None) -> Discovery:
    """The outcome lacks its reference to the listing, which has yet to be stored."""
    if listing is None:
        stage = (update.error or _Failure()).phase
        phase: Literal["connect", "discover"] = (
            "connect" if stage in ("connect", "transport-configuration") else "discover"
        )
        outcome = DiscoveryOutcome(
            "failed", diagnosis=diagnose(phase, ErrorInfo(STAGE_CAUSES.get(stage, "unknown"), {"stage": stage}))
        )
    else:
        facts = update.owner_facts or _OwnerFacts()
        identity = facts.server or _Identity()
        connection = {
            "protocol": facts.protocol_version, "reported_name": identity.name,
            "reported_version": identity.version, "implementation": facts.implementation,
        }  # fmt: skip
        fingerprint = update.revision or list_fingerprint(listing.tools)
        outcome = DiscoveryOutcome("listed", None, fingerprint, connection={k: v for k, v in connection.items() if v})
    # The middle of the id is the connect span's, which ties the update to its run.
    parts = update.update_id.split(":")
    attempt = INDEX_UPDATE_PREFIX + (parts[1] if len(parts) == 3 else update.update_id)
    return Discovery(server, checked_time(round(update.observed_at.timestamp() * 1000) * 10**6), attempt, outcome)


class _Snapshot(_Message):
    schema_version: int = 1


def check_snapshot(body: bytes) -> None:
    """A snapshot holds prompt templates and nothing about MCP, so none of it is kept."""
    decode_json(body, _Snapshot, "a Project Index snapshot")
