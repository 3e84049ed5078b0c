import contextlib

import pytest

from support.proxy import LocalProxy


@pytest.fixture
def closing():
    with contextlib.ExitStack() as stack:
        yield lambda thing: stack.enter_context(contextlib.closing(thing))


@pytest.fixture
def proxy_to(place, certificates, closing):
    return lambda address, **settings: closing(LocalProxy(place, certificates, address, **settings))


@pytest.fixture(params=["1.1", "2"])
def curl(request):
    """The start of a command by which curl speaks each version of HTTP to the proxy."""
    return f"curl -sS --http{request.param}"
