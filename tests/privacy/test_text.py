"""Secrets within text, and text that would act on its reader."""

import pytest

from crux_local.privacy.digests import digests_differ, keyed_digest
from crux_local.privacy.escaping import escape_markdown, one_line
from crux_local.privacy.secrets import safe_url, scrub


@pytest.mark.parametrize(
    ("url", "kept"),
    [
        ("https://ann:pw@a.example:8443/v1?key=1&flag#part", "https://a.example:8443/v1?key=•••&•••"),
        ("https://ann:p/w@a.example/v1", "https://a.example/v1"),
        ("https://a.example/s/9fK2mQ7xL0pZ4vB8/mcp", "https://a.example/s/•••/mcp"),
        ("https://a.example/${env:TENANT_NAME}/customer-records", "https://a.example/${env:TENANT_NAME}/customer-records"),
        ("http://[::1]:4400/mcp", "http://[::1]:4400/mcp"),
    ],
)  # fmt: skip
def test_a_url_keeps_its_origin_and_its_readable_path(url, kept):
    assert safe_url(url) == kept


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ('sent {"apiKey": "two words", "city": "Oslo"}', 'sent {"apiKey": •••, "city": "Oslo"}'),
        ("got eyJhbGciOiJIUzI1.eyJzdWIiOjF9.c2ln back", "got ••• back"),
        ("-----BEGIN RSA PRIVATE KEY-----\nabc\n-----END RSA PRIVATE KEY----- ends", "••• ends"),
        ("the bearer token was missing", "the bearer token was missing"),
        ("createCustomerSubscriptionScheduleV2 failed", "createCustomerSubscriptionScheduleV2 failed"),
        ('as in Authorization = "Bearer <token>".', 'as in Authorization = "Bearer <token>".'),
        ("task-queue-worker-12 at 10:30", "task-queue-worker-12 at 10:30"),
    ],
)
def test_only_the_secret_in_a_text_is_masked(text, kept):
    assert (scrub(text), scrub(kept)) == (kept, kept)


def test_a_known_value_is_masked_also_when_encoded():
    assert scrub("tried a b/c, then a%20b%2Fc", ["a b/c"]) == "tried •••, then •••"


PIECES = ["a", "a=", "a:", "://", "a://:", "--a ", "?a=", "Bearer ", "eyJ", "aA1", "sk-", "{", "@/a:", "</<ab>", "-u a"]


@pytest.mark.parametrize("piece", PIECES)
def test_long_repetitive_text_is_scrubbed_to_its_end(piece):
    assert scrub(piece * 30_000 + "\npassword=tulip").endswith("=•••")


def test_digests_are_comparable_only_under_one_key():
    assert digests_differ(keyed_digest(b"key", b"a"), keyed_digest(b"key", b"b"))
    assert keyed_digest(b"key", b"a") != keyed_digest(b"other", b"a")
    assert not digests_differ(keyed_digest(b"key", b"a"), keyed_digest(b"other", b"b"))


def test_invisible_characters_and_markup_are_escaped():
    assert one_line("a\x1b[2J\u200b\nb\U000e0041") == "a⟨U+001B⟩[2J⟨U+200B⟩ b⟨U+E0041⟩"
    assert escape_markdown("[a](https://b) <i> @c") == r"\[a\](https\://b) \<i\> \@c"


@pytest.mark.parametrize("piece", ["[", "[a", "{a", "<a", "aB"])
def test_a_long_repetitive_path_is_masked(piece):
    assert safe_url("https://a.example/" + piece * 50_000 + "!") == "https://a.example/•••"
