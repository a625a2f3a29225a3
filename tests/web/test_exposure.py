import stat

import httpx
import psutil
import pytest
from google.rpc.status_pb2 import Status

from tests.support.site import crux
from tests.support.spans import Span, protobuf

TOKEN = "a-token-of-some-length"
APP = "http://localhost:5173"


def test_by_default_it_listens_on_loopback_and_keeps_its_folder_private(site):
    listening = psutil.Process(site.process.pid).net_connections()
    assert {each.laddr.ip for each in listening if each.status == "LISTEN"} <= {"127.0.0.1", "::1"}
    data = site.folder / ".crux"
    assert stat.S_IMODE(data.stat().st_mode) == 0o700
    assert (data / ".gitignore").read_text() == "*\n"
    policy = site.http.get("/").headers["content-security-policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy


def test_another_host_name_gets_nothing(demo):
    for host in ("rebound.example", "localhost.example", "127.0.0.1.example:80", "192.0.2.1", ""):
        assert demo.http.get("/api/runs", headers={"host": host}).status_code == 403
    assert demo.http.get("/api/runs", headers={"host": f"[::1]:{demo.port}"}).status_code == 200


def test_another_origin_can_neither_write_nor_read(site):
    for headers in ({"origin": APP}, {"origin": "null"}, {"sec-fetch-site": "same-site"}):
        assert site.post(protobuf([Span()]), **headers).status_code == 403
        assert site.http.get("/api/runs", headers=headers).status_code == 403
        assert site.http.post("/rediscover?server=a", headers=headers).status_code == 403
    assert site.runs() == []
    assert f"--allow-origin {APP}" in site.page("/setup")
    link = {"sec-fetch-site": "cross-site", "sec-fetch-mode": "navigate", "sec-fetch-dest": "document"}
    assert site.http.get("/", headers=link).status_code == 200


def test_an_allowed_origin_can_only_send(new_site):
    site = new_site("--allow-origin", APP)
    asking = {"origin": APP, "access-control-request-method": "POST"}
    assert site.http.options("/v1/traces", headers=asking).headers["access-control-allow-origin"] == APP
    assert site.http.options("/v1/traces", headers=asking | {"origin": "http://localhost:1"}).status_code == 403
    assert site.post(protobuf([Span()]), origin=APP).headers["access-control-allow-origin"] == APP
    assert site.http.get("/api/runs", headers={"origin": APP}).status_code == 403
    assert len(site.runs()) == 1


@pytest.mark.parametrize("options", [("--host", "0.0.0.0"), ("--allow-host", "box.test")])
def test_beyond_loopback_every_route_needs_the_token(new_site, options):
    site = new_site(*options, env={"CRUX_TOKEN": TOKEN})
    for path in ("/", "/api/status", "/static/app.css", "/nowhere", "/?token=wrong", "/t/wrong/api/status"):
        assert site.http.get(path).status_code == 401
    refused = site.post(protobuf([Span()]))
    assert (refused.status_code, refused.headers["www-authenticate"]) == (401, "Bearer")
    assert "token is missing" in Status.FromString(refused.content).message
    assert site.post(protobuf([Span()]), authorization=f"Bearer {TOKEN}").status_code == 200
    snapshot = {"schemaVersion": 1, "prompts": [], "contexts": []}
    assert site.http.post(f"/t/{TOKEN}/api/index/snapshot", json=snapshot).status_code == 204
    assert site.post(b"", f"/t/{TOKEN}/v1/wrong").status_code == 404

    with httpx.Client(follow_redirects=True, trust_env=False) as browser:
        assert browser.get(site.startup["url"]).url == f"{site.url}/"
        setup = browser.get(f"{site.url}/setup").raise_for_status().text
    assert "CRUX_TOKEN" in setup
    assert TOKEN not in setup + site.log


def test_on_loopback_the_link_sets_the_token_and_reading_needs_none(demo):
    assert demo.startup["url"] == demo.url
    with httpx.Client(follow_redirects=True, trust_env=False) as browser:
        assert browser.get(f"{demo.url}/?token=of-an-earlier-launch").status_code == 200
        assert not browser.cookies
        page = browser.get(demo.startup["link"])
        assert page.url == f"{demo.url}/"
        assert list(browser.cookies.values()) == [demo.startup["token"]]
        odd_page = f"{demo.url}/catalog/a%3Fb%23c%25"
        assert browser.get(odd_page, params={"token": demo.startup["token"]}).url == odd_page
    assert demo.startup["token"] not in page.text + demo.page("/setup")


def test_a_taken_port_gets_a_plain_message(demo, tmp_path):
    for options in (["--port", demo.port], ["--port", 0, "--otlp-grpc-port", demo.port]):
        result = crux("local", "--no-open", "--db", tmp_path / "a.db", *options, cwd=tmp_path)
        assert result.returncode == 2
        assert result.stderr.startswith(f"crux: port {demo.port} is already in use")
        assert result.stderr.strip().endswith(options[-2])
