"""Signs in to one server, as a connect step with a span for each stage and for each request."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import httpx2
from mcp.client.oauth import (
    Challenge,
    Discovery,
    OAuthError,
    OAuthSteps,
    RegisteredClient,
    StepContext,
    Tokens,
    UserAuth,
)
from opentelemetry import trace
from opentelemetry.trace import Span, SpanKind, StatusCode

from crux_local.privacy.secrets import mask_values, safe_url
from crux_local.runs import vocabulary
from crux_local.runtime.failure import SourceError
from crux_local.runtime.oauth import client
from crux_local.runtime.oauth.callback import CallbackServer
from crux_local.runtime.oauth.failures import Stage, sign_in_failure
from crux_local.runtime.oauth.saved import SavedChallenge, SignIn, SignInFolder
from crux_local.runtime.sources import Source
from crux_local.runtime.tracing import StepPrivacy, TracedRun, TracedStep, as_json
from crux_local.runtime.transports import Http

# Each authorization server gets its own path, so that one cannot pass off another's code as its own (RFC 9700).
_REDIRECT_URI = "http://127.0.0.1:0/{issuer_hash}/callback"
# A pre-registered client belongs to one authorization server, and its owner has to be able to write the path down.
_PRE_REGISTERED_REDIRECT_URI = "http://127.0.0.1:0/callback"
# The SDK wants an id that ties the browser's answer to this sign-in. With our own listener, the state does that.
_SESSION_ID = "loopback"
_CLIENT_KINDS = {
    "dynamic": "a client that Crux registered",
    "pre_registered": "the client in the config",
    "metadata_document": "the client metadata document in the config",
}


@dataclass(frozen=True)
class SignInDisplay:
    """How a sign-in talks to the person."""

    # Takes the authorization URL. It must not wait for the person.
    open_url: Callable[[str], None]
    # Takes a stage that has succeeded, and a few words on what it found.
    stage_done: Callable[[Stage, str], None] = lambda stage, found: None


async def sign_in(
    source: Source, transport: Http, run: TracedRun, display: SignInDisplay, callback: CallbackServer
) -> None:
    """Raises `SourceError`. Whatever happens, an earlier sign-in stays until a new one has succeeded."""
    privacy = StepPrivacy(source.capture, frozenset(transport.private_values()))
    attributes = {
        "crux.sourceKind": "mcp",
        "crux.serverId": source.id,
        "crux.transport": transport.kind,
        "crux.endpoint": source.authored.endpoint,
        vocabulary.AUTHORED: as_json(source.authored),
    }
    with run.step("connect", attributes, privacy, name="sign in") as step:
        stages = _TracedStages(run, step, display)
        try:
            tokens = await _authorize(transport, stages, display, callback)
        except BaseException as error:
            stages.end(failed=True)
            step.set({"crux.failurePhase": vocabulary.SIGN_IN_STAGE})
            if not isinstance(error, OAuthError):
                raise
            if stages.current == "metadata" or error.error_code == "invalid_scope":
                # What the server once asked for may be the cause, and must not make every later attempt fail.
                SignInFolder(transport.url).forget_challenge()
            failure = sign_in_failure(error, stages.current, transport)
            raise SourceError(source.id, step.fail(failure), privacy.scrubbed(failure.detail)) from None
        client.remember_tokens(tokens)
        stages.record_tokens(tokens)
        stages.end()


async def _authorize(
    transport: Http, stages: "_TracedStages", display: SignInDisplay, callback: CallbackServer
) -> Tokens:
    oauth = transport.oauth
    folder = SignInFolder(transport.url)
    create_auth = partial(
        client.create_user_auth, transport, steps=stages, http_client=partial(_TracedHttpClient, transport, stages)
    )
    auth: UserAuth = create_auth(client_issuer=client.find_client_issuer(transport))
    if oauth.grant == "client_credentials":
        return await auth.refresh()
    if oauth.client_id and client.find_client_issuer(transport) is None:
        discovery = await auth.discover()
        auth = create_auth(client_issuer=discovery.authorization_server.issuer)

    earlier = folder.sign_in()
    asked = folder.challenge() or SavedChallenge()
    default_uri = _PRE_REGISTERED_REDIRECT_URI if oauth.client_id else _REDIRECT_URI
    redirect_uri = await callback.listen(oauth.redirect_uri or default_uri, earlier.callback_port if earlier else 0)
    request = await auth.start_authorization(
        Challenge(server_url=transport.url, params=asked.params) if asked.params else None,
        session_id=_SESSION_ID,
        additional_scopes=asked.missing_scopes,
        redirect_uri=redirect_uri,
    )
    client.check_safe_to_fetch(httpx2.URL(request.url))
    callback.expect(request.state)
    display.open_url(request.url)
    await auth.finish_authorization(await callback.answer(), session_id=_SESSION_ID)

    tokens = await auth.get_tokens()
    if tokens is None or tokens.client is None:
        raise OAuthError("Another process signed out meanwhile", reason="store_failed")
    sign_in = SignIn(
        at=time.time(),
        issuer=tokens.authorization_server.issuer,
        client_id=tokens.client.client_id,
        requested_scopes=tokens.requested_scopes,
        granted_scopes=tokens.scopes,
        callback_port=callback.port,
    )
    folder.save_sign_in(sign_in)
    return tokens


class _TracedStages(OAuthSteps):
    """The SDK's steps, each in a span that lasts until the next begins."""

    def __init__(self, run: TracedRun, step: TracedStep, display: SignInDisplay):
        self.current: Stage = "metadata"
        self._run = run
        self._step = step
        self._display = display
        self._span = self._start_span("metadata", step.span)
        # A few words on what the current stage has found, for the person.
        self._found = ""
        self._discovery: Discovery | None = None

    def begin(self, stage: Stage) -> None:
        if stage != self.current:
            self.end()
            self.current = stage
            self._span = self._start_span(stage, self._step.span)
            self._found = ""

    def end(self, *, failed: bool = False) -> None:
        self._span.set_status(StatusCode.ERROR if failed else StatusCode.OK)
        self._span.end()
        if not failed:
            self._display.stage_done(self.current, self._found)

    def _start_span(self, name: str, parent: Span, kind: SpanKind = SpanKind.INTERNAL) -> Span:
        context = trace.set_span_in_context(parent)
        return self._run.tracer.start_span(name, context, kind, attributes={"crux.run.id": self._run.id})

    def _safe_url(self, url: str) -> str:
        # A short configured value, such as a tenant's name, is no secret and may be any part of an address.
        private = [value for value in self._step.privacy.private_values if len(value) >= 8]
        return mask_values(safe_url(url.partition("?")[0]), private)

    def start_request_span(self, request: httpx2.Request) -> Span:
        if self.current == "authorization":
            # The SDK checks the browser's answer and redeems its code in one step.
            self.begin("token")
        url = self._safe_url(str(request.url))
        span = self._start_span(self.describe_request(request), self._span, SpanKind.CLIENT)
        span.set_attributes({"http.request.method": request.method, "url.full": url})
        return span

    def describe_request(self, request: httpx2.Request) -> str:
        path = self._safe_url(str(request.url)).partition("://")[2].partition("/")[2]
        return f"{request.method} /{path}"

    async def discover(self, ctx: StepContext, /) -> Discovery:
        if self._discovery is None:
            self._discovery = await super().discover(ctx)
            issuer = self._safe_url(self._discovery.authorization_server.issuer)
            self._span.set_attribute(vocabulary.OAUTH_ISSUER, issuer)
            self._span.set_attribute(vocabulary.OAUTH_RESOURCE, self._safe_url(self._discovery.resource))
            self._found = f"the authorization server is {issuer.partition('://')[2]}"
        return self._discovery

    async def get_client(self, ctx: StepContext, discovery: Discovery, scopes: Sequence[str], /) -> RegisteredClient:
        self.begin("registration")
        registered = await super().get_client(ctx, discovery, scopes)
        self._span.set_attribute(vocabulary.OAUTH_CLIENT, registered.kind)
        self._found = _CLIENT_KINDS[registered.kind]
        self.begin("authorization")
        self._span.set_attribute(vocabulary.OAUTH_SCOPES, list(scopes))
        self._found = "approved"
        return registered

    async def request_tokens(
        self,
        ctx: StepContext,
        discovery: Discovery,
        client: RegisteredClient | None,
        scopes: Sequence[str],
        /,
        **params: str | None,
    ) -> Tokens:
        self.begin("token")
        return await super().request_tokens(ctx, discovery, client, scopes, **params)

    def record_tokens(self, tokens: Tokens) -> None:
        self._span.set_attribute(vocabulary.OAUTH_SCOPES, list(tokens.scopes))
        self._span.set_attribute(vocabulary.OAUTH_RENEWABLE, tokens.refresh_token is not None)
        facts = [f"for {' '.join(tokens.scopes)}" if tokens.scopes else "for the default scopes"]
        if tokens.expires_at is not None:
            seconds = round(tokens.expires_at - tokens.issued_at)
            self._span.set_attribute(vocabulary.OAUTH_LIFETIME, seconds)
            lasts = f"{seconds // 60:,} min" if seconds >= 120 else f"{seconds} s"
            facts.append(f"renewed every {lasts}" if tokens.refresh_token else f"valid for {lasts}")
        self._found = ", ".join(facts)


class _TracedHttpClient(client.OAuthHttpClient):
    def __init__(self, transport: Http, stages: _TracedStages):
        super().__init__(transport)
        self._stages = stages

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        span = self._stages.start_request_span(request)
        try:
            response = await super().send(request, **options)
        except Exception as error:
            span.set_attribute("error.type", type(error).__name__)
            span.set_status(StatusCode.ERROR)
            raise
        else:
            # A 401 or a 404 is how discovery finds its way, so no status makes this span an error.
            span.set_attribute("http.response.status_code", response.status_code)
            span.update_name(f"{response.status_code} {self._stages.describe_request(request)}")
            return response
        finally:
            span.end()
