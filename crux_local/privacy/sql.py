"""Says what a SQL statement does, and to which tables, without any of its values."""

import re

_LONGEST_READ = 4096
_MOST_TABLES = 4
_OPERATION = re.compile(r"\s*+(SELECT|INSERT|UPDATE|DELETE|REPLACE|MERGE|CREATE|ALTER|DROP|TRUNCATE)\s", re.IGNORECASE)
# Databases disagree about where a literal or a comment ends, so nothing after the start of one is read. In MySQL
# double quotes make a literal too, so they are taken for a name only around a single word.
_BEFORE_ANY_TEXT = re.compile(r"""(?:"\w++"|\$\d|(?!--|/\*)[^'"$#])*+""")
_NAME = r"""(?:[A-Za-z_]\w*+|"\w++"|`\w++`|\[\w++\])"""
_TABLE = re.compile(
    # In these functions and in this comparison, FROM is followed by a column.
    r"\b(?:EXTRACT|SUBSTRING|TRIM)\s*+\([^()]*+|\bDISTINCT\s++FROM\b"
    r"|(?:^\s*+UPDATE|\b(?:FROM|JOIN|INTO|TABLE))\s++(?:(?:IF\s++(?:NOT\s++)?EXISTS|ONLY|LATERAL)\s++)?+"
    rf"({_NAME}(?:\.{_NAME})*+)",
    re.IGNORECASE,
)
_QUOTES = re.compile(r'["`\[\]]')


def query_summary(statement: str) -> str | None:
    """Returns OpenTelemetry's `db.query.summary`, as in `SELECT orders customers`, or None if no table is found."""
    operation = _OPERATION.match(statement)
    readable = _BEFORE_ANY_TEXT.match(statement, 0, _LONGEST_READ)
    if operation is None or readable is None:
        return None
    tables = dict.fromkeys(_QUOTES.sub("", name) for name in _TABLE.findall(readable[0]) if name)
    return " ".join([operation[1].upper(), *list(tables)[:_MOST_TABLES]]) if tables else None
