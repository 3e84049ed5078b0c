"""A task on a real terminal, under a real shell."""

import os
import signal

import pytest

from support.runners import kill, runner_pid
from support.user import processes_with, wait_for

SIZES = "trap 'echo size $(stty size)' WINCH; echo size $(stty size); while :; do sleep 0.05; done"
MESSY = r"printf '\033[?1049h\033[?25l\033[?1000h\033[?1h\033[2;5r'; stty raw -echo; echo messy"
FLAGS = ("alternate_on", "cursor_flag", "mouse_any_flag", "keypad_cursor_flag", "scroll_region_upper")


def run(user, window, script, flags="--name t"):
    user.commit({"script.sh": script})
    window.type(f"agentguard run {flags} bash script.sh; echo status $?")


def test_the_size_at_the_start_on_resize_and_on_attach(user, terminal):
    window = terminal(rows=30, columns=100)
    run(user, window, SIZES)
    window.expect("size 30 100")
    window.resize(25, 90)
    window.expect("size 25 90")
    window.press("C-]")
    assert "agentguard attach t" in window.expect("status 0")
    other = terminal(rows=40, columns=120)
    other.type("agentguard attach t")
    other.expect("size 40 120")


def test_ctrl_c_reaches_the_program(user, terminal):
    window = terminal()
    run(user, window, "trap 'echo caught; trap - INT' INT; echo ready; while :; do sleep 0.05; done")
    window.expect("ready")
    window.press("C-c")
    window.expect("caught")
    window.press("C-c")
    window.expect("status 130")


def test_ctrl_z_suspends_the_job_and_fg_resumes_it(user, terminal):
    window = terminal()
    window.type("agentguard run sed s/^/got-/")
    window.type("one")
    window.expect("got-one")
    window.press("C-z")
    window.expect("Stopped")
    window.type("echo host-$((6 * 7))")
    window.expect("host-42")
    window.type("fg")
    window.type("two")
    window.expect("got-two")
    window.press("C-d")
    window.expect("finished")


def test_a_shell_inside_has_job_control_of_its_own(user, terminal):
    window = terminal()
    window.type("agentguard run env PS1='inner$ ' bash --norc")
    window.expect("\ninner$")
    window.type("sh -c 'echo job-$((6 * 7)); exec sleep 600'")
    window.expect("job-42")
    window.press("C-z")
    window.expect("Stopped")
    window.type("echo in-$(hostname)")
    window.expect("in-agentguard")


def test_a_program_cannot_suspend_the_users_command_by_itself(user, terminal):
    window = terminal()
    run(user, window, "kill -STOP $$; echo went on")
    screen = window.expect("status 0")
    assert "went on" in screen
    assert "Stopped" not in screen


@pytest.mark.parametrize("ending", ["exit", "killed inside", "detach", "stop", "SIGTERM", "runner killed"])
@pytest.mark.sample(3)
def test_modes_are_restored_after_any_exit(user, terminal, ending):
    window = terminal()
    before = window.flags(*FLAGS)
    user.commit({"script.sh": f"{MESSY}; read -n1 key; test $key = e || kill -9 $$"})
    # A plain sh, since bash would mend the terminal by itself.
    window.type("sh -c 'stty -g > ../before; agentguard run --name t bash script.sh; stty -g > ../after'; echo over $?")
    window.expect("messy")
    assert all(now != was for now, was in zip(window.flags(*FLAGS), before, strict=True))
    if ending == "stop":
        user.ag("stop", "t")
    elif ending == "SIGTERM":
        shell = int(window.flags("pane_pid")[0])
        (client,) = (pid for pid in processes_with("agentguard\0run\0") if os.getsid(pid) == os.getsid(shell))
        os.kill(client, signal.SIGTERM)
    elif ending == "runner killed":
        kill(runner_pid(user))
    else:
        window.press({"exit": "e", "killed inside": "k", "detach": "C-]"}[ending])
    window.expect("over 0")
    assert window.flags(*FLAGS) == before
    assert (user.home / "after").read_text() == (user.home / "before").read_text()


