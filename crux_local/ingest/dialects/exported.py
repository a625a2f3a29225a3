"""Spans that `crux export` wrote. Their raw attributes are gone, so each carries what it was found to mean."""

from msgspec import Struct
from msgspec.structs import replace

from crux_local.catalog.evidence import Discovery, Proof
from crux_local.ingest.dialects.reading import Findings, parsed
from crux_local.ingest.wires.common import BadSpan, checked_time
from crux_local.runs.spans import ListingRef, Report, Span, Withheld

MARK = "crux.local.export"


class Exported(Struct, omit_defaults=True):
    """A span with its run; or, with no span, evidence for the Catalog that belongs to no run."""

    span: Span | None = None
    run_id: str | None = None
    withheld: dict[str, Withheld] | None = None
    event_withheld: list[dict[str, Withheld] | None] = []
    # As JSON, by the id under which the span or a discovery refers to each.
    listings: dict[str, str] = {}
    discoveries: list[Discovery] = []
    proofs: list[tuple[Proof, int]] = []


class NoSpan(Exception):
    """The report only carried evidence for the Catalog."""


def read(report: Report, findings: Findings) -> None:
    exported = parsed(report.detail.attributes.pop(MARK), Exported)
    if exported is None:
        raise BadSpan(f"{MARK} is damaged, or from a newer version")

    def stored_again(ref: ListingRef | None) -> ListingRef | None:
        return findings.add_listing(exported.listings.get(ref.id)) if ref else None

    for discovery in exported.discoveries:
        checked_time(discovery.at)
        outcome = replace(discovery.outcome, listing=stored_again(discovery.outcome.listing))
        findings.discoveries.append(replace(discovery, outcome=outcome))
    findings.proofs |= {proof: checked_time(at) for proof, at in exported.proofs}
    if (span := exported.span) is None:
        raise NoSpan
    for moment in (span.start, span.end, *(fact.at for fact in span.facts or ())):
        checked_time(moment or 0)
    for fact in span.facts or ():
        fact.listing = stored_again(fact.listing)
    report.span, report.run_id, report.part = span, exported.run_id, ""
    report.detail.withheld = exported.withheld
    for event, withheld in zip(report.detail.events or (), exported.event_withheld, strict=False):
        event.withheld = withheld
