import logging
import math
import sys

import pytest

from crux_local.gateway import session_manager
from tests.gateway.harness import ERAS, Project


@pytest.fixture
def project(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(sys, "path", [*sys.path])  # Loading hooks adds to it.
    # On a busy machine a test's client can come late, and the gateway would first start the servers for itself.
    monkeypatch.setattr(session_manager, "FIRST_CLIENT_SECS", math.inf)
    caplog.set_level(logging.INFO, "crux_local")
    project = Project(tmp_path)
    yield project
    assert [pid for mock in project.mocks.values() for pid in mock.survivors] == []


@pytest.fixture(params=ERAS)
def era(request):
    return request.param
