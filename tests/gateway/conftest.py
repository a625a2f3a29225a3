import logging
import sys

import pytest

from tests.gateway.harness import ERAS, Project


@pytest.fixture
def project(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(sys, "path", [*sys.path])  # loading hooks adds to it
    caplog.set_level(logging.INFO, "crux_local")
    project = Project(tmp_path)
    yield project
    assert [pid for mock in project.mocks.values() for pid in mock.survivors] == []


@pytest.fixture(params=ERAS)
def era(request):
    return request.param
