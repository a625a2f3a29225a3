"""A database span keeps its operation and table, also when only its SQL names them."""

import pytest

from crux_local.privacy.sql import query_summary
from tests.support.spans import Span


@pytest.mark.parametrize(
    ("statement", "summary"),
    [
        ("select * from orders where name = 'from Ada'", "SELECT orders"),
        (
            'SELECT "o"."id"\nFROM "shop"."orders" o JOIN `people` ON a = $1 JOIN [items]',
            "SELECT shop.orders people items",
        ),
        ("INSERT INTO notes (a) VALUES ('it\\'s from Ada')", "INSERT notes"),
        ('INSERT INTO notes VALUES ("a gift from Ada")', "INSERT notes"),
        ("UPDATE notes SET a = $x$ from Ada $x$", "UPDATE notes"),
        ("DELETE FROM notes -- from Ada", "DELETE notes"),
        ("SELECT extract(year from born) FROM people /* from Ada */", "SELECT people"),
        ("CREATE TABLE IF NOT EXISTS orders (id int)", "CREATE orders"),
        ("SELECT 'from Ada'", None),
        ("SET greeting from Ada", None),
    ],
)
def test_a_summary_has_tables_and_no_values(statement, summary):
    assert query_summary(statement) == summary


def test_a_summary_is_added_only_where_the_sender_names_no_table(local):
    statement = {"db.statement": "SELECT * FROM orders WHERE name = 'tulip'"}
    bare, named = Span("select", statement), Span("select", statement | {"db.sql.table": "orders"})
    local.send(bare, named)
    assert local.run(bare.trace).selected.attributes == {"db.query.summary": "SELECT orders"}
    assert local.run(named.trace).selected.attributes == {"db.sql.table": "orders"}
    assert b"tulip" not in local.stored_bytes()
