"""A pytest plugin that prints each case, and why it has failed, as it ends. It takes the place of `terminal`."""

import collections

_outcomes = collections.Counter()
_seconds = collections.Counter()


def pytest_collectreport(report):
    if report.failed:
        _say("error", report, f"\n{report.longreprtext}\n")


def pytest_collection_finish(session):
    print(f"{len(session.items)} to run", flush=True)


def pytest_runtest_logreport(report):
    _seconds[report.nodeid] += report.duration
    if report.failed:
        _say("FAILED" if report.when == "call" else "error", report, f"\n{report.longreprtext}\n")
    elif report.skipped:
        _say("skipped", report, f" ({report.longrepr[2].removeprefix('Skipped: ')})")
    elif report.when == "call":
        _say("passed", report)


def _say(outcome, report, more=""):
    _outcomes[outcome.lower()] += 1
    print(f"{outcome:7} {_seconds[report.nodeid]:4.0f} s  {report.nodeid}{more}", flush=True)


def pytest_unconfigure():
    print(", ".join(f"{count} {outcome}" for outcome, count in _outcomes.items()) or "no test ran", flush=True)
