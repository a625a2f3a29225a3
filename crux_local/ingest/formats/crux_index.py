"""Crux's Project Index updates. Each is a discovery, and they are the only place where Crux sends tool schemas."""

from datetime import datetime
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from crux_local.catalog.definitions import Definition, ListedTool, Listing, list_fingerprint
from crux_local.catalog.discoveries import INDEX_UPDATE_PREFIX, Discovery, DiscoveryOutcome
from crux_local.ingest.catalog_updates import check_listing_nesting
from crux_local.ingest.formats.validation import BadRequest, as_bad_request, check_json_size, checked_time, decode_json
from crux_local.ingest.instrumentations.crux import STAGE_CAUSES
from crux_local.limits import LISTING_TOOLS, UPDATE_VALUES
from crux_local.runs.causes import diagnose
from crux_local.runs.diagnosis import Phase
from crux_local.runs.spans import ErrorInfo

_SERVER_PREFIX = "mcp.server:"


class _CruxIndexMessage(Struct, rename="camel"):
    pass


class _CruxIndexOwner(_CruxIndexMessage):
    definition_id: Annotated[str, Meta(pattern=f"^{_SERVER_PREFIX}.")]


class _CruxIndexServerInfo(_CruxIndexMessage):
    name: str | None = None
    version: str | None = None


class _CruxIndexOwnerFacts(_CruxIndexMessage):
    implementation: str | None = None
    protocol_version: str | None = None
    server: _CruxIndexServerInfo | None = None


class _CruxIndexMcpNames(_CruxIndexMessage):
    server_id: str | None = None
    remote_name: str | None = None


class _CruxIndexToolFacts(_CruxIndexMessage):
    mcp: _CruxIndexMcpNames | None = None


class _CruxIndexAnnotations(_CruxIndexMessage):
    value: Any = None


class _CruxIndexMcpDiscovery(_CruxIndexMessage):
    annotations: _CruxIndexAnnotations | None = None


class _CruxIndexMetadata(_CruxIndexMessage):
    input_schema: Any = None
    output_schema: Any = None
    facts: _CruxIndexToolFacts | None = None
    mcp_discovery: _CruxIndexMcpDiscovery | None = None


class _CruxIndexTool(_CruxIndexMessage):
    name: str
    metadata: _CruxIndexMetadata
    description: str | None = None

    @property
    def mcp_names(self) -> _CruxIndexMcpNames:
        facts = self.metadata.facts
        return facts.mcp if facts and facts.mcp else _CruxIndexMcpNames()

    @property
    def annotations(self) -> Any:
        discovery = self.metadata.mcp_discovery
        return discovery.annotations.value if discovery and discovery.annotations else None


class _CruxIndexError(_CruxIndexMessage):
    phase: str = "discover"


class _CruxIndexUpdate(_CruxIndexMessage):
    operation: Literal["replace", "failure"]
    update_id: str
    owner: _CruxIndexOwner
    observed_at: Annotated[datetime, Meta(tz=True)]
    revision: str | None = None
    owner_facts: _CruxIndexOwnerFacts | None = None
    definitions: list[_CruxIndexTool] | None = None
    error: _CruxIndexError | None = None


class _CruxIndexSnapshot(_CruxIndexMessage):
    schema_version: int = 1


class IndexedDiscovery(Struct):
    """What an update says."""

    # Its outcome has no reference to the listing, which has yet to be stored.
    discovery: Discovery
    listing: Listing | None
    # An update with no tools names its server only by a safe id, which is the author's id as Crux respells it.
    is_by_safe_id: bool


def decode_update(body: bytes) -> IndexedDiscovery:
    with as_bad_request("the update"):
        check_json_size(body, UPDATE_VALUES)
        update = decode_json(body, _CruxIndexUpdate, "a Project Index update")
        tools = update.definitions or []
        if update.operation == "replace" and update.definitions is None:
            raise BadRequest("a replace update needs definitions")
        if len(tools) > LISTING_TOOLS:
            raise BadRequest(f"the update lists more than the limit of {LISTING_TOOLS:,} tools")
        listing = _listing(tools) if update.operation == "replace" else None
        milliseconds = round(update.observed_at.timestamp() * 1000)
        at = checked_time(milliseconds * 10**6)

    outcome = _failed_outcome(update) if listing is None else _listed_outcome(update, listing)
    authored_id = tools[0].mcp_names.server_id if tools else None
    server = authored_id or update.owner.definition_id.removeprefix(_SERVER_PREFIX)
    # The middle of the id is that of the connect span, which ties the update to its run.
    id_parts = update.update_id.split(":")
    attempt = INDEX_UPDATE_PREFIX + (id_parts[1] if len(id_parts) == 3 else update.update_id)
    return IndexedDiscovery(Discovery(server, at, attempt, outcome), listing, is_by_safe_id=not authored_id)


def check_snapshot(body: bytes) -> None:
    """A snapshot holds prompt templates and nothing about MCP, so none of it is kept."""
    decode_json(body, _CruxIndexSnapshot, "a Project Index snapshot")


def _listing(tools: list[_CruxIndexTool]) -> Listing:
    listed = []
    for tool in tools:
        definition = Definition(
            name=tool.mcp_names.remote_name or tool.name,
            description=tool.description,
            input_schema=tool.metadata.input_schema,
            output_schema=tool.metadata.output_schema,
            annotations=tool.annotations,
        )
        listed.append(ListedTool(definition, tool.name))
    listing = Listing(tuple(listed), "selection")
    check_listing_nesting(listing)
    return listing


def _listed_outcome(update: _CruxIndexUpdate, listing: Listing) -> DiscoveryOutcome:
    facts = update.owner_facts or _CruxIndexOwnerFacts()
    server_info = facts.server or _CruxIndexServerInfo()
    connection = {
        "protocol": facts.protocol_version,
        "reported_name": server_info.name,
        "reported_version": server_info.version,
        "implementation": facts.implementation,
    }
    return DiscoveryOutcome(
        "listed",
        fingerprint=update.revision or list_fingerprint(listing.tools),
        connection={name: value for name, value in connection.items() if value},
    )


def _failed_outcome(update: _CruxIndexUpdate) -> DiscoveryOutcome:
    stage = (update.error or _CruxIndexError()).phase
    phase: Phase = "connect" if stage in ("connect", "transport-configuration") else "discover"
    error = ErrorInfo(STAGE_CAUSES.get(stage, "unknown"), {"stage": stage})
    return DiscoveryOutcome("failed", diagnosis=diagnose(phase, error))
