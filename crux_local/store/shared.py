"""JSON that is stored once, however many rows refer to it."""

from collections.abc import Iterable
from hashlib import blake2b
from typing import Any

import msgspec

from crux_local.store.database import Connection

encode = msgspec.json.Encoder().encode
# For `IN` with any number of values; pass `as_list(values)`.
IN_LIST = "IN (SELECT value FROM json_each(?))"


def as_list(values: Iterable[Any]) -> str:
    return encode(list(values)).decode()


def share(db: Connection, json: bytes, *, is_origin: bool = False) -> int:
    digest = blake2b(json, digest_size=16).digest()
    if row := db.execute("SELECT n FROM shared WHERE digest = ?", (digest,)).fetchone():
        return int(row[0])
    return db.execute("INSERT INTO shared VALUES (NULL, ?, ?, ?)", (digest, is_origin, json)).lastrowid or 0


def shared_json(db: Connection, n: int) -> bytes:
    return bytes(db.execute("SELECT json FROM shared WHERE n = ?", (n,)).fetchone()[0])
