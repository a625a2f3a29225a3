import socket
from urllib.parse import parse_qs, urlsplit

import pytest
from starlette.responses import JSONResponse, RedirectResponse

from crux_local.errors import CruxError
from crux_local.privacy.names import safe_sentences
from crux_local.project.config import load_config
from crux_local.project.sign_in import find_saved_sign_in, sign_out
from crux_local.runtime import OAuth
from crux_local.runtime.oauth import failures
from crux_local.views.server import sign_in_state
from tests.support.authorization import METADATA, RESOURCE_METADATA
from tests.support.servers import http_server


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def test_it_registers_uses_pkce_and_binds_the_token_to_the_url(project, provider):
    refused = project.discover().diagnosis
    assert (refused.cause, refused.fix) == ("unauthorized", "Run `crux login crm`.")
    assert provider.paths() == ["/mcp"]

    assert project.login().status == "ok"
    asked = parse_qs(urlsplit(project.opened[0]).query)
    assert (asked["code_challenge_method"], asked["resource"], asked["scope"]) == (["S256"], [provider.url], ["read"])
    assert len(project.discover().listing.tools) == 2
    assert [path for path in project.state.rglob("*") if path.stat().st_mode & 0o077] == []

    project.configure(provider.toml().replace("/mcp", "/mcp?tenant=other"))
    assert project.discover().diagnosis.cause == "unauthorized"
    assert "authorization" not in provider.requests[-1].headers


def test_signing_in_again_reuses_the_client_and_a_failure_keeps_the_earlier_sign_in(project, provider):
    project.login()
    assert project.login().status == "ok" and len(provider.clients) == 1
    assert project.login("no").status == "failed"
    assert project.discover().status == "ok"


def test_signing_out_deletes_every_secret_and_sends_nothing(project, provider):
    project.login()
    sent = len(provider.requests)
    assert sign_out(project.server) and not sign_out(project.server)
    assert len(provider.requests) == sent
    assert sign_in_state(project.server, None).signed_in_at is None  # Its page still offers to sign in.
    kept = b"".join(path.read_bytes() for path in project.state.rglob("*") if path.is_file())
    assert not any(secret.encode() in kept for secret in provider.secrets)
    assert "needs an OAuth sign-in" in project.discover().diagnosis.summary


def quoting_the_request(request):
    return JSONResponse({"error": "invalid_grant", "error_description": " ".join(request.fields.values())}, 400)


