"""The bell and the window title in the terminal of a task that waits."""

import random

from agentguard.cli.bell import Bell

from support import approvals
from support.approvals import GET, HELLO
from support.servers import OTHER
from support.user import wait_for

server = approvals.server

TITLE = "agentguard: t waits. See: agentguard approvals"
PIECES = [
    *(b"a", b"\r", b"\x07", b"\\", "é".encode(), "€".encode(), "😀".encode()),
    *(b"\x1b[1;38;2;10;20;30m", b"\x1b[?2026h", b"\x1b[2 q", b"\x1b7", b"\x1b(B", b"\x1b%G", b"\x1b\\"),
    *(b"\x1b]0;title\x07", b"\x1b]8;;http://a.test/\x1b\\", b"\x1b]\x07", b"\x1b]52;c;" + b"QUJD" * 1200 + b"\x07"),
    *(b"\x1bPq#0\x07~\x1b\\", b"\x1b_Gf=1;AA\x1b\\", b"\x1bkname\x1b\\", b"\x1bP\x1b\\", b"\x1bP\x1b\x1b\\ab\x1b\\"),
    b"\x1bPtmux;\x1b\x1b]52;c;AA\x1b\x1b\\\x1b\\",
]


def test_it_speaks_at_the_first_gap_between_sequences_however_the_output_is_cut():
    chance = random.Random(1)
    for _ in range(300):
        pieces = chance.choices(PIECES, k=8)
        stream = b"".join(pieces)
        gaps = {len(b"".join(pieces[:count])) for count in range(9)}
        beacon, position = Bell(), 0
        while position < len(stream):
            step = chance.choice((1, 1, 2, 3, 5, 9)) if stream[position : position + 20].count(b"QUJD") < 4 else 997
            beacon.feed(stream[position : (position := min(position + step, len(stream)))])
            beacon.set("t", ring=True)
            assert bool(beacon.due()) == (position in gaps), (pieces, position)


def title(window):
    return window("display", "-p", "#{pane_title}").strip()


def wait_for_title(window, text):
    wait_for(lambda: title(window) == text, explain=lambda: f"{title(window)!r}\n{window.screen()}")


def test_the_title_and_the_bell_say_that_something_waits_and_no_key_answers(user, server, terminal):
    user.commit({"fetch": GET})
    window = terminal()
    window.type(r"printf '\033]2;mine\007'; agentguard run --name t env PS1='inner$ ' sh")
    window.expect("\ninner$")
    assert (title(window), window.flags("window_bell_flag")) == ("mine", ["0"])
    window.type("sh fetch &")
    wait_for_title(window, TITLE)
    wait_for(lambda: window.flags("window_bell_flag") == ["1"])
    window.type("y")
    window.type(r"printf '\033]0;the task says so\007'; echo set-$((6 * 7))")
    assert OTHER not in window.expect("set-42")
    wait_for_title(window, TITLE)

    window.press("C-]")
    wait_for_title(window, "mine")
    window.expect_prompt()
    window.type("agentguard attach t")
    wait_for_title(window, TITLE)
    user.ag("approve", user.asked()["id"])
    window.expect(HELLO)
    wait_for_title(window, "mine")


def test_it_waits_for_the_end_of_a_sequence_that_the_task_has_begun(user, server, terminal):
    user.commit({"script": rf"stty -echo; printf '\033[3'; {GET} >/dev/null & read go; printf '1mred\n'; wait"})
    window = terminal()
    window.type("agentguard run --name t sh script")
    user.asked()
    window.type("go")
    wait_for_title(window, TITLE)
    assert "\x1b[31mred" in window.screen("-e")
    user.ag("stop", "t")
    window.expect_prompt()
    assert title(window) != TITLE
