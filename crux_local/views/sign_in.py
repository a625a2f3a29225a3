"""Whether a configured server is signed in to, or asks to be."""

from datetime import UTC, datetime
from typing import TYPE_CHECKING

from msgspec import Struct

from crux_local.errors import CruxError
from crux_local.privacy.secrets import safe_url
from crux_local.runs.diagnosis import Diagnosis

if TYPE_CHECKING:
    from crux_local.project.config import Server


class SignInState(Struct):
    # None while signed out.
    signed_in_at: datetime | None
    issuer: str | None
    scopes: tuple[str, ...]
    # Scopes that a request has lacked, and that the next sign-in asks for.
    missing_scopes: tuple[str, ...]
    # Whether the latest discovery was refused for want of a token.
    was_refused: bool


def sign_in_state(server: "Server", latest: Diagnosis | None) -> SignInState | None:
    """None for a server that has never asked for a sign-in, or that needs no person. It reads no token."""
    from crux_local.project.sign_in import saved_for
    from crux_local.runtime.transports import Http

    written = server.source.written
    if not isinstance(written, Http) or written.has_authorization() or written.oauth.grant == "client_credentials":
        return None
    try:
        saved = saved_for(server)
    except CruxError:
        return None  # a discovery says which variable is missing
    sign_in, challenge = saved.sign_in(), saved.challenge()
    if not (sign_in or challenge or written.oauth.client_id or written.oauth.issuer):
        return None
    granted = sign_in.granted_scopes if sign_in else ()
    return SignInState(
        signed_in_at=datetime.fromtimestamp(sign_in.at, UTC) if sign_in else None,
        issuer=safe_url(sign_in.issuer).partition("://")[2].rstrip("/") if sign_in else None,
        scopes=granted,
        missing_scopes=tuple(scope for scope in challenge.missing_scopes if scope not in granted) if challenge else (),
        was_refused=latest is not None and latest.cause == "unauthorized",
    )
