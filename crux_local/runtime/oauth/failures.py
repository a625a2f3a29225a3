"""What each way for OAuth to fail means, and what to do about it.

The SDK's messages and a server's descriptions are outside text, and go into `detail` alone.
"""

from typing import Literal

import httpx2
from mcp.client.oauth import AuthorizationRequiredError, OAuthError, PreRegistrationRequiredError

from crux_local.runs.advice import Advice
from crux_local.runs.diagnosis import Cause
from crux_local.runtime.client.http_failures import network_failure
from crux_local.runtime.failure import Failure
from crux_local.runtime.transports import Http

Stage = Literal["metadata", "registration", "authorization", "token"]

_AGAIN = "Run `{login}` again."
_TELL_OPERATOR = "Only the server's operator can mend that."
_TRY_LATER = "Try again in a minute. If it goes on, tell the server's operator."
_OWN_CLIENT = "Register an app with the provider, and set client_id in the server's oauth settings."
_CHECK_CLIENT = "Check client_id and client_secret in the server's oauth settings against the app that you registered."
_MIX_UP = "The code was not used, since it may be from another server. If this repeats, tell the server's operator."

# By the `reason` of the SDK's error. For a reason that is not here, the advice is the general one.
_REASONS: dict[str, Advice] = {
    "invalid_url": Advice("unknown", "the metadata holds an address that is not an http or https URL", _TELL_OPERATOR),
    "unsafe_url": Advice(
        "forbidden",
        "it would have to use an address that is not HTTPS, is private or has a credential in it",
        "Nothing was sent there. The server and its authorization server must be on HTTPS, or both on this machine.",
    ),
    "metadata_not_found": Advice(
        "not_found",
        "no OAuth metadata was found",
        "Check the server's url. If it takes an API key and not OAuth, put the key in its headers. "
        "If you know its authorization server, set issuer in its oauth settings.",
    ),
    "resource_mismatch": Advice(
        "unauthorized",
        "the server's metadata describes another resource than its url",
        "Use the URL that the provider documents. Behind a proxy or a tunnel, "
        "set resource in the server's oauth settings to the one in its metadata.",
    ),
    "issuer_mismatch": Advice(
        "unauthorized",
        "the authorization server's metadata names another issuer than the one that it was fetched from",
        "If you trust the issuer that it names, set issuer to that in the server's oauth settings.",
    ),
    "issuer_not_listed": Advice(
        "unauthorized",
        "the server no longer names the authorization server that this client signed in with",
        "The client's secret was not sent. If the move is expected, set issuer in the server's oauth settings.",
    ),
    "pkce_not_advertised": Advice(
        "unauthorized",
        "the authorization server does not say that it supports PKCE with S256, which MCP requires",
        "If you know that it does, as Microsoft Entra ID does, set assume_pkce in the server's oauth settings.",
    ),
    "no_authorization_endpoint": Advice(
        "not_found",
        "the authorization server has no page on which a person can sign in",
        'If it is for machines, set grant = "client_credentials" in the server\'s oauth settings.',
    ),
    "port_unavailable": Advice(
        "unknown",
        "the port in redirect_uri is in use",
        "Close the other sign-in, or the program that is listening there.",
    ),
    "expired": Advice(
        "timeout",
        "the browser did not come back in time",
        _AGAIN + " If the provider's page showed an error about the client or its redirect URI, "
        "compare client_id and redirect_uri in the server's oauth settings with the app that you registered.",
    ),
    "unknown_state": Advice(
        "unauthorized",
        "the browser came back with a state that is not this sign-in's",
        "The code was not used. Close any older sign-in tab. " + _AGAIN,
    ),
    "iss_missing": Advice(
        "unauthorized", "the answer does not name its issuer, though the metadata promises to", _MIX_UP
    ),
    "iss_mismatch": Advice("unauthorized", "the answer names another issuer than the one that was asked", _MIX_UP),
    "redirect_uri_mismatch": Advice("unauthorized", "the browser came back to another path than it was given", _MIX_UP),
    "invalid_callback": Advice("unauthorized", "the browser came back with a malformed answer", _TELL_OPERATOR),
    "unsupported_token_type": Advice(
        "unauthorized",
        "the authorization server issued a DPoP or other bound token, which Crux cannot use",
        "Have it issue bearer tokens to this client.",
    ),
    "unsupported_auth_method": Advice(
        "unauthorized",
        "the authorization server wants the client to prove itself in a way that Crux does not support",
        _OWN_CLIENT,
    ),
    "invalid_response": Advice(
        "server_error", "the answer lacks a required field, or has an invalid one", _TELL_OPERATOR
    ),
    "server_unavailable": Advice("server_error", "a server failed or is limiting requests", _TRY_LATER),
    "timeout": Advice("timeout", "no answer came in time", "Check your network, VPN or firewall, then try again."),
    "network_error": Advice(
        "connection_refused",
        "the authorization server could not be reached a moment ago",
        "Check your network, VPN or firewall, then try again in a minute.",
    ),
    "lock_timeout": Advice("timeout", "another process did not finish renewing the token", "Try again in a minute."),
    "application_error": Advice("unknown", "an exception was raised on this machine", "The error names it."),
    "store_failed": Advice(
        "unknown",
        "the state folder, where tokens are kept, could not be read or written",
        "Make it writable, or point CRUX_STATE_DIR at a folder that is. If its file is damaged, run `{logout}`.",
    ),
    "invalid_settings": Advice("unknown", "the server's oauth settings are not valid", "Correct the one in the error."),
}
_REASONS["insecure_server_url"] = _REASONS["unsafe_url"]