def test_attach_restores_the_screen_and_the_modes_and_repeats_no_query(user, terminal):
    draw = r"echo main; printf '\033[?1049h\033[?25l\033[5;10H\033[31mred 项\033[0m\033[2;3Hready\033[c\033[7;4H'"
    user.background(f"stty -icanon -echo; {draw}; head -c1 | od -An -c; sleep 600")
    window = terminal()
    window.type("agentguard attach t")
    lines = window.expect("red").splitlines()
    assert [line.rstrip() for line in lines[:5]] == ["", "  ready", "", "", "         red 项"]
    assert "\x1b[31mred" in window.screen("-e")
    assert window.flags("alternate_on", "cursor_flag", "cursor_y", "cursor_x") == ["1", "0", "6", "3"]
    window.press("x")
    assert window.expect(" x").splitlines()[6].split() == ["x"]


def test_a_second_attach_takes_over(user, terminal):
    user.background("echo ready; sed s/^/got-/")
    first, second = terminal(), terminal()
    for window in (first, second):
        window.type("agentguard attach --detach-key ctrl-x t")
        window.expect("ready")
    first.expect("detached")
    second.type("line")
    second.expect("got-line")
    second.press("C-x")
    second.expect("detached")


def test_a_task_outlives_its_terminal(user, terminal):
    window = terminal()
    run(user, window, "echo ready; sleep 600")
    window.expect("ready")
    window.close()
    other = terminal()
    other.type("agentguard attach t")
    other.expect("ready")
    assert user.show("t")["state"] == "running"


def test_each_stream_is_a_terminal_inside_only_if_it_is_outside(user, terminal):
    which = "for n in 0 1 2; do test -t $n && a=${a}T || a=${a}p; done"
    user.commit({"which.sh": f"{which}; echo reading >&2; echo $a-$(head -n1)"})
    window = terminal()
    window.type("echo one | agentguard run sh which.sh")
    window.expect("pTT-one")
    window.expect_prompt()
    window.type("agentguard run sh which.sh | cat")
    wait_for(lambda: window.screen().count("reading") == 2)
    window.type("two")
    assert window.expect("TpT-two").count("two") == 2  # echoed once, not once more by the terminal inside


def test_it_holds_a_terminal_of_its_own_and_not_the_users(user, terminal):
    window = terminal()
    window.type("stat -Lc outer=%d /dev/stdin; agentguard run stat -Lc inner=%d /dev/stdin")
    devices = dict(line.strip().split("=") for line in window.expect("finished").splitlines() if line[5:6] == "=")
    assert devices["outer"] != devices["inner"]


def test_a_background_job_is_not_stopped_and_takes_no_keys(user, terminal):
    window = terminal()
    window.type("agentguard run --name t sh -c 'sleep 1; echo job-$((6 * 7))' &")
    window.type("echo host-$((6 * 7))")
    assert "host-42" in window.expect("job-42")


def test_logs_and_reports_show_an_agents_sequences_as_text(user, terminal):
    title = r"\033]0;owned\007"
    user.task(rf"printf '{title}\033[32mgreen\033[0m\n'; mkdir .vscode; touch .vscode/$(printf '{title}')")
    window = terminal()
    window.type("agentguard logs t; agentguard show t")
    assert r".vscode/\x1b]0;owned\x07" in window.expect("held")
    assert "\x1b[32mgreen" in window.screen("-e")
    assert window.flags("pane_title") != ["owned"]
    window.type("agentguard logs t | cat")  # the bytes themselves, for programs
    wait_for(lambda: window.flags("pane_title") == ["owned"])


def test_with_piped_input_nothing_waits_for_a_key_that_cannot_come(user, terminal):
    window = terminal()
    window.type("echo | agentguard run sh -c 'read x </dev/tty || seq 100 | ${PAGER:-more}'; echo status $?")
    assert "\n100\n" in window.expect("status 0")
