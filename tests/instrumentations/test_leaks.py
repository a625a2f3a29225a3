"""The recorded programs put a canary in each private place. These tests follow the canaries from end to end."""

import gzip
import re

from tests.instrumentations.test_captures import CAPTURES, replay
from tests.support.recordings import exports
from tests.support.site import JSON, PROTOBUF, crux

VALUES = {"CANARY_argument", "CANARY_result", "CANARY_error"}
CREDENTIALS = {"CANARY_password", "CANARY_query"}


def canaries_in(data):
    return {found.decode() for found in re.findall(rb"CANARY_[a-z]+", data)}


def test_no_canary_reaches_a_file_a_page_the_api_a_command_or_the_log(site):
    sent = [export for capture in CAPTURES for export in exports(capture)]
    assert canaries_in(b"".join(export.body for export in sent)) >= VALUES | CREDENTIALS | {"CANARY_prompt"}
    for export in sent:
        headers = PROTOBUF if export.encoding == "protobuf" else JSON
        assert site.post(gzip.compress(export.body), headers=headers, content_encoding="gzip").status_code == 200

    pages = ["/", "/calls", "/catalog", "/catalog/library", "/catalog/library/tools/find_book", "/drift", "/setup"]
    for run in site.runs(limit=1000):
        pages += [f"/runs/{run['id']}", f"/runs/{run['id']}?export=markdown"]
        pages += [f"/api/runs/{run['id']}?span={span['key']}" for span in site.api(f"/runs/{run['id']}")["spans"]]
    assert len(pages) > 300
    shown = "".join(map(site.page, pages)) + site.log
    exported = crux("export", cwd=site.folder, check=True).stdout

    for place in (shown.encode(), exported.encode(), site.stored_bytes()):
        assert b"borrow_book" in place
        assert canaries_in(place) == set()


def test_capture_keeps_values_and_still_no_credential(new_local):
    local = new_local("errors,payloads")
    for capture in CAPTURES:
        replay(local, capture)
    stored = canaries_in(local.stored_bytes())
    assert stored >= VALUES
    assert stored <= VALUES | {"CANARY_prompt", "CANARY_answer"}
