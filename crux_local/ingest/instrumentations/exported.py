"""Spans that `crux export` wrote. Their raw attributes are gone, so each carries what it was found to mean.

A file can be edited, so what it says is checked here and then redacted like anything else.
"""

import re
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from crux_local.catalog.discoveries import CalledTool, Discovery, DiscoveryOutcome
from crux_local.ingest.formats.validation import BadSpan, checked_time
from crux_local.ingest.instrumentations.reading import Findings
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
    """Evidence for the Catalog that none of the exported runs gives."""

    server: Annotated[str, Meta(min_length=1)]
    # Each outcome with the time and the id of its attempts.
    discoveries: list[tuple[DiscoveryOutcome, list[tuple[int, str]]]] = []
    called_tools: list[tuple[CalledTool, int]] = msgspec.field(default_factory=list, name="proofs")


class ExportedSpan(Struct, omit_defaults=True, gc=False):
    """The reports of one span. With none, the span that carries this is only an envelope."""

    run_id: str = ""
    reports: list[Span] = []
    withheld: dict[str, WithheldValue] | None = None
    event_withheld: list[dict[str, WithheldValue] | None] = []
    # On the first span under each resource.
    resource_withheld: dict[str, WithheldValue] | None = None
    # As JSON, by id, on the first span of a request that needs each.
    listings: dict[str, str] = {}
    history: ExportedHistory | None = None
    link_withheld: list[dict[str, WithheldValue] | None] = []


_decode = msgspec.json.Decoder(ExportedSpan).decode


def read(report: Report, findings: Findings) -> list[Report]:
    try:
        return _read(_decode(_within_limit(report.detail.attributes.pop(EXPORT_ATTRIBUTE))), report.detail, findings)
    except (ValueError, TypeError, RecursionError):
        raise BadSpan(_DAMAGED) from None


def _within_limit(json: str) -> str:
    if isinstance(json, str | bytes) and has_too_many_values(json):
        raise BadSpan(f"{EXPORT_ATTRIBUTE} has more than the limit of {JSON_VALUES:,} JSON values")
    return json


def _read(exported: ExportedSpan, detail: SpanDetail, findings: Findings) -> list[Report]:
    for listing_id, json in exported.listings.items():
        findings.exported_listings[listing_id] = findings.add_listing(_within_limit(json))
    if exported.history:
        _read_history(exported.history, findings)
    for span in exported.reports:
        _check(span, exported.run_id, findings)
    if exported.resource_withheld:
        detail.origin.withheld = _withheld(exported.resource_withheld | (detail.origin.withheld or {}))
    detail.withheld = _withheld(exported.withheld)
    for event, withheld in zip(detail.events or (), exported.event_withheld, strict=False):
        event.withheld = _withheld(withheld)
    for link, withheld in zip(detail.links or (), exported.link_withheld, strict=False):
        link.withheld = _withheld(withheld)
    # The attributes and events of all its reports were merged, so one of them takes the lot.
    return [
        Report(span, SpanDetail(detail.origin, {}) if n else detail, exported.run_id, has_text_ids=True)
        for n, span in enumerate(exported.reports)
    ]


def _listing(ref: ListingRef | None, findings: Findings) -> ListingRef | None:
    return ref and findings.exported_listings.get(ref.id)


def _details(details: dict[str, Any]) -> dict[str, Any]:
    return {
        name: msgspec.to_builtins(msgspec.convert(value, DETAIL_TYPES.get(name, str)))
        for name, value in details.items()
        if _is_detail_name(name)
    }


def _withheld(withheld: dict[str, WithheldValue] | None) -> dict[str, WithheldValue] | None:
    return withheld and {safe_key(key): _checked(each) for key, each in withheld.items() if each.reason in REASONS}


def _checked(withheld: WithheldValue) -> WithheldValue:
    shape = withheld.shape
    if shape and withheld.reason in ("header", "environment"):
        shape = names_shape(shape.strip("{}").split(", "))
    elif shape:
        shape = checked_shape(shape, names_only_fields=False)
    return WithheldValue(withheld.reason, shape, withheld.digest if _are_digests(withheld.digest or "") else None)


def _check(span: Span, run_id: str, findings: Findings) -> None:
    if not run_id or not span.key:
        raise BadSpan(_DAMAGED)
    checked_time(span.start or 0)
    checked_time(span.end or 0)
    for fact in span.facts or ():
        fact.listing = _listing(fact.listing, findings)
        fact.details = fact.details and _details(fact.details)
        if fact.at is not None:
            checked_time(checked_time(fact.at) - (fact.details or {}).get("took", 0))


def _read_history(history: ExportedHistory, findings: Findings) -> None:
    for given, attempts in history.discoveries:
        outcome = replace(given, listing=_listing(given.listing, findings), connection=_details(given.connection))
        findings.discoveries += [Discovery(history.server, checked_time(at), each, outcome) for at, each in attempts]
    findings.called_tools |= {
        replace(called, server=history.server): checked_time(at) for called, at in history.called_tools
    }