# By the `error` that the authorization server sent: RFC 6749, 7591 and 8707.
_REFUSALS: dict[str, tuple[str, str]] = {
    "access_denied": (
        "access was declined",
        "Run `{login}` again and approve it. If you did, an administrator may have to allow this app or your account.",
    ),
    "invalid_scope": (
        "the authorization server does not grant a scope that was asked for",
        "Set scopes in the server's oauth settings to those that your account may have.",
    ),
    "invalid_target": (
        "the authorization server issues no tokens for this server's URL",
        "Set resource in the server's oauth settings to the identifier that the provider documents.",
    ),
    "invalid_client": ("the authorization server does not accept the client", _CHECK_CLIENT),
    "unauthorized_client": (
        "the client may not use this grant",
        "Allow the grant in the settings of the app at the provider.",
    ),
    "unsupported_grant_type": (
        "the authorization server does not offer this grant",
        "Check grant in the server's oauth settings.",
    ),
    "invalid_grant": (
        "the authorization server did not accept its own code",
        _AGAIN + " If this repeats, tell the server's operator.",
    ),
    "invalid_redirect_uri": ("the authorization server does not allow a redirect to this machine", _OWN_CLIENT),
    "invalid_client_metadata": ("the authorization server refused this client's description", _OWN_CLIENT),
    "invalid_request": ("the authorization server found the request invalid", _TELL_OPERATOR),
    "server_error": ("the authorization server failed", _TRY_LATER),
    "temporarily_unavailable": ("the authorization server is unavailable", _TRY_LATER),
}


def _fill_in_commands(fix: str, transport: Http) -> str:
    login = transport.login_command
    return fix.replace("{login}", login).replace("{logout}", login.replace("crux login", "crux logout", 1))


def _diagnose_unreachable(error: OAuthError) -> Failure | None:
    cause = error.__cause__
    if not isinstance(cause, httpx2.RequestError):
        return None
    url = cause.request.url
    failure = network_failure(cause, f"{url.scheme}://{url.netloc.decode()}")
    if failure.cause != "tls":
        # The usual advice is about the url in the config, and this address may have come from the server.
        failure.fix = "Check that it is running and that your network or VPN reaches it, then try again."
    return failure


def _diagnose(error: OAuthError, transport: Http) -> Failure:
    unreachable = _diagnose_unreachable(error)
    if unreachable:
        return unreachable
    evidence: dict[str, str | int] = {}
    cause: Cause = "unauthorized"
    if isinstance(error, PreRegistrationRequiredError):
        summary = "the authorization server does not let new clients register themselves"
        fix = (
            "Register an app with the provider, with a redirect URI such as http://127.0.0.1:8976/callback. "
            "Then set client_id, redirect_uri and any client_secret in the server's oauth settings."
        )
    elif error.reason in _REASONS:
        cause, summary, fix = _REASONS[error.reason]
    elif error.error_code in _REFUSALS:
        summary, fix = _REFUSALS[error.error_code]
        if error.error_code == "invalid_client" and not transport.oauth.client_id:
            fix = "It has forgotten the client that it registered. Run `{logout}`, and sign in again."
    else:
        summary = "the authorization server refused"
        fix = "Its own words are in the error, which is kept when errors are captured."
    if error.error_code in _REFUSALS:
        evidence["oauth_error"] = error.error_code
        summary += f" ({error.error_code})"
    if error.response is not None and error.response.is_error:
        evidence["http_status"] = error.response.status_code
        if "oauth_error" not in evidence:
            summary += f" (HTTP {error.response.status_code})"
    detail = f"{error}. {error.description}" if error.description else str(error)
    return Failure(cause, summary, _fill_in_commands(fix, transport), detail=detail, **evidence)


def sign_in_failure(error: OAuthError, stage: Stage, transport: Http) -> Failure:
    failure = _diagnose(error, transport)
    summary = f"the {stage} step of signing in failed: {failure.summary}"
    return Failure(failure.cause, summary, failure.fix, detail=failure.detail, **failure.evidence, step=stage)


def renewal_failure(error: OAuthError, transport: Http) -> Failure:
    """For a token that had to be got without a person: by a refresh, or with client credentials."""
    failure = _diagnose(error, transport)
    if not isinstance(error, AuthorizationRequiredError):
        is_machine = transport.oauth.grant == "client_credentials"
        doing = "getting a token with its client credentials" if is_machine else "renewing its OAuth token"
        summary = f"{doing} failed: {failure.summary}"
        return Failure(failure.cause, summary, failure.fix, detail=failure.detail, **failure.evidence)
    summary = {
        "no_tokens": "the tokens of its OAuth sign-in are gone",
        "no_refresh_token": "its OAuth token has expired or was revoked, and came with no means to renew it",
        "settings_changed": "its oauth settings have changed since you signed in",
    }.get(error.reason, "its OAuth sign-in has ended, since the authorization server refused to renew it")
    if "oauth_error" in failure.evidence:
        summary += f" ({failure.evidence['oauth_error']})"
    fix = f"Run `{transport.login_command}`."
    return Failure("unauthorized", summary, fix, detail=failure.detail, **failure.evidence)
