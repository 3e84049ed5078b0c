"""Refuse ambiguous host names."""

import pytest

from agentguard.policy.hosts import parse_target


@pytest.mark.parametrize(
    "host", ["2130706433", "0x7f000001", "0177.0.0.1", "127.1", "0x7f.0.0.1", "127.0.0.0x1", "\uff11.0.0.1", "[::1%lo]"]
)
def test_other_spellings_of_an_address_are_no_host(host):
    with pytest.raises(ValueError):
        parse_target(f"{host}:80")


@pytest.mark.parametrize(
    "host",
    ["", "a..test", "a.test..", "-a.test", "a\0.test", "a.test\n", "a b", "é.test", "\uff45.test", "u@a.test",
     "a" * 64 + ".test", "2130706433", "0x7f.1", "127.1", "0177.0.0.1", "a.0x1", "[::1%lo]", "[a.test]", "::1"],
)  # fmt: skip
def test_a_name_that_a_resolver_might_read_differently_is_refused(host):
    with pytest.raises(ValueError, match=r"."):
        parse_target(f"{host}:443")
