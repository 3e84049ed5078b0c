"""Read NO_PROXY."""

import pytest

from agentguard.policy.hosts import parse_target
from agentguard.proxy.upstream_proxy import is_exempt


@pytest.mark.parametrize(
    ("entry", "target", "exempt"),
    [
        ("*", "a.test:443", True),
        ("a.test", "x.a.test:443", True),
        (".A.test", "a.test:443", True),
        ("a.test", "ba.test:443", False),
        ("a.test:8443", "a.test:443", False),
        ("a.test:443", "a.test:443", True),
        ("10.0.0.0/8", "10.1.2.3:80", True),
        ("10.0.0.0/8", "11.1.2.3:80", False),
    ],
)
def test_how_no_proxy_is_read(entry, target, exempt):
    assert is_exempt(parse_target(target), [entry]) == exempt
