"""How many spare worktrees a repository gets."""

from types import SimpleNamespace

import pytest

from agentguard.daemon.export.worktree_pool import MAX_SPARES, _Spares, has_room

DAY, GIB = 86400, 1024**3


def test_it_is_the_most_starts_that_have_lately_outrun_the_refill():
    spares = _Spares()
    for _ in range(5):
        spares.count_start(0)
    spares.owed = 0
    spares.count_start(3 * DAY)
    spares.count_start(3 * DAY)
    assert [spares.wanted(day * DAY) for day in (3, 5, 8)] == [5, 2, 1]
    for _ in range(100):
        spares.count_start(9 * DAY)
    assert spares.wanted(9 * DAY) == MAX_SPARES


@pytest.mark.parametrize(
    ("free", "inodes", "used", "size", "made"),
    [
        (6, 90, 50, None, True),
        (4, 90, 0, None, False),
        (100, 90, 8, 2, True),
        (100, 90, 9, 2, False),
        (5.1, 90, 0.2, 0.2, False),
        (100, 20, 1, 1, False),
    ],
)
def test_only_the_first_may_take_more_than_a_tenth_of_the_free_space(free, inodes, used, size, made):
    disk = SimpleNamespace(f_bavail=free, f_frsize=GIB, f_favail=inodes, f_files=100)
    assert has_room(disk, used * GIB, size and size * GIB) == made
