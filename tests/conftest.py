import contextlib
import os
import signal
import tempfile
from pathlib import Path

import pytest

from agentguard.util import timeouts

from support import isolation, requirements
from support.backends import FIRECRACKER, backend, image, image_or_skip, small_root  # noqa: F401  fixtures
from support.registry import registry  # noqa: F401  a fixture
from support.servers import API, OTHER, Certificates, Server, hello
from support.tmux import Tmux
from support.user import User, secret

HOSTS = (
    "api.example.test",
    "other.example.test",
    "api.anthropic.com",
    "api.openai.com",
    "generativelanguage.googleapis.com",
    "github.com",
    "api.github.com",
    "chatgpt.com",
    "auth.openai.com",
    "platform.claude.com",
    "index.example.test",
    "files.example.test",
    "git.example.test",
)


def pytest_addoption(parser):
    parser.addoption("--forbid-skips", action="store_true", help="fail each test that would be skipped")


def _selects_only_unit_tests(config):
    selected = [(config.invocation_params.dir / argument.split("::")[0]).resolve() for argument in config.args]
    return all(path.is_relative_to(isolation.CHECKOUT / "tests/unit") for path in selected)


def pytest_configure(config):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts background jobs with it ignored
    if _selects_only_unit_tests(config):
        isolation.stay_in_place()
        return
    if not hasattr(config, "workerinput"):
        try:
            isolation.enter_user_namespace()
        except OSError as error:
            raise pytest.UsageError(
                f"the tests need an unprivileged user namespace, and got: {error.strerror}.\n"
                "On Ubuntu 24.04: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0\n"
                "Elsewhere, `.venv/bin/agentguard doctor` names the cause."
            ) from None
    # With -n, each worker seals itself: it needs the machine's network to keep a thread in.
    if hasattr(config, "workerinput") or not config.getoption("numprocesses", None):
        isolation.seal()


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    for item in items:
        if hasattr(item, "callspec") and item.callspec.params.get("started_by") == "root":
            item.add_marker("root")
        if timeouts.SCALE != 1:
            own = item.get_closest_marker("timeout")
            seconds = own.args[0] if own else float(item.config.getini("timeout"))
            item.add_marker(pytest.mark.timeout(seconds * timeouts.SCALE), append=False)
    sampled = {}
    for item in items:
        if item.get_closest_marker("sample") and not os.environ.get("ALL_AGENTS"):
            sampled.setdefault((item.path, item.originalname), []).append(item)
    for cases in sampled.values():
        (count,) = cases[0].get_closest_marker("sample").args
        quick = {number * len(cases) // count for number in range(count)}
        for case in (case for number, case in enumerate(cases) if number not in quick):
            case.add_marker("slow")


def _fail_if_skipped(report, config):
    if report.skipped and config.getoption("forbid_skips"):
        report.outcome = "failed"
        report.longrepr = f"--forbid-skips: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _fail_if_skipped((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _fail_if_skipped((yield), collector.config)


@pytest.hookimpl(wrapper=True, tryfirst=True)  # so that these lines follow the list of failures
def pytest_terminal_summary(terminalreporter):
    yield
    if not FIRECRACKER:
        terminalreporter.line("No test boots Firecracker: that needs it on PATH, and /dev/kvm.")
    for line in requirements.summary(report.longrepr[2] for report in terminalreporter.stats.get("skipped", ())):
        terminalreporter.line(line, yellow=True)


@pytest.fixture
def started_by():
    """Parametrize this with "root" to have root start agentguard."""
    return "user"


@pytest.fixture
def place(started_by):
    """A directory for one test, which runs unprivileged. Not in /tmp, where Codex refuses to keep its HOME."""
    if started_by == "root" and not isolation.STARTED_AS_ROOT:
        pytest.skip("needs root: sudo tests/run -m root")
    with contextlib.nullcontext() if started_by == "root" else isolation.unprivileged():
        assert (os.getuid() == 0) == (started_by == "root" or isolation.STAYS_ROOT)
        path = Path(tempfile.mkdtemp(prefix="agentguard-test-", dir="/var/tmp")).resolve()
        yield path
        isolation.remove_tree(path)


@pytest.fixture
def user(place):
    person = User(place)
    yield person
    person.finish()


@pytest.fixture
def certificates(place):
    return Certificates(place / "certificates", HOSTS)


@pytest.fixture
def serve(place):
    with contextlib.ExitStack() as stack:
        yield lambda respond=hello, tls=None: stack.enter_context(contextlib.closing(Server(respond, tls)))


@pytest.fixture
def terminal(user):
    with contextlib.ExitStack() as stack:
        yield lambda **size: stack.enter_context(contextlib.closing(Tmux(user, **size)))


@pytest.fixture
def http2():
    """Whether the proxy of `network` offers HTTP/2. A module that imports `support.proxy.http2` runs with both."""
    return True


@pytest.fixture
def network(user, serve, certificates, http2):
    """API has a credential and so is opened; OTHER is tunnelled. Both lead to one server."""

    def network(respond=hello, address=None, more="", source="env:API_KEY"):
        server, plain = serve(respond, certificates), serve(respond)
        places = {443: address or server.address, 80: plain.address}
        resolve = ", ".join(f'"{host}:{port}" = "{to}"' for host in (API, OTHER) for port, to in places.items())
        user.env["API_KEY"] = secret()
        user.config(f"""
            credentials.API_KEY = {{ hosts = ["{API}"], source = "{source}" }}
            [network]
            allow = ["*.example.test"]
            extra_ca = ["{certificates.ca}"]
            resolve = {{ {resolve} }}
            {"" if http2 else "http2 = false"}
            {more}
        """)
        plain.requests = server.requests
        return server

    return network
