"""Diagnoses a 401, or a 403 about a scope, by the credential that was sent: a configured one, a token, or none."""

import re
from collections.abc import Sequence
from contextlib import suppress

import anyio
import httpx2
from mcp.client.oauth import Challenge

from crux_local.runtime.client.http_settings import network_options
from crux_local.runtime.failure import Failure
from crux_local.runtime.oauth.saved import SignInFolder
from crux_local.runtime.oauth.tokens import is_same_origin
from crux_local.runtime.transports import Http

# RFC 6749 allows more in a scope, but these are all that real ones hold, and they are inert wherever they are shown.
_SCOPE = re.compile(r"[\w.:/@*+#-]{1,120}", re.ASCII)
_SHOWN_SCOPES = 8
_UNSUPPORTED_SCHEMES = ("Negotiate", "NTLM", "Digest")
_METADATA_SECS = 3
_METADATA_BYTES = 256 * 1024


def diagnose_refusal(response: httpx2.Response, transport: Http) -> Failure | None:
    """Returns None for a response that is not about the credential."""
    challenge = read_challenge(response, transport)
    if challenge is None:
        return None
    request = response.request
    if not is_same_origin(request.url, transport):
        credential = transport.credential_header() or "A credential"
        fix = f"{credential} is not sent to another origin. If you trust that one, put it in url."
        return Failure("unauthorized", "the server it redirected to wants a credential", fix)
    sent_token = "authorization" in request.headers and not transport.has_authorization()
    if challenge.insufficient_scope:
        return _diagnose_missing_scope(challenge.scopes, transport, sent_token=sent_token)
    return _diagnose_unauthorized(response, challenge, transport, sent_token=sent_token)


def read_challenge(response: httpx2.Response, transport: Http) -> Challenge | None:
    """Unlike the SDK, this also reads a 403 that names a scope and leaves out `insufficient_scope`."""
    if response.status_code != 403:
        return Challenge.from_response(response, transport.url)
    challenge = Challenge.from_response(httpx2.Response(401, headers=response.headers), transport.url)
    if challenge is None or not (challenge.scopes or challenge.insufficient_scope):
        return None
    return Challenge(server_url=transport.url, params=challenge.params | {"error": "insufficient_scope"})


async def look_for_metadata(response: httpx2.Response, transport: Http) -> None:
    """A server may offer OAuth only at a well-known URL of its own origin. If so, that is saved as its challenge."""
    challenge = read_challenge(response, transport)
    if challenge is None or challenge.resource_metadata_url or "authorization" in response.request.headers:
        return
    if transport.has_credential():
        return
    server = httpx2.URL(transport.url)
    root = "/.well-known/oauth-protected-resource"
    fields = {
        root + server.path.rstrip("/"): b'"authorization_servers"',
        root: b'"authorization_servers"',
        # Servers of the 2025-03-26 revision are their own authorization server.
        "/.well-known/oauth-authorization-server": b'"token_endpoint"',
    }
    with anyio.move_on_after(_METADATA_SECS), suppress(httpx2.HTTPError, httpx2.InvalidURL):
        async with httpx2.AsyncClient(**network_options()) as client:
            for path, field in fields.items():
                if field in await _fetch_start(client, server.copy_with(path=path, query=None, fragment=None)):
                    SignInFolder(transport.url).save_challenge(challenge.params, missing_scopes=())
                    return


async def _fetch_start(client: httpx2.AsyncClient, url: httpx2.URL) -> bytes:
    body = b""
    async with client.stream("GET", url, headers={"accept": "application/json"}) as response:
        if response.is_success and "html" not in response.headers.get("content-type", ""):
            async for chunk in response.aiter_bytes():
                body += chunk
                if len(body) > _METADATA_BYTES:
                    break
    return body


def _describe_scopes(scopes: Sequence[str]) -> str:
    shown = [scope for scope in scopes if _SCOPE.fullmatch(scope)][:_SHOWN_SCOPES]
    if not shown:
        return "a scope that it does not name"
    names = ", ".join(shown) + (" and more" if len(shown) < len(scopes) else "")
    return f"the scope {names}" if len(scopes) == 1 else f"the scopes {names}"


def _describe_credential(transport: Http) -> str:
    header = transport.credential_header()
    origin = transport.header_origins.get(header or "")
    where = f"the {header} header" if header else "the credential in url"
    return f"{where}, which comes from {origin}" if origin else where


def _diagnose_missing_scope(scopes: Sequence[str], transport: Http, *, sent_token: bool) -> Failure:
    summary = f"the server wants {_describe_scopes(scopes)}"
    sign_in = SignInFolder(transport.url).sign_in()
    if transport.has_credential() and not sent_token:
        fix = f"Put a credential that has it in {_describe_credential(transport)}."
    elif transport.oauth.grant == "client_credentials":
        fix = "Add it to scopes in the server's oauth settings, and have the provider allow it for this client."
    elif sign_in and set(scopes) <= set(sign_in.requested_scopes):
        if scopes:
            was_granted = set(scopes) <= set(sign_in.granted_scopes)
            summary += ", though that was granted" if was_granted else ", which was asked for and not granted"
        fix = f"Ask the server's operator for access. Once you have it, run `{transport.login_command}`."
    else:
        fix = f"Run `{transport.login_command}`, which asks for it along with what you have."
    return Failure("forbidden", summary, fix)


def _suggest_credential(response: httpx2.Response) -> str:
    """Only a scheme that is known here is named, since the header is outside text."""
    challenges = response.headers.get_list("www-authenticate", split_commas=True)
    schemes = {each.partition(" ")[0].lower() for each in challenges}
    if "bearer" not in schemes:
        if "basic" in schemes:
            return 'It takes a user and a password. Add the header Authorization = "Basic <user:password in Base64>".'
        for scheme in _UNSUPPORTED_SCHEMES:
            if scheme.lower() in schemes:
                return f"It takes {scheme} authentication, which Crux does not support. Ask its operator for a token."
    return 'Add one to its headers, as in Authorization = "Bearer <token>".'


def _diagnose_unauthorized(
    response: httpx2.Response, challenge: Challenge, transport: Http, *, sent_token: bool
) -> Failure:
    oauth = transport.oauth
    if transport.has_credential():
        summary = "the server rejected the credential"
        fix = f"Check {_describe_credential(transport)}; it may have expired."
        if oauth.client_id and not (sent_token or transport.has_authorization()):
            fix += f" Its config also has an OAuth client, which is not signed in. Run `{transport.login_command}`."
    elif sent_token:
        summary = "the server rejected an OAuth token that had just been issued for it"
        fix = (
            "The server and its authorization server disagree, most often about the token's audience. "
            "Check url, and any resource or issuer in its oauth settings. "
            f"If the provider has moved, run `{transport.login_command}`."
        )
    elif challenge.resource_metadata_url or oauth.client_id or oauth.issuer or SignInFolder(transport.url).challenge():
        summary = "the server needs an OAuth sign-in"
        fix = f"Run `{transport.login_command}`."
    else:
        summary = "the server wants a credential, and none is configured"
        fix = _suggest_credential(response)
    return Failure("unauthorized", summary, fix)
