"""A server's listing as the client saw it, gathered from the pages that the client asked for."""

from dataclasses import dataclass, field
from typing import Any

from crux_local import limits, paths
from crux_local.catalog.definitions import Definition, ListedTool, Listing, list_fingerprint
from crux_local.privacy.escaping import one_line
from crux_local.runs import vocabulary
from crux_local.runs.diagnosis import Diagnosis
from crux_local.runtime.schemas import find_schema_error
from crux_local.runtime.tracing import TracedRun, TracedStep, as_json


@dataclass(frozen=True)
class KnownTool:
    definition: Definition
    # The span attributes that tie a call of this tool to the discovery that listed it.
    attributes: dict[str, Any]
    run_id: str


@dataclass
class OpenListing:
    """A listing whose last page has not come yet."""

    run: TracedRun
    step: TracedStep
    # This is false if the client began in the middle, with a cursor that the tap did not see it get.
    is_from_first_page: bool
    # When the latest page came.
    last_at: int
    next_cursor: Any = None
    page_count: int = 0
    tools: dict[str, ListedTool] = field(default_factory=dict)
    warnings: list[Diagnosis] = field(default_factory=list)

    def add_page(self, tools: list[Any], at: int) -> None:
        """The tap withholds nothing, so an invalid schema is only a warning."""
        self.page_count += 1
        self.last_at = at
        for raw in tools:
            if not isinstance(raw, dict):
                continue
            if limits.is_too_deep(raw):
                schema_error: str | None = f"it is {limits.TooDeep()}"
                raw = {key: value for key, value in raw.items() if isinstance(value, str)}
            else:
                schema_error = find_schema_error(raw)
            definition = Definition.from_json(raw, paths.local_key())
            self.tools.setdefault(definition.name, ListedTool(definition, definition.name))
            if schema_error:
                summary = one_line(f'"{definition.name[:80]}" has an invalid schema: {schema_error}')[:400]
                fix = "Correct the schema in the server. Some clients refuse the whole list for one such tool."
                self.warnings.append(Diagnosis("discover", "invalid_schema", summary, fix))

    def record(self, *, is_complete: bool) -> dict[str, KnownTool]:
        """Puts the listing on the discovery's step, and returns its tools by name."""
        is_complete = is_complete and self.is_from_first_page
        listing = Listing(tuple(self.tools.values()), complete=is_complete)
        fingerprint = list_fingerprint(listing.tools) if is_complete else None
        self.step.set(
            {
                "crux.pageCount": self.page_count,
                "crux.toolListFingerprint": fingerprint,
                "crux.discoveredToolCount": len(self.tools),
                "crux.exposedToolCount": len(self.tools),
                vocabulary.LISTING: as_json(listing.without_credentials()),
            }
        )
        known = {}
        for name, tool in self.tools.items():
            input_fingerprint, output_fingerprint = tool.definition.fingerprints()
            attributes = {
                "crux.discoverSpanId": self.step.id,
                "crux.toolListFingerprint": fingerprint,
                "crux.inputSchemaFingerprint": input_fingerprint,
                "crux.outputSchemaFingerprint": output_fingerprint,
            }
            known[name] = KnownTool(tool.definition, attributes, self.run.id)
        return known
