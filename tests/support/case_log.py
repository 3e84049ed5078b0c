"""A pytest plugin for long runs: it appends a line of JSON to the file CASE_LOG as soon as each case has ended."""

import json
import os

_reports = []


def pytest_runtest_logreport(report):
    _reports.append(report)
    if report.when != "teardown":
        return
    outcome = next((one.outcome for one in _reports if not one.passed), "passed")
    why = "\n".join(one.longreprtext for one in _reports if not one.passed)
    seconds = round(sum(one.duration for one in _reports))
    with open(os.environ["CASE_LOG"], "a") as log:
        print(json.dumps({"case": report.nodeid, "outcome": outcome, "seconds": seconds, "why": why}), file=log)
    _reports.clear()
