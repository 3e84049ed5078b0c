"""Follow a task's screen as its output arrives."""

import random

import pytest

from agentguard.runner.terminal_emulator import Screen, ScreenFollower


@pytest.mark.parametrize("seed", range(20))
def test_keeping_up_in_pieces_gives_the_screen_that_all_at_once_does(seed):
    pieces = ["text ", "漢", "é", "\r\n", "\x1b[31m", "\x1b[0m", "\x1b[2;3H", "\x1b[K", "\x1b[S", "\x1b[2J", "\x1b[L"]
    pieces += ["\x1b[?1049h", "\x1b[?1049l", "\x1b]0;title\x07", "\u202e", "\u200d", "\x1b[2P", "\x1b[A"]
    chance = random.Random(seed)
    data = "".join(chance.choices(pieces, k=200)).encode() + b"the end of it"
    screen = Screen(6, 20)
    keeping_up, late = ScreenFollower(screen), ScreenFollower(screen)
    while data:
        screen.feed(data[: (cut := chance.randint(1, 12))])
        data = data[cut:]
        assert keeping_up.catch_up()
        lines = keeping_up.lines()
    assert not keeping_up.catch_up()
    assert late.catch_up()
    assert lines == late.lines() != []
