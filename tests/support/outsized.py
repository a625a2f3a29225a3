"""Requests that ask for as much memory as their size allows, written as bytes since no library would build them."""

import json
import re
import struct
from itertools import count
from pathlib import Path

from crux_local import limits
from crux_local.limits import MIB
from crux_local.runs.vocabulary import LISTING
from tests.support.spans import iso, nanoseconds

EMOJI = "\N{PILE OF POO}".encode()
_ids = count(1)


def cap_memory():
    """Caps a process that is about to start, so that a fault ends the process and not the machine."""
    import resource  # Windows has no such module.

    resource.setrlimit(resource.RLIMIT_DATA, (1024 * MIB, 1024 * MIB))


def peak_megabytes(site):
    status = Path(f"/proc/{site.process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) * 1024 // 10**6


def varint(number):
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + varint(number >> 7)


def field(number, value):
    return varint(number << 3 | 2) + varint(len(value)) + value


def attribute(key, value):
    return field(1, key) + field(2, value)


def text_attribute(key, text):
    return field(9, attribute(key, field(1, text)))


def span(fields=b"", name=b"work", trace=None):
    number = next(_ids)
    times = b"\x39" + struct.pack("<Q", nanoseconds(0)) + b"\x41" + struct.pack("<Q", nanoseconds(1))
    ids = field(1, (trace or number).to_bytes(16)) + field(2, number.to_bytes(8))
    return field(2, ids + field(5, name) + times + fields)


def request(spans, resource=b"", scope=b""):
    return field(1, field(1, resource) + field(2, field(1, field(1, scope)) + spans))


def json_span(fields=b'"kind":1'):
    number = next(_ids)
    return b'{"traceId":"%032x","spanId":"%016x","name":"work",%s}' % (number, number, fields)


def json_attribute(value, key=b"a"):
    return b'"attributes":[{"key":"%s","value":%s}]' % (key, value)


def json_request(spans, resource=b"{}", scope=b"{}"):
    return b'{"resourceSpans":[{"resource":%s,"scopeSpans":[{"scope":%s,"spans":[%s]}]}]}' % (resource, scope, spans)


def array_span(fields=b'"endTime":2'):
    number = next(_ids)
    return b'{"traceId":"t%d","spanId":"s%d","name":"work","startTime":1,%s}' % (number, number, fields)


def record(fields=b'"name":"work"'):
    number = next(_ids)
    head = {"schemaVersion": 5, "type": "span", "recordId": f"r{number}", "runId": f"run{number}", "spanId": "s"}
    return json.dumps(head | {"startedAt": iso(0)}).encode()[:-1] + b",%s}" % fields


def update(schema):
    head = {"operation": "replace", "updateId": "u", "owner": {"definitionId": "mcp.server:a"}, "observedAt": iso(0)}
    return json.dumps(head).encode()[:-1] + b',"definitions":[{"name":"a","metadata":{"inputSchema":%s}}]}' % schema


def items(item, number):
    return (item + b",") * (number - 1) + item


def fill(part, size):
    return part * (size // len(part))


def fill_items(item, size):
    return items(item, size // (len(item) + 1))


def numbered(pattern, number, separator=b""):
    return separator.join(pattern(b"%x" % n) for n in range(number))


def repeated(make, size, separator=b""):
    """Calls `make` as many times as fit in the size, so that each item has ids of its own."""
    number = max(1, size // (len(make()) + 8))
    return separator.join(make() for _ in range(number))


def wide(size):
    """Text that takes four bytes a character in Python."""
    return b"x" * size + EMOJI


def nested_objects(values):
    """The costliest JSON for its number of values."""
    one = b'{"ab":' * 50 + b"{}" + b"}" * 50
    return b"[%s]" % items(one, values // 51 - 1)


def nested_maps(values):
    one = field(6, b"")
    for _ in range(20):
        one = field(6, field(1, attribute(b"ab", one)))
    return field(5, field(1, one) * (values // 21 - 1))


def fullest_span():
    """The fields of a span that is at every limit at once, except the limit on its size."""
    events = field(11, field(2, b"e")) * limits.SPAN_EVENTS
    links = field(13, field(1, b"t" * 16) + field(2, b"s" * 8)) * limits.SPAN_LINKS
    attributes = numbered(lambda key: text_attribute(b"k" + key, key), limits.SPAN_ATTRIBUTES - 2)
    return events + links + attributes + field(9, attribute(b"maps", nested_maps(limits.SPAN_VALUES - 50_000)))


def with_result(size, result, more=b""):
    """Spans whose result is parsed as Traceloop's."""
    fields = text_attribute(b"traceloop.entity.output", result) + more
    return request(repeated(lambda: span(fields, b"a.tool"), size), scope=b"opentelemetry.instrumentation.mcp")


def with_listing(size, schema):
    def one():
        definition = b'{"name":"t%d","input_schema":{"enum":%s}}' % (next(_ids), schema)
        listing = b'{"tools":[{"exposed_name":"a","definition":%s}]}' % definition
        texts = {b"crux.primitive.name": b"mcp.discover", b"crux.serverId": b"a", LISTING.encode(): listing}
        return span(b"".join(text_attribute(key, text) for key, text in texts.items()))

    return request(repeated(one, size))


def failed_call(number):
    texts = {
        b"mcp.method.name": b"tools/call",
        b"gen_ai.tool.name": b"t%d" % number,
        b"jsonrpc.request.id": b"%d" % number,
    }
    return b"".join(text_attribute(key, text) for key, text in texts.items()) + field(15, b"\x18\x02")


def many_words(number):
    return numbered(lambda n: text_attribute(b"k" + n, b"w%dx%s" % (number, n)), 100)


def one_trace(fields_of, size, most=limits.REQUEST_RUN_SPANS):
    """As many spans as are allowed, with their root last."""
    number = min(size // len(span(fields_of(10**5) + field(4, bytes(8)))), most - 1)
    children = b"".join(span(fields_of(n) + field(4, b"rootroot"), trace=1) for n in range(number))
    return request(children + span(field(2, b"rootroot"), trace=1))


def many(fields, size):
    return request(repeated(lambda: span(fields), size))


def many_json(fields, size):
    return json_request(repeated(lambda: json_span(fields), size, b","))


def many_in_array(fields, size):
    return b"[%s]" % repeated(lambda: array_span(fields), size, b",")


def many_records(fields, size):
    return b'{"records":[%s]}' % repeated(lambda: record(fields), size, b",")


_ALMOST_A_SPAN = limits.SPAN_BYTES - MIB // 3

# By format and name. Each takes the size to fill. Those named "at the limit" repeat a span that is only just kept.
PROTOBUF = {
    "events": lambda size: many(fill(field(11, b""), size), size),
    "links": lambda size: many(fill(field(13, b""), size), size),
    "attributes": lambda size: many(fill(field(9, b""), size), size),
    "attributes of an event": lambda size: many(field(11, fill(field(3, b""), size)), size),
    "attributes of a link": lambda size: many(field(13, fill(field(4, b""), size)), size),
    "array items": lambda size: many(field(9, attribute(b"a", field(5, fill(field(1, b"\x32\0"), size)))), size),
    "map entries": lambda size: many(field(9, attribute(b"a", field(6, fill(field(1, b""), size)))), size),
    "a value given again": lambda size: many(field(9, attribute(b"a", fill(b"\x2a\0\x32\0", size))), size),
    "resource attributes": lambda size: request(span(), fill(field(1, b""), size)),
    "scope name": lambda size: request(span(), scope=wide(size)),
    "resources": lambda size: fill(field(1, b""), size),
    "scopes": lambda size: field(1, fill(field(2, b""), size)),
    "one resource, many scopes": lambda size: field(
        1, field(1, numbered(lambda key: field(1, field(1, key)), 40_000)) + field(2, span()) * 90_000
    ),
    "empty spans": lambda size: request(fill(field(2, b""), size)),
    "one text": lambda size: many(text_attribute(b"input.value", b"x" * size), size),
    "one wide text": lambda size: many(text_attribute(b"input.value", wide(size)), size),
    "one wide name": lambda size: request(span(name=wide(size))),
    "JSON in a result": lambda size: with_result(size, b"[%s]" % fill_items(b"[]", min(size, _ALMOST_A_SPAN))),
    "JSON in a listing": lambda size: with_listing(size, b"[%s]" % fill_items(b"[]", min(size, _ALMOST_A_SPAN))),
    "JSON in an export": lambda size: many(
        text_attribute(b"crux.local.export", b'{"event_withheld":[%s]}' % fill_items(b"{}", min(size, _ALMOST_A_SPAN))),
        size,
    ),
    "at the limit: wide text": lambda size: many(text_attribute(b"input.value", wide(_ALMOST_A_SPAN)), size),
    "at the limit: wide name": lambda size: request(repeated(lambda: span(name=wide(_ALMOST_A_SPAN)), size)),
    "at the limit: wide error": lambda size: many(field(15, field(2, wide(_ALMOST_A_SPAN)) + b"\x18\x02"), size),
    "at the limit: wide JSON": lambda size: with_result(size, b'{"a":"%s"}' % wide(_ALMOST_A_SPAN)),
    "at the limit: JSON in a result": lambda size: with_result(size, nested_objects(limits.JSON_VALUES)),
    "at the limit: JSON in a listing": lambda size: with_listing(size, nested_objects(limits.JSON_VALUES - 100)),
    "at the limit: events": lambda size: many(field(11, b"") * limits.SPAN_EVENTS, size // 8),
    "at the limit: everything": lambda size: with_result(
        size, b'[%s,"%s"]' % (nested_objects(limits.JSON_VALUES - 100), wide(8 * MIB)), fullest_span()
    ),
    "at the limit: resources": lambda size: numbered(
        lambda key: request(span(), field(1, attribute(b"service.name", field(1, key)))), limits.REQUEST_RESOURCES
    ),
    "at the limit: spans": lambda size: request(b"".join(span() for _ in range(min(size // 56, limits.REQUEST_SPANS)))),
    "at the limit: one trace": lambda size: one_trace(lambda n: b"", size),
    "at the limit: one trace of failed calls": lambda size: one_trace(failed_call, size, limits.REQUEST_RUN_SPANS // 2),
    "at the limit: one trace of words": lambda size: one_trace(many_words, size),
    "at the limit: one trace of events": lambda size: one_trace(
        lambda n: field(11, b"") * limits.SPAN_EVENTS, size // 16
    ),
}
JSON = {
    "events": lambda size: many_json(b'"events":[%s]' % fill_items(b"{}", size), size),
    "links": lambda size: many_json(b'"links":[%s]' % fill_items(b"{}", size), size),
    "attributes": lambda size: many_json(b'"attributes":[%s]' % fill_items(b"{}", size), size),
    "attributes of an event": lambda size: many_json(b'"events":[{"attributes":[%s]}]' % fill_items(b"{}", size), size),
    "array items": lambda size: many_json(
        json_attribute(b'{"arrayValue":{"values":[%s]}}' % fill_items(b"{}", size)), size
    ),
    "resource attributes": lambda size: json_request(json_span(), b'{"attributes":[%s]}' % fill_items(b"{}", size)),
    "scope name": lambda size: json_request(json_span(), scope=b'{"name":"%s"}' % wide(size)),
    "resources": lambda size: b'{"resourceSpans":[%s]}' % fill_items(b"{}", size),
    "scopes": lambda size: b'{"resourceSpans":[{"scopeSpans":[%s]}]}' % fill_items(b"{}", size),
    "empty spans": lambda size: json_request(fill_items(b"{}", size)),
    "numbers for spans": lambda size: json_request(fill_items(b"0", size)),
    "one wide text": lambda size: many_json(json_attribute(b'{"stringValue":"%s"}' % wide(size)), size),
    "half emoji": lambda size: many_json(json_attribute(b'{"stringValue":"%s"}' % fill(rb"\ud83d\\", size)), size),
    "at the limit: wide text and half an emoji": lambda size: many_json(
        json_attribute(b'{"stringValue":"\\ud83d%s"}' % wide(_ALMOST_A_SPAN)), size
    ),
    "at the limit: array items": lambda size: many_json(
        json_attribute(b'{"arrayValue":{"values":[%s]}}' % items(b'{"kvlistValue":{}}', 2 * limits.SPAN_VALUES - 100)),
        size,
    ),
}
ARRAY = {
    "events": lambda size: many_in_array(b'"events":[%s]' % fill_items(b'{"name":""}', size), size),
    "array items": lambda size: many_in_array(b'"attributes":{"a":[%s]}' % fill_items(b"[]", size), size),
    "empty spans": lambda size: b"[%s]" % fill_items(b"{}", size),
    "one wide text": lambda size: many_in_array(b'"attributes":{"a":"%s"}' % wide(size), size),
    "at the limit: values": lambda size: many_in_array(
        b'"attributes":{"a":%s}' % nested_objects(limits.SPAN_VALUES - 100), size
    ),
}
RECORDS = {
    "array items": lambda size: many_records(b'"attributes":{"a":[%s]}' % fill_items(b"[]", size), size),
    "definitions": lambda size: many_records(b'"definitionRefs":[%s]' % fill_items(b"{}", size), size),
    "empty records": lambda size: b'{"records":[%s]}' % fill_items(b"{}", size),
    "one wide text": lambda size: many_records(b'"name":"%s"' % wide(size), size),
    "source id": lambda size: b'{"records":[],"sourceHealth":{"sourceId":"%s"}}' % wide(size),
    "at the limit: wide keys": lambda size: (
        b'{"records":[%s]}'
        % numbered(lambda key: record(b'"%s%s":1' % (key, wide(_ALMOST_A_SPAN))), max(1, size // _ALMOST_A_SPAN), b",")
    ),
    "at the limit: records": lambda size: (
        b'{"records":[%s]}' % b",".join(record() for _ in range(limits.REQUEST_RECORDS))
    ),
}
UPDATE = {
    "array items": lambda size: update(b"[%s]" % fill_items(b"[]", size)),
    "one wide text": lambda size: update(b'"%s"' % wide(size)),
    "at the limit: values": lambda size: update(b'{"enum":%s}' % nested_objects(limits.UPDATE_VALUES - 100)),
    "at the limit: wide text": lambda size: update(b'{"description":"%s"}' % wide(_ALMOST_A_SPAN)),
}
SNAPSHOT = {
    "array items": lambda size: b'{"prompts":[%s]}' % fill_items(b"[]", size),
    "one wide text": lambda size: b'{"schemaVersion":"%s"}' % wide(size),
}
# Each format's path, content type and requests.
FORMATS = {
    "protobuf": ("/v1/traces", "application/x-protobuf", PROTOBUF),
    "JSON": ("/v1/traces", "application/json", JSON),
    "array": ("/v1/traces", "application/json", ARRAY),
    "records": ("/api/observability/records", "application/json", RECORDS),
    "update": ("/api/index/runtime-update", "application/json", UPDATE),
    "snapshot": ("/api/index/snapshot", "application/json", SNAPSHOT),
}
