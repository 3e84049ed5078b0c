"""The bell and the window title in the terminal of a task that waits."""

from support import approvals
from support.approvals import GET, HELLO
from support.servers import OTHER
from support.user import wait_for

server = approvals.server

TITLE = "agentguard: t waits. See: agentguard approvals"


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
