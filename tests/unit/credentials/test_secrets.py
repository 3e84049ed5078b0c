"""Reading a secret, and redacting it in each of its encodings."""

import asyncio

import pytest

from agentguard.credentials.secrets import Secret, read, redact
from agentguard.credentials.sources import FileSource, SecretNotFoundError


@pytest.mark.parametrize("spelling", ["p@ss/wörd%41", "p%40ss%2fw%C3%B6rd%2541", "%70@ss%2Fwörd%2541"])
def test_a_secret_is_redacted_also_where_a_url_escapes_it(spelling):
    known = Secret("K", "p@ss/wörd%41", None, "placeholder")
    assert redact(f"https://ada:{spelling}@a.test/%20", [known]) == "https://ada:placeholder@a.test/%20"


def test_a_source_that_turns_invalid_is_reported_and_the_last_value_stays(tmp_path):
    (path := tmp_path / "key").write_text("the-first-key\n")
    secret, failures = read("K", f"file:{path}", {}, None, None), []
    secret.on_failure = failures.append
    path.write_text("# renewed today\nthe-second-key\n")
    assert asyncio.run(secret.fresh()) == "the-first-key"
    assert [one.why for one in failures] == ["it now has a line break or a character that no header can carry"]


@pytest.mark.parametrize(("name", "why"), [("absent", "is missing or empty"), (".", "cannot be read .Is a directory")])
def test_a_file_that_gives_no_secret_is_named_with_the_cause(tmp_path, name, why):
    with pytest.raises(SecretNotFoundError, match=why):
        FileSource(f"{tmp_path}/{name}", {}).read()
