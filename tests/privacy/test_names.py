"""Data in the names of spans, events and attributes, and ordinary names, which must stay as they are."""

import pytest

from crux_local.privacy.names import (
    safe_address,
    safe_event_name,
    safe_key,
    safe_label,
    safe_span_name,
    without_parameters,
)

ORDINARY = [
    "GET /orders/{id}",
    "GET /orders/42/items",
    "GET /users/:customerIdentifier/subscriptions",
    "GET api/v2/customers/<int:customer_id>/",
    "GET ^articles/(?P<article_slug>[-\\w]+)/$",
    "GET /blog/[...articleSlug]",
    "GET /auth/callback",
    "GET /home/news",
    "POST /users/login",
    "upgrade to 120.0.6099",
    "POST /api/auth/sign-in-with-email",
    "GET /api/k8s-cluster-nodes",
    "GET /api/Orders/GetAllOrdersByCustomerID",
    "POST /token/{token_identifier}",
    "POST /v1beta/models/gemini-2.0-flash:generateContent",
    "POST /openai/deployments/gpt-4o-mini-eu/chat/completions",
    "/shop.v1.OrderService/ListOpenOrdersByCustomer",
    "SELECT shop.orders",
    "UPDATE orders SET total=? WHERE id=$1",
    "chat claude-3-5-sonnet-20241022",
    "chat gpt-4o-2024-08-06",
    "chat claude-3-5-sonnet@20240620",
    "chat meta-llama/Meta-Llama-3.1-405B-Instruct",
    "execute_tool describeEc2Ipv6Pools",
    "install left-pad@1.3.0",
    "connect 127.0.0.1:5432",
    "orders::store::add",
    "the user's cart wasn't found",
    "nightly report 2027-01-04 12:30:00",
    "retry attempt=3",
]


@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_name_is_kept(name):
    assert safe_span_name(name) == name


@pytest.mark.parametrize(
    ("name", "kept"),
    [
        ("Login failed for ada.o'hara+x@mail.example.org.", "Login failed for •••."),
        ("mail to zoë@exämple.de", "mail to •••"),
        ("GET /u/a%40b.co", "GET /u/•••"),
        ("Login from 203.0.113.7 and 2001:db8::7", "Login from ••• and •••"),
        ("sms +1 (415) 555-0134 sent", "sms ••• sent"),
        ("GET /people/123-45-6789", "GET /people/•••"),
        ("ALTER USER bob WITH PASSWORD 'tulip'", "ALTER USER bob WITH PASSWORD '•••'"),
        ("SELECT 1 WHERE a = 'O''Hara' OR b = N'two words'", "SELECT 1 WHERE a = '•••' OR b = N'•••'"),
        ("SELECT 1 WHERE a = 'it\\'s Ada'", "SELECT 1 WHERE a = '•••'"),
        ("INSERT INTO notes VALUES ('cut short", "INSERT INTO notes VALUES ('•••'"),
        ('search "Ada Lovelace" in \u201cmy notes\u201d', 'search "•••" in •••'),
        ("SELECT $$Ada$$", "SELECT •••"),
        ("login user=ada, try=2", "login user=•••, try=2"),
        ("GET /reset/k3x9aaaabbbbcccc", "GET /reset/•••"),
        ("GET /reset/marigoldtulip", "GET /reset/•••"),
        ("fetch a.example/t/a1b2c3d4", "fetch a.example/t/•••"),
        ("got Zx81Kq02Lm7wAb", "got •••"),
        ("GET share/Zx81Kq02Lm7w", "GET share/•••"),
        ("POST /bot123456789:AA" + "Hq_x" * 8 + "/send", "POST /•••/send"),
        ("job 0b9e6c1e-5d1c-4a35-9d6f-1f0a8e2b7c44", "job •••"),
        ("redeem d41d8cd98f00b204e9800998ecf8427e", "redeem •••"),
        ("GET /patients/ada.lovelace/visits", "GET /patients/•••/visits"),
        ("GET /files/home/ada/tax.pdf", "GET /files/home/•••/tax.pdf"),
        ("GET /~ada/notes", "GET /~•••/notes"),
        ("call 415.555.0134", "call •••"),
        ("paired 3c:22:fb:aa:10:9e", "paired •••"),
        ("read /mnt/c/Users/ada/notes.txt", "read ~/notes.txt"),
        ("read /home/ada/notes.txt", "read ~/notes.txt"),
    ],
)
def test_data_in_a_name_is_masked_once_and_for_all(name, kept):
    assert (safe_span_name(name), safe_span_name(kept)) == (kept, kept)


@pytest.mark.parametrize(
    ("key", "kept"),
    [
        ("users.ada@example.com.role", "•••"),
        ("by_ssn.123-45-6789.plan", "by_ssn.•••.plan"),
        ("score.Alan Turing", "score.•••"),
        ("hits.203.0.113.7", "hits.•••"),
        ("llm.input_messages.12.message.role", "llm.input_messages.12.message.role"),
        ("http.request.header.x-b3-traceid", "http.request.header.x-b3-traceid"),
    ],
)
def test_data_in_a_key_is_masked(key, kept):
    assert (safe_key(key), safe_key(kept)) == (kept, kept)


@pytest.mark.parametrize(
    ("url", "kept"),
    [
        ("https://a.example/users/ada.lovelace/repos?q=1", "https://a.example/users/•••/repos?q=•••"),
        ("https://a.example/users/42/people/me/users/search", "https://a.example/users/42/people/me/users/search"),
        ("https://a.example/find/Ada%20L", "https://a.example/find/•••"),
        ("https://a.example/cart/123-45-6789", "https://a.example/cart/•••"),
        ("file:///home/ada/notes.txt", "file:///~/notes.txt"),
    ],
)
def test_personal_data_in_a_url_is_masked(url, kept):
    assert (safe_address(url), safe_address(kept)) == (kept, kept)


def test_a_log_message_loses_full_names_and_codes():
    assert safe_event_name("Sent code 771234 to Ada Lovelace") == "Sent code ••• to •••"
    ordinary = ["Failed to reach Redis after 30000 ms", "First Token Stream Event", "gen_ai.choice"]
    assert [safe_event_name(name) for name in ordinary] == ordinary


def test_a_home_folder_loses_its_owner():
    paths = ["/Users/Ada Lovelace/app/main.py", "C:\\Users\\ada\\app.exe", "/srv/home/app.py"]
    assert [safe_label(path) for path in paths] == ["~/app/main.py", "~\\app.exe", "/srv/home/app.py"]


@pytest.mark.parametrize(
    ("address", "route", "kept"),
    [
        ("/users/ada/orders/42", "/users/{name}/orders/{id}", "/users/•••/orders/42"),
        ("https://a.example/api/users/ada/?x=1", "/users/:name", "https://a.example/api/users/•••/?x=1"),
        ("/files/ada/tax/2026", "/files/{*path}", "/files/•••/•••/2026"),
        ("/users/ada/files/a/b", "/users/<name>/files/<path:rest>", "/users/•••/files/•••/•••"),
        ("/users", "/users/{name?}", "/users"),
        ("/health", "/health", "/health"),
    ],
)
def test_a_route_says_which_segments_are_data(address, route, kept):
    assert without_parameters(address, route) == kept
