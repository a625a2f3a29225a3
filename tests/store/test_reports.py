"""A report comes out of the store as it went in."""

from crux_local.runs.spans import Span, SpanDetail
from crux_local.store import reports


def test_every_field_of_a_report_has_a_place_in_its_row():
    span_columns = {"trace_id", "span_id", "parent_id", "name", "start", "end", "status", "key", "part"}
    fields = set(Span.__struct_fields__)
    assert fields == span_columns | set(reports._StoredMeaning.__struct_fields__)
    assert set(SpanDetail.__struct_fields__) == {"origin", "attributes"} | set(reports._StoredDetail.__struct_fields__)
