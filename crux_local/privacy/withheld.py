"""What is stored in place of a value that is withheld, and the reasons for withholding one."""

from typing import Literal, NamedTuple

from msgspec import Struct

from crux_local.privacy.settings import CaptureKind


class WithheldValue(Struct, frozen=True, array_like=True, gc=False):
    """This is part of the database format. Add fields at the end, with a default."""

    # A key of `REASONS`.
    reason: str
    shape: str | None = None
    # A `value_digest` of the text, by which a search finds it. A list has a digest for each item, with spaces between.
    digest: str | None = None


Reason = Literal[
    "unknown_key",
    "unrecognised",
    "payload",
    "error",
    "secret",
    "header",
    "environment",
    "arguments",
    "meta",
    "binary",
    "digest",
    "too_large",
    "removed_payload",
    "removed_error",
]


class ReasonText(NamedTuple):
    why: str
    # The kind of capture that would keep the value.
    capture: CaptureKind | None = None


_REMOVED = "It was captured, and then removed by `crux prune --captured` or when the run was shared."
REASONS: dict[str, ReasonText] = {
    "unknown_key": ReasonText("A value under a key that is not known to be safe can be personal.", "payloads"),
    "unrecognised": ReasonText("A long, multi-line or JSON value can hold anything.", "payloads"),
    "payload": ReasonText("Arguments, results and prompts can hold personal data.", "payloads"),
    "error": ReasonText("Error text often quotes credentials and data.", "errors"),
    "secret": ReasonText("Its key or its form marks it as a secret."),
    "header": ReasonText("Header values carry credentials."),
    "environment": ReasonText("Environment values carry credentials."),
    "arguments": ReasonText("Command arguments carry credentials."),
    "meta": ReasonText("MCP `_meta` is private to the client and the server."),
    "binary": ReasonText("Binary data is not kept."),
    "digest": ReasonText("An unkeyed digest of private data can be guessed back."),
    "too_large": ReasonText("It was left out to keep the span within the limits."),
    "removed_payload": ReasonText(_REMOVED, "payloads"),
    "removed_error": ReasonText(_REMOVED, "errors"),
}
