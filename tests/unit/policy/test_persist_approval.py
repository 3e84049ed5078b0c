"""Write an approval for always into the user's config."""

import tomllib

import pytest

from agentguard.errors import AgentGuardError
from agentguard.policy.persist_approval import remember

from support import isolation
from support.user import write

RULE = {"host": "a.test:443", "methods": ["PUT"], "path": "/x", "action": "allow"}


@pytest.mark.parametrize("grant", [{"allow": ["a.test:443"]}, {"rules": [RULE]}], ids=["host", "rule"])
@pytest.mark.parametrize(
    "text",
    [
        "",
        "# mine",
        'backend = "jail" # mine\n[env]\npass = []\n',
        "[network] # mine\ndeny = []\n\n[env]\npass = []\n",
        '[network]\r\nallow = [\r\n  "b.test", # mine\r\n]\r\n',
        'network.deny = ["b.test"] # mine\n[env]\npass = []\n',
        'network.deny = []\nsetup = "x" # mine\nnetwork.allow = ["b.test"]\n',
        'network = { deny = ["b.test"] } # mine\n',
        '\ufeff# mine\n[[network.rules]]\nhost = "a.test"\naction = "ask"\n',
        '[network]\nrules = [{ host = "a.test", action = "ask" }] # mine\n',
        '[network]\ndeny = []\n[env]\npass = [] # mine\n[[network.rules]]\nhost = "a.test"\naction = "ask"\n',
    ],
)
def test_always_fits_each_way_of_writing_the_config(place, text, grant):
    real = write(place / "dotfiles/agentguard.toml", text, 0o640)
    (link := place / "config.toml").symlink_to(real)
    for _ in range(2):
        remember(str(link), grant)
    expected = tomllib.loads(text.lstrip("\ufeff"))
    ((key, items),) = grant.items()
    old = expected.setdefault("network", {}).get(key, [])
    expected["network"][key] = items + old if key == "rules" else old + items
    after = real.read_bytes().decode()
    assert tomllib.loads(after.lstrip("\ufeff")) == expected
    for mark in ("# mine", "\ufeff", "\r\n"):
        assert (mark in after) == (mark in text)
    assert (link.is_symlink(), real.stat().st_mode & 0o777) == (True, 0o640)


def test_always_writes_nothing_that_would_not_load(place):
    config = write(place / "config.toml", "# mine\n")
    with pytest.raises(AgentGuardError, match="not valid"):
        remember(str(config), {"rules": [{**RULE, "methods": ["é"]}]})
    assert config.read_text() == "# mine\n"


@pytest.mark.skipif(isolation.STAYS_ROOT, reason="root may write to a read-only file")
def test_always_leaves_a_read_only_config_alone(place):
    config = write(place / "config.toml", "# managed\n", 0o444)
    with pytest.raises(AgentGuardError, match="read-only"):
        remember(str(config), {"allow": ["a.test:443"]})
    assert config.read_text() == "# managed\n"
