"""A pytest plugin that prints each failure as it happens, so that a run which is killed has shown its causes."""

import os


def pytest_runtest_logreport(report):
    if report.failed and "PYTEST_XDIST_WORKER" not in os.environ:
        print(f"\n{report.nodeid}\n{report.longreprtext}\n{report.caplog}", flush=True)
