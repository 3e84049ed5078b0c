"""Which left-out item a failed run's output points to."""

import pytest

from agentguard.daemon.runners import likely_cause
from agentguard.protocol.left_out import LeftOut

ITEMS = [
    LeftOut(".env", "git ignores it, and it may hold secrets"),
    LeftOut("data/train.csv, models", "DVC keeps that data, and git ignores it"),
    LeftOut("/srv/shared-lib", "a .pth file leads there, and it is outside the repository"),
    LeftOut("the content of 2 of the LFS files", "you do not have it"),
    LeftOut("STRIPE_KEY of .env.test", "what may be a secret is blank"),
    LeftOut("the git filter git-crypt", "it seems to need a secret"),
    LeftOut("your snaps (go, helm)", "snapd starts them with privileges"),
]


@pytest.mark.parametrize(
    ("output", "number"),
    [
        ("KeyError: 'DATABASE_URL'", 0),
        ("cat: /home/me/project/.env: No such file or directory", 0),
        ("FileNotFoundError: 'data/train.csv'", 1),
        ("ModuleNotFoundError: No module named 'shared'", 2),
        ("UnpicklingError: invalid load key, 'v'.", 3),
        ("STRIPE_KEY must not be empty", 4),
        ("cannot parse \0GITCRYPT\0", 5),
        ("sh: 1: helm: not found", 6),
        ("assert 1 == 2, of the files that git has", None),
        ("process.env.X is 3; see .env.example", None),
    ],
)
def test_the_output_chooses_an_item_or_none(tmp_path, output, number):
    (tmp_path / ".env").write_text("DATABASE_URL=x\n")
    assert likely_cause.choose(ITEMS, output, str(tmp_path)) == (None if number is None else ITEMS[number])


@pytest.mark.parametrize(
    "output",
    [
        "sh: 1: sudo: not found",
        'sudo: The "no new privileges" flag is set, which prevents sudo from running as root.',
        "E: Unable to acquire the dpkg frontend lock (/var/lib/dpkg/lock-frontend), are you root?",
    ],
)
def test_a_run_that_needed_root_is_told_so_though_nothing_was_left_out(output):
    assert "install the package on the host" in likely_cause.choose([], output, "/").fix
    assert likely_cause.choose([], "the root of the tree has no privileges", "/") is None
