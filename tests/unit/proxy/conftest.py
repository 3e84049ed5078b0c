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
