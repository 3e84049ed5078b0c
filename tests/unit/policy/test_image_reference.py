import pytest

from agentguard.policy import image_reference
from agentguard.policy.image_reference import Reference

SHA = "sha256:" + "ab" * 32


@pytest.mark.parametrize(
    ("text", "parts", "short"),
    [
        ("debian", ("docker.io", "library/debian", "latest", ""), "debian:latest"),
        ("index.docker.io/debian:12", ("docker.io", "library/debian", "12", ""), "debian:12"),
        ("me/a__b.c--d:_V1.2", ("docker.io", "me/a__b.c--d", "_V1.2", ""), "me/a__b.c--d:_V1.2"),
        ("docker.io/library/a/b", ("docker.io", "library/a/b", "latest", ""), "library/a/b:latest"),
        ("docker.io/my.org/a", ("docker.io", "my.org/a", "latest", ""), "docker.io/my.org/a:latest"),
        ("localhost:5000", ("docker.io", "library/localhost", "5000", ""), "localhost:5000"),
        ("localhost/a", ("localhost", "a", "latest", ""), "localhost/a:latest"),
        ("[::1]:5000/a/b", ("[::1]:5000", "a/b", "latest", ""), "[::1]:5000/a/b:latest"),
        (f"Ghcr.io:443/a:1@{SHA}", ("ghcr.io:443", "a", "", SHA), f"ghcr.io:443/a@{SHA}"),
    ],
)
def test_a_reference_has_dockers_defaults(text, parts, short):
    assert (Reference.parse(text), str(Reference.parse(text)), Reference.parse(short)) == (parts, short, parts)


@pytest.mark.parametrize(
    "text",
    [
        *("", "Debian", "a:", "a:-1", "a:" + "t" * 129, "a//b", "/a", "a/", "a/../b", "a b", "a\n", "é", "a" * 256),
        *("https://ghcr.io/a", "a@sha256:12", f"a@{SHA.upper()}", "h.test:0/a", "h.test:99999/a", "u:p@h.test/a"),
    ],
)
def test_what_is_no_reference_is_refused(text):
    with pytest.raises(ValueError, match=r"\w"):
        Reference.parse(text)


def test_a_policy_may_also_name_a_local_image_a_digest_or_none():
    for text in ("Dev_1", SHA, "", "a/b:1"):
        image_reference.check(text)
    with pytest.raises(ValueError, match="HOST"):
        image_reference.check("../x")