FAULTS = {
    "metadata is missing": (lambda p: p.fail(METADATA, 404, {}), "metadata", "no OAuth metadata"),
    "metadata is down": (lambda p: p.fail(METADATA, 503, {}), "metadata", "HTTP 503"),
    "another resource": (
        lambda p: p.change_metadata(RESOURCE_METADATA, resource=f"{p.origin}/other"),
        "metadata",
        "another resource",
    ),
    "another issuer": (lambda p: p.change_metadata(METADATA, issuer=f"{p.origin}/x"), "metadata", "another issuer"),
    "nothing listens": (
        lambda p: p.change_metadata(RESOURCE_METADATA, authorization_servers=[f"http://127.0.0.1:{free_port()}"]),
        "metadata",
        "nothing is listening",
    ),
    "no registration": (
        lambda p: p.change_metadata(METADATA, registration_endpoint=None),
        "registration",
        "does not let new clients register",
    ),
    "redirect refused": (
        lambda p: p.fail("/register", 400, {"error": "invalid_redirect_uri"}),
        "registration",
        "does not allow a redirect",
    ),
    "no PKCE": (lambda p: p.change_metadata(METADATA, code_challenge_methods_supported=[]), "authorization", "PKCE"),
    "bad scope": (lambda p: p.answer_changes.update(error="invalid_scope"), "authorization", "does not grant a scope"),
    "mix-up": (lambda p: p.answer_changes.update(iss=f"{p.origin}/x"), "authorization", "another issuer"),
    "wrong state": (lambda p: p.answer_changes.update(state="forged"), "authorization", "not this sign-in's"),
    "code refused": (lambda p: p.faults.update({"/token": quoting_the_request}), "token", "(invalid_grant)"),
    "no token": (lambda p: p.fail("/token", 200, {"scope": "read"}), "token", "lacks a required field"),
    "bound token": (lambda p: p.fail("/token", 200, {"access_token": "x", "token_type": "DPoP"}), "token", "DPoP"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_failure_names_its_step_and_saves_no_sign_in(project, provider, monkeypatch, fault):
    monkeypatch.setattr("crux_local.runtime.oauth.callback.WRONG_STATE_SECS", 0)
    make_it_fail, step, words = FAULTS[fault]
    make_it_fail(provider)
    result = project.login()
    diagnosis = result.diagnosis
    assert (diagnosis.phase, diagnosis.evidence["step"]) == ("connect", step)
    assert f"the {step} step" in diagnosis.summary and words in diagnosis.summary
    assert ("/token" in provider.paths()) == (step == "token")
    assert find_saved_sign_in(project.server).sign_in() is None
    assert not any(secret in result.detail for secret in provider.secrets)


def test_a_person_who_never_comes_back_is_a_timeout(project, monkeypatch):
    monkeypatch.setattr("crux_local.runtime.oauth.callback.WAIT_SECS", 0.05)
    diagnosis = project.login(answer=None).diagnosis
    assert (diagnosis.cause, diagnosis.evidence["step"]) == ("timeout", "authorization")


def test_the_advice_about_pkce_and_the_resource_works(project, provider):
    provider.change_metadata(METADATA, code_challenge_methods_supported=None)
    provider.change_metadata(RESOURCE_METADATA, resource=f"{provider.origin}/other")
    project.configure(provider.toml(oauth=f'assume_pkce = true\nresource = "{provider.url}"'))
    assert project.login().status == "ok"


def test_redaction_leaves_all_advice_as_it_is():
    texts = [text for words in [*failures._REASONS.values(), *failures._REFUSALS.values()] for text in words]
    assert [text for text in texts if safe_sentences(text) != text] == []


# The fixture `nothing_leaves_loopback` stops and reports any request for these.
@pytest.mark.parametrize(
    ("where", "unsafe"),
    [
        ("resource_metadata", "http://auth.invalid"),
        ("resource_metadata", "http://auth.localhost"),
        ("authorization_servers", "http://auth.invalid"),
        ("registration_endpoint", "http://auth.localhost"),
        ("authorization_endpoint", "http://auth.localhost"),
        ("authorization_endpoint", "file://localhost/page"),
        ("token_endpoint", "http://auth.invalid"),
        ("redirect", "http://auth.invalid"),
    ],
)
def test_only_https_and_loopback_are_fetched_or_opened(project, provider, where, unsafe):
    if where == "resource_metadata":
        challenge = {"www-authenticate": f'Bearer resource_metadata="{unsafe}/x"'}
        provider.faults["/mcp"] = lambda request: JSONResponse({}, 401, challenge)
    elif where == "authorization_servers":
        provider.change_metadata(RESOURCE_METADATA, authorization_servers=[unsafe])
    elif where == "redirect":
        provider.faults[METADATA] = lambda request: RedirectResponse(unsafe)
    else:
        provider.change_metadata(METADATA, **{where: unsafe})
    assert project.login(answer=None).status == "failed"
    assert project.opened == []


def test_a_server_on_plain_http_elsewhere_is_not_signed_in_to(project, provider):
    project.configure(provider.toml().replace(provider.origin, "http://crm.invalid"))
    assert "not HTTPS" in project.login(answer=None).diagnosis.summary


@pytest.mark.parametrize(
    ("transport", "message"),
    [
        ('url = "nonsense"', "not a valid http or https URL"),
        ('url = "http://127.0.0.1:port/mcp"', "not a valid http or https URL"),
        ('url = "{env:NOT_SET_ANYWHERE}"', "NOT_SET_ANYWHERE"),
        ('command = "node"', "only a server with a url"),
    ],
)
def test_a_server_that_cannot_be_signed_in_to_is_misuse(project, transport, message):
    project.configure(f'[[mcp.servers]]\nname = "crm"\n[mcp.servers.transport]\n{transport}\n')
    with pytest.raises(CruxError, match=message):
        project.login()


def test_a_pre_registered_clients_secret_is_never_saved_and_stays_with_its_issuer(project, provider, monkeypatch):
    redirect_uri = f"http://127.0.0.1:{free_port()}/back"
    client = provider.pre_register(redirect_uri)
    monkeypatch.setenv("APP_SECRET", client.client_secret)
    settings = f'client_id = "our-app"\nclient_secret = "{{env:APP_SECRET}}"\nredirect_uri = "{redirect_uri}"'
    project.configure(provider.toml(oauth=settings))
    with socket.create_server(("127.0.0.1", urlsplit(redirect_uri).port)):
        assert "port in redirect_uri is in use" in project.login().diagnosis.summary
    assert project.login().status == "ok" and "/register" not in provider.paths()
    provider.access.clear()
    assert project.discover().status == "ok" and provider.refreshes == 1
    saved = b"".join(path.read_bytes() for path in project.state.rglob("*") if path.is_file())
    assert client.client_secret.encode() not in saved

    with http_server() as other:
        provider.change_metadata(RESOURCE_METADATA, authorization_servers=[other.origin])
        assert "no longer names the authorization server" in project.login().diagnosis.summary
    assert other.requests == []


def test_a_configured_authorization_goes_first(project, provider):
    project.login()
    project.configure(provider.toml().replace("url =", 'auth_header = "Bearer stale"\nurl ='))
    diagnosis = project.discover().diagnosis
    assert provider.requests[-1].headers["authorization"] == "Bearer stale"
    assert "rejected the credential" in diagnosis.summary
    assert "OAuth" not in diagnosis.summary + diagnosis.fix and "login" not in diagnosis.fix
    with pytest.raises(CruxError, match="goes first"):
        project.login()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ('client_secret = "s"', "needs a client_id"),
        ('grant = "client_credentials"\nclient_id = "a"\nclient_secret = "s"', "and issuer"),
        ('redirect_uri = "https://example.com/back"', "on this machine"),
        ('scopes = "read write"', "scopes"),
        ('scopes = ["read write"]', "scopes"),
        ('clientid = "a"', "Did you mean 'client_id'"),
    ],
)
def test_bad_settings_are_refused_with_their_line(tmp_path, settings, message):
    path = tmp_path / "crux.toml"
    transport = '[mcp.servers.transport]\nurl = "https://example.com/mcp"\n[mcp.servers.transport.oauth]\n'
    path.write_text(f'[[mcp.servers]]\nname = "crm"\n{transport}{settings}\n')
    with pytest.raises(CruxError, match=rf"crux.toml:\d.*{message}"):
        load_config(path)


def test_a_redirect_uri_may_have_any_port():
    assert OAuth(redirect_uri="http://localhost:65535/callback").redirect_uri
    with pytest.raises(CruxError, match="with a port"):
        OAuth(redirect_uri="http://localhost:65536/callback")
