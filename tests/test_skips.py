import os
import subprocess
import sys
from pathlib import Path

import pytest

SKIPPING_TESTS = """
import pytest

def test_busy_port():
    pytest.skip("the port is in use")

@pytest.mark.skipif(True, reason="needs a JDK")
def test_missing_program():
    pass
"""


@pytest.mark.parametrize(("ci", "status", "summary"), [("", 0, "3 skipped"), ("true", 1, "1 failed, 2 errors")])
def test_a_skip_fails_in_ci_and_only_there(tmp_path, request, ci, status, summary):
    assert request.config.pluginmanager.has_plugin("tests.support.skips")
    (tmp_path / "test_skipping.py").write_text(SKIPPING_TESTS)
    (tmp_path / "test_missing_package.py").write_text("import pytest\npytest.importorskip('no_such_package')")
    variables = {"CI": ci, "PYTHONPATH": str(Path(__file__).parents[1]), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-p", "tests.support.skips", "--continue-on-collection-errors"]

    finished = subprocess.run(command, cwd=tmp_path, env=os.environ | variables, capture_output=True, text=True)

    assert finished.returncode == status
    assert summary in finished.stdout
