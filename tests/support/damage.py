"""Random damage to a well-formed document."""

import json
import os
from contextlib import suppress

ROUNDS = int(os.environ.get("CRUX_FUZZ_ROUNDS", "60"))
ODD_VALUES = [
    None,
    True,
    0,
    -1,
    2**63 - 1,
    2**63,
    -(10**30),
    10**400,
    1e308,
    0.5,
    "",
    " ",
    "\0",
    "a\0b",
    "a\nb",
    "\ud800",
    "²",
    "-",
    "9" * 30,
    "x" * 5000,
    "reported:",
    "{",
    "[]",
    "null",
    "<b>{{1}}",
    "%_*[",
    "0001-01-01T00:00:00+23:00",
    "9999-12-31T23:59:59-23:00",
    "1970-01-01T00:00:00Z",
    [],
    {},
    [[]],
    [None, {}],
    {"": {"a": []}},
    {"arrayValue": {"values": [{}]}},
    {"kvlistValue": {}},
    {"boolValue": True},
    {"doubleValue": "NaN"},
    {"bytesValue": "AA=="},
    {"stringValue": ""},
    {"intValue": 10**30},
]


def _places(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])


def _damage(document, random):
    places = list(_places(document))
    for holder, key in random.sample(places, min(len(places), random.choice((1, 3, 10)))):
        value, (other, other_key) = holder[key], random.choice(places)
        if isinstance(value, str) and value[:1] in ("{", "[") and random.random() < 0.8:
            with suppress(ValueError):
                holder[key] = json.dumps(_damage(json.loads(value), random))
        else:
            holder[key] = json.loads(
                json.dumps(other[other_key] if random.random() < 0.2 else random.choice(ODD_VALUES))
            )
    return document


def damaged_json(document, random):
    """Still JSON, with a few values replaced, also inside strings that are JSON themselves."""
    return json.dumps(_damage(json.loads(json.dumps(document)), random)).encode()


def damaged_bytes(body, random):
    damaged = bytearray(body)
    for _ in range(random.choice((1, 2, 8))):
        place = random.randrange(len(damaged))
        damaged[place : place + random.choice((1, 1, 1, 1, 1, 0, 5))] = random.randbytes(1)
    return bytes(damaged)
