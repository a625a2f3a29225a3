"""A pytest plugin that turns a skip into a failure in CI, where every port is free and every program is installed."""

import os

import pytest

from tests.support.first_release import NOT_IN_HISTORY


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    return _fail_if_skipped_in_ci(report)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    report = yield
    return _fail_if_skipped_in_ci(report)


def _fail_if_skipped_in_ci(report):
    if os.environ.get("CI") != "true" or not report.skipped or hasattr(report, "wasxfail"):
        return report
    _, _, reason = report.longrepr
    # CI may be given a clone without its history.
    if NOT_IN_HISTORY not in reason:
        report.outcome = "failed"
        report.longrepr = f"No test may be skipped in CI. {reason}"
    return report
