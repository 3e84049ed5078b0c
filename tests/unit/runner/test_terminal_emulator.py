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


def test_a_resize_cuts_the_screen_and_does_not_draw_earlier_output_again_at_the_new_size():
    def texts(follower):
        follower.catch_up()
        return ["".join(text for text, _ in line) for line in follower.lines()]

    following = ScreenFollower(screen := Screen(10, 20))
    screen.feed(b"top\x1b[3;1H" + b"-" * 20 + b"\x1b[4;1H> ")
    texts(following)
    screen.resize(3, 8)
    assert texts(following) == texts(ScreenFollower(screen)) == ["", "--------", ">"]
    screen.feed(b"\x1b[1;1H123456789")
    assert texts(following) == texts(ScreenFollower(screen)) == ["12345678", "9-------", ">"]
