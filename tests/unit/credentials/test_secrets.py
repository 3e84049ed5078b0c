"""Redact a secret in each of its encodings."""

import pytest

from agentguard.credentials.secrets import Secret, redact


@pytest.mark.parametrize("spelling", ["p@ss/wörd%41", "p%40ss%2fw%C3%B6rd%2541", "%70@ss%2Fwörd%2541"])
def test_a_secret_is_redacted_also_where_a_url_escapes_it(spelling):
    known = Secret("K", "p@ss/wörd%41", None, "placeholder")
    assert redact(f"https://ada:{spelling}@a.test/%20", [known]) == "https://ada:placeholder@a.test/%20"
