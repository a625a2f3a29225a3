"""Spans that `crux export` wrote. Their raw attributes are gone, so each carries what it was found to mean.

A file can be edited, so what it says is checked here and then redacted like anything else.
"""

import re
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from crux_local.catalog.discoveries import CalledTool, Discovery, DiscoveryOutcome
from crux_local.ingest.catalog_updates import CatalogUpdates
from crux_local.ingest.formats.validation import BadSpan, checked_time
from crux_local.limits import JSON_VALUES, has_too_many_values
from crux_local.privacy.names import safe_key
from crux_local.privacy.shapes import checked_shape, names_shape
from crux_local.privacy.withheld import REASONS, WithheldValue
from crux_local.runs.spans import DETAIL_TYPES, ListingRef, Report, Span, SpanDetail

EXPORT_ATTRIBUTE = "crux.local.export"
_DAMAGED = f"{EXPORT_ATTRIBUTE} is damaged, or from a newer version"
_is_detail_name = re.compile(r"[a-z_]{1,32}").fullmatch
_are_digests = re.compile(r"[0-9a-f]{12}(?: [0-9a-f]{12}){0,31}").fullmatch


class ExportedHistory(Struct, omit_defaults=True):
    """What the Catalog knows of a server beyond what the exported runs say."""

    server: Annotated[str, Meta(min_length=1)]
    # Each outcome, with the time and the id of each discovery that had it.
    discoveries: list[tuple[DiscoveryOutcome, list[tuple[int, str]]]] = []
    # Each tool, with the time of its last call. Released exports have these under `proofs`.
    called_tools: list[tuple[CalledTool, int]] = msgspec.field(default_factory=list, name="proofs")


class ExportedSpan(Struct, omit_defaults=True, gc=False):
    """The JSON in `EXPORT_ATTRIBUTE`. A span with no reports is there only to carry listings or history."""

    run_id: str = ""
    reports: list[Span] = []
    withheld: dict[str, WithheldValue] | None = None
    event_withheld: list[dict[str, WithheldValue] | None] = []
    # Only the first span under each resource has this.
    resource_withheld: dict[str, WithheldValue] | None = None
    # The JSON of listings, by id. Each is on the first span of a request that needs it.
    listings: dict[str, str] = {}
    history: ExportedHistory | None = None
    link_withheld: list[dict[str, WithheldValue] | None] = []


_parse_exported_span = msgspec.json.Decoder(ExportedSpan).decode


def read(report: Report, catalog: CatalogUpdates) -> list[Report]:
    """Returns the reports that the span stands for."""
    try:
        json = report.detail.attributes.pop(EXPORT_ATTRIBUTE)
        _check_json_values(json)
        return _reports(_parse_exported_span(json), report.detail, catalog)
    except (ValueError, TypeError, RecursionError):
        raise BadSpan(_DAMAGED) from None


def _reports(exported: ExportedSpan, detail: SpanDetail, catalog: CatalogUpdates) -> list[Report]:
    for listing_id, json in exported.listings.items():
        _check_json_values(json)
        catalog.exported_listings[listing_id] = catalog.add_listing(json)
    if exported.history:
        _read_history(exported.history, catalog)
    _restore_withheld(exported, detail)
    reports = []
    for span in exported.reports:
        if not exported.run_id or not span.key:
            raise BadSpan(_DAMAGED)
        _check_span(span, catalog)
        reports.append(Report(span, detail, exported.run_id, has_text_ids=True))
        # The export merged the attributes and events of all the span's reports, so the first report gets them all.
        detail = SpanDetail(detail.origin, {})
    return reports


def _check_json_values(json: object) -> None:
    if isinstance(json, str | bytes) and has_too_many_values(json):
        raise BadSpan(f"{EXPORT_ATTRIBUTE} has more than the limit of {JSON_VALUES:,} JSON values")


def _read_history(history: ExportedHistory, catalog: CatalogUpdates) -> None:
    for given, attempts in history.discoveries:
        listing = _find_listing(given.listing, catalog)
        outcome = replace(given, listing=listing, connection=_checked_details(given.connection))
        catalog.discoveries += [Discovery(history.server, checked_time(at), each, outcome) for at, each in attempts]
    catalog.called_tools |= {
        replace(called, server=history.server): checked_time(at) for called, at in history.called_tools
    }


def _check_span(span: Span, catalog: CatalogUpdates) -> None:
    checked_time(span.start or 0)
    checked_time(span.end or 0)
    for fact in span.facts or ():
        fact.listing = _find_listing(fact.listing, catalog)
        if fact.details:
            fact.details = _checked_details(fact.details)
        if fact.at is not None:
            # A step that is an event began this long before the event.
            took = fact.details.get("took", 0) if fact.details else 0
            checked_time(fact.at)
            checked_time(fact.at - took)


def _find_listing(ref: ListingRef | None, catalog: CatalogUpdates) -> ListingRef | None:
    return catalog.exported_listings.get(ref.id) if ref else None


def _checked_details(details: dict[str, Any]) -> dict[str, Any]:
    return {
        name: msgspec.to_builtins(msgspec.convert(value, DETAIL_TYPES.get(name, str)))
        for name, value in details.items()
        if _is_detail_name(name)
    }


def _restore_withheld(exported: ExportedSpan, detail: SpanDetail) -> None:
    if exported.resource_withheld:
        detail.origin.withheld = _checked_withheld(exported.resource_withheld | (detail.origin.withheld or {}))
    detail.withheld = _checked_withheld(exported.withheld)
    for event, withheld in zip(detail.events or (), exported.event_withheld, strict=False):
        event.withheld = _checked_withheld(withheld)
    for link, withheld in zip(detail.links or (), exported.link_withheld, strict=False):
        link.withheld = _checked_withheld(withheld)


def _checked_withheld(withheld: dict[str, WithheldValue] | None) -> dict[str, WithheldValue] | None:
    if withheld is None:
        return None
    return {safe_key(key): _checked_value(value) for key, value in withheld.items() if value.reason in REASONS}


def _checked_value(withheld: WithheldValue) -> WithheldValue:
    shape = withheld.shape
    if shape and withheld.reason in ("header", "environment"):
        shape = names_shape(shape.strip("{}").split(", "))
    elif shape:
        shape = checked_shape(shape, names_only_fields=False)
    digest = withheld.digest if _are_digests(withheld.digest or "") else None
    return WithheldValue(withheld.reason, shape, digest)
