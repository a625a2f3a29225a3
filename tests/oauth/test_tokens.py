import asyncio
import time

import pytest
from starlette.responses import JSONResponse

from crux_local.ingest.redaction import safe_diagnosis
from crux_local.project.sign_in import sign_out
from crux_local.runs.vocabulary import RESULT
from crux_local.runtime import OAuth, SourceError, mcp_source, prompt, streamable_http
from tests.support.authorization import METADATA, RESOURCE_METADATA


def opened(project, provider, **options):
    """Through the runtime, which has no config and knows the server by its URL alone."""
    source = mcp_source(id="crm", transport=streamable_http(url=provider.url, **options), capture="errors,payloads")
    return prompt(id="support", use=[source], tracer_provider=project.recorded.provider).open()


def call(project, provider, tool, **options):
    async def run():
        async with opened(project, provider, **options) as tools:
            return await tools.call(tool, {})

    return asyncio.run(run())


def test_an_open_connection_outlives_its_token_and_follows_a_sign_out(project, provider):
    project.login()

    async def run():
        async with opened(project, provider) as tools:
            first = await tools.call("whoami", {})
            provider.access.clear()
            together = await asyncio.gather(*(tools.call("whoami", {}) for _ in range(5)))
            sign_out(project.server)
            return [first, *together], await tools.call("whoami", {})

    results, signed_out = asyncio.run(run())
    assert not any(result.is_error for result in results)
    assert (provider.refreshes, provider.reuses) == (1, 0)
    assert "you sent ••• and may renew it with •••" in project.recorded.values("tool.call", RESULT)[5]
    assert f"Run `crux login crm --url {provider.url}`." in signed_out.text


def test_a_token_is_renewed_before_it_expires(project, provider, monkeypatch):
    project.login()
    provider.requests.clear()
    now = time.time
    monkeypatch.setattr(time, "time", lambda: now() + provider.lifetime - 10)
    assert project.discover().status == "ok"
    assert provider.paths()[0] == "/token" and provider.refreshes == 1


def test_a_sign_in_that_has_ended_says_so_and_can_be_made_again(project, provider):
    project.login()
    provider.access.clear()
    provider.refresh.clear()
    for _ in range(2):
        diagnosis = project.discover().diagnosis
        assert "sign-in has ended" in diagnosis.summary and diagnosis.fix == "Run `crux login crm`."
    assert provider.reuses == 1
    assert project.login().status == "ok"


def test_a_token_that_cannot_be_renewed_says_so(project, provider):
    provider.gives_refresh_tokens = False
    project.login()
    provider.access.clear()
    assert "no means to renew it" in project.discover().diagnosis.summary


def test_an_outage_while_renewing_does_not_sign_out(project, provider, monkeypatch):
    project.login()
    provider.access.clear()
    provider.fail("/token", 503, {})
    diagnosis = project.discover().diagnosis
    assert diagnosis.cause == "server_error" and "login" not in diagnosis.fix
    provider.faults.clear()
    now = time.time
    monkeypatch.setattr(time, "time", lambda: now() + 60)
    assert project.discover().status == "ok"


def test_a_server_that_rejects_every_token_is_not_asked_for_ever(project, provider):
    provider.faults["/mcp"] = lambda request: JSONResponse({}, 401, {"www-authenticate": "Bearer"})
    assert "had just been issued" in project.login().diagnosis.summary
    for _ in range(3):
        assert "had just been issued" in project.discover().diagnosis.summary
    assert provider.refreshes <= 3


def test_a_missing_scope_is_named_and_the_next_sign_in_adds_it(project, provider):
    project.login()
    refused = call(project, provider, "save").diagnosis
    assert (refused.cause, refused.summary) == ("forbidden", "the server wants the scope write (HTTP 403)")
    assert "Run `crux login crm" in refused.fix

    provider.withheld_scopes = {"write"}
    project.login()
    assert "asked for and not granted" in call(project, provider, "save").diagnosis.summary
    provider.withheld_scopes = set()
    project.login()
    assert provider.asked_scopes == [["read"], ["read", "write"], ["read", "write"]]
    assert not call(project, provider, "save").is_error


def test_a_scope_that_a_configured_token_lacks_is_about_that_token(project, provider):
    token = provider.issue("someone", ["read"], provider.url).access_token
    refused = call(project, provider, "save", headers={"Authorization": f"Bearer {token}"}).diagnosis
    assert "the scope write" in refused.summary and "Authorization header" in refused.fix and "login" not in refused.fix


@pytest.mark.parametrize(
    ("challenge", "summary"),
    [
        (
            'Bearer scope="files:read https://example.com/files.write"',
            "scopes files:read, https://example.com/files.write",
        ),
        ('Bearer error="insufficient_scope"', "a scope that it does not name"),
        ('Bearer error=insufficient_scope, scope="`rm` <b> ok"', "the scopes ok and more"),
        ('Bearer realm="api"', "refused access"),
    ],
)
def test_a_403_is_explained_by_the_scope_that_it_names(project, provider, challenge, summary):
    provider.faults["/mcp"] = lambda request: JSONResponse({}, 403, {"www-authenticate": challenge})
    diagnosis = project.discover().diagnosis
    assert diagnosis.cause == "forbidden" and summary in safe_diagnosis(diagnosis).summary


def test_damaged_tokens_are_reported_and_the_advice_mends_them(project, provider):
    project.login()
    next(project.state.rglob("*.sqlite3")).write_bytes(b"not a database" * 100)
    assert "run `crux logout crm`" in project.discover().diagnosis.fix
    sign_out(project.server)
    assert project.login().status == "ok"


@pytest.mark.parametrize("published", [RESOURCE_METADATA, METADATA, None])
def test_oauth_that_is_offered_only_at_a_well_known_url_is_recognised(project, provider, published):
    provider.faults["/mcp"] = lambda request: None if "authorization" in request.headers else JSONResponse({}, 401)
    for path in {RESOURCE_METADATA, METADATA} - {published}:
        provider.fail(path, 404, {})
    assert ("OAuth" in project.discover().diagnosis.summary) == (published is not None)


def test_a_rejected_key_is_not_blamed_on_oauth(project, provider):
    with pytest.raises(SourceError) as refused:
        call(project, provider, "whoami", headers={"X-Api-Key": "stale"})
    assert "X-Api-Key" in str(refused.value) and "OAuth" not in str(refused.value)
    assert provider.paths() == ["/mcp"]


def test_client_credentials_need_no_person_and_leave_nothing_on_disk(project, provider):
    secret, provider.gives_refresh_tokens = provider.secret(), False

    def token_endpoint(request):
        if request.fields.get("client_secret") != secret:
            return JSONResponse({"error": "invalid_client"}, 401)
        assert request.fields["grant_type"] == "client_credentials"
        issued = provider.issue("ci", request.fields["scope"].split(), request.fields["resource"])
        return JSONResponse(issued.model_dump())

    provider.faults["/token"] = token_endpoint
    settings = {"grant": "client_credentials", "client_id": "ci", "issuer": provider.origin, "scopes": ["read"]}
    for _ in range(2):
        assert not call(project, provider, "whoami", oauth=OAuth(client_secret=secret, **settings)).is_error
    assert provider.paths().count("/token") == 1
    provider.access.clear()
    assert not call(project, provider, "whoami", oauth=OAuth(client_secret=secret, **settings)).is_error
    with pytest.raises(SourceError, match=r"client credentials failed: .* does not accept the client"):
        call(project, provider, "whoami", oauth=OAuth(client_secret="not-the-real-secret", **settings))
    assert not (project.state / "oauth").exists()
